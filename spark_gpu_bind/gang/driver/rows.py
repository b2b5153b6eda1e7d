"""Plan the rows of `run`: training and validation as one, in an order that their contents fix."""

import re
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_gpu_bind.data.columns import Columns, column, is_vector
from spark_gpu_bind.data.sources import delivery
from spark_gpu_bind.data.sources.delivery import Delivery
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.jvm.java_parts import CATALOG
from spark_gpu_bind.storage.executor_files import ExecutorFiles

# Changing how rows are ordered or shared out would orphan users' checkpoints.
# For training and for validation. Spark would merge the two if their numbers were equal.
_PARTITIONS_FOR_EACH_RANK = 16, 8
_UNORDERED = re.compile(r"map<|variant|\binterval(?![ :\w])|\bgeo(metry|graphy)\(")
# Unequal values can have equal keys: texts under a collation, and times in JSON's milliseconds.
_TIES = re.compile(r" collate |variant|map<.*timestamp|timestamp.*map<")
_MICROSECONDS = {
    "timestampFormat": "yyyyMMddHHmmssSSSSSSXXX",
    "timestampNTZFormat": "yyyyMMddHHmmssSSSSSS",
}
_VALIDATES, _FILES = "spark_gpu_bind_validates", "spark_gpu_bind_files"


def plan(
    spark: SparkSession,
    training: DataFrame | None,
    validation: DataFrame | None,
    workers: int,
    balance: bool,
    mapped: bool,
) -> Delivery:
    if training is None:
        return delivery.no_rows(spark, workers)
    tables = [training] if validation is None else [training, _like(training, validation)]
    tables = [_plain(table) for table in tables]
    if balance:
        shares = zip(tables, _PARTITIONS_FOR_EACH_RANK, strict=False)
        tables = [_ordered_by_contents(table, workers * share) for table, share in shares]
    if validation is not None:
        first, second = (t.withColumn(_VALIDATES, F.lit(n == 1)) for n, t in enumerate(tables))
        tables = [first.union(second)]
    rows = delivery.deliver(tables[0], workers, balance, mapped)
    intake = replace(rows.intake, with_validation=validation is not None, even_out=balance)
    return replace(rows, intake=intake)


def with_executor_files(rows: Delivery) -> Delivery:
    """Each rank's task also opens its executor's file systems to the rank."""
    blocks = rows.intake.blocks

    def without_address(batch: pa.RecordBatch) -> pa.RecordBatch:
        if batch.num_rows:
            ExecutorFiles.address = batch[_FILES][0].as_py()
        return batch.select(range(batch.num_columns - 1))

    partitions = rows.partitions.withColumn(_FILES, F.expr(f"{CATALOG}.Files()"))
    intake = replace(rows.intake, blocks=lambda batches: blocks(map(without_address, batches)))
    return replace(rows, partitions=partitions, intake=intake)


def _plain(frame: DataFrame) -> DataFrame:
    columns = Columns(frame)
    for field in columns.fields:
        columns.find(field.name, "input")  # refuses a name that stands twice
    vectors = {
        f.name: F.unwrap_udt(column(f.name)) for f in columns.fields if is_vector(f.dataType)
    }
    return frame.withColumns(vectors) if vectors else frame


def _like(training: DataFrame, validation: DataFrame) -> DataFrame:
    known = Columns(validation)
    found = [known.find(field.name, "validation") for field in training.schema]
    for wanted, given in zip(training.schema, found, strict=True):
        if (kind := wanted.dataType.simpleString()) != given.dataType.simpleString():
            raise DataError(
                f"Column {wanted.name!r} is {kind} for training, and "
                f"{given.dataType.simpleString()} for validation. Cast one of them."
            )
    return validation.select(*(column(field.name) for field in found))


def _ordered_by_contents(rows: DataFrame, partitions: int) -> DataFrame:
    """Spark's own order changes with the executors that it has, and after every shuffle."""
    if not rows.columns:
        return rows
    keys = [_as_text(n) if _UNORDERED.search(kind) else column(n) for n, kind in rows.dtypes]
    spellings = [_as_text(name, _MICROSECONDS) for name, kind in rows.dtypes if _TIES.search(kind)]
    # Not as a column: Spark's planning would then take twice as long for each column more.
    digest = F.xxhash64(*map(F.xxhash64, keys))
    return rows.repartition(partitions, digest).sortWithinPartitions(digest, *keys, *spellings)


def _as_text(name: str, options: dict[str, str] | None = None) -> Column:
    return F.to_json(F.struct(column(name)), options)
