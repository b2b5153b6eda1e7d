"""Get a DataFrame's rows to the ranks, by the fastest route. The input is evaluated once."""

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_gpu_bind import logs
from spark_gpu_bind.data.sources import arrow_route, mapped_route
from spark_gpu_bind.data.sources.route import RANK, Batches, Blocks, Intake
from spark_gpu_bind.data.sources.route import Delivery as Delivery
from spark_gpu_bind.data.sources.unsafe_rows import can_decode
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.spark.arrow_types import arrow_type

log = logs.logger(__name__)


def no_rows(spark: SparkSession, workers: int) -> Delivery:
    return Delivery(spark.range(0, workers, 1, workers), Intake(pa.schema([]), _no_blocks))


def deliver(
    frame: DataFrame, workers: int, balance: bool, mapped: bool, together: str | None = None
) -> Delivery:
    """Rows with one value in the column `together` stay on one rank. Routes give the same rows."""
    names = [f"c{n}" for n in range(len(frame.columns))]  # users' names never go into SQL text
    rows = frame.toDF(*names)
    if workers == 1:
        rank = F.lit(0)
    elif together:
        rank = F.xxhash64(names[frame.columns.index(together)])
    else:
        rows = rows.withColumn(RANK, F.monotonically_increasing_id())
        rank = _in_turn(workers) if balance else F.shiftright(RANK, 33)
    rows = rows.withColumn(RANK, F.pmod(rank, F.lit(workers)).cast("int"))
    route = mapped_route.deliver if mapped and _can_map(frame) else arrow_route.deliver
    log.debug("Rows reach %d ranks by %s (direct_read=%s).", workers, route.__module__, mapped)
    return route(rows, pa.schema(list(arrow_type(frame.schema))), workers)


def _in_turn(workers: int) -> Column:
    """Each round starts at another rank, so that a table's own period gives none all of a kind."""
    row = f"({RANK} & {(1 << 33) - 1})"  # the id holds the partition above these bits
    return F.expr(f"shiftright({RANK}, 33) + {row} + bit_count({row} div {workers})")


def _can_map(frame: DataFrame) -> bool:
    spark = frame.sparkSession
    if odd := [field for field in frame.schema if not can_decode(field.dataType)]:
        cause = f"it does not carry column {odd[0].name!r}, a {odd[0].dataType.simpleString()}"
    elif str(spark.conf.get("spark.io.encryption.enabled", None)).strip().lower() == "true":
        cause = "Python cannot map the files of spark.io.encryption.enabled"
    else:
        return bool(frame.columns) and java_parts.load_route(spark, java_parts.Part.BLOCKS)
    java_parts.warn_of_arrow_route(cause)
    return False


def _no_blocks(batches: Batches) -> Blocks:
    list(batches)  # Spark expects them to be read
    return iter(())
