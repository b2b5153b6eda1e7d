"""The mapped route to the ranks: the JVM files rows in blocks, and a rank's threads map them.

Only the blocks' names go through the shuffle. In jvm/parts/blocks/, BlockWriter.java writes the
blocks, and BlockFetch.java brings those of other executors.
"""

import collections
import contextlib
import functools
import os
import secrets
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_gpu_bind.data.sources.route import (
    KEY,
    RANK,
    Batches,
    Blocks,
    Delivery,
    Intake,
    one_partition_each,
    shuffle_keys,
)
from spark_gpu_bind.data.sources.unsafe_rows import decode
from spark_gpu_bind.data.store import deserialize
from spark_gpu_bind.jvm.java_parts import CATALOG

_MOST_THREADS = 16
_MOST_FETCHES = 8


def deliver(rows: DataFrame, schema: pa.Schema, workers: int) -> Delivery:
    spark, delivery = rows.sparkSession, secrets.randbits(62) | 1 << 62  # above Spark's own ids
    values = ", ".join(rows.columns[:-1])
    # Without a subquery, Spark's optimizer would run `keep` on the driver for a local table.
    in_tasks = f"(select * from values ('{delivery}'))"
    blocks = rows.selectExpr(
        f"array({', '.join(map(str, shuffle_keys(workers)))})[{RANK}] {KEY}",
        f"{CATALOG}.`Blocks$Keep`({in_tasks}, {workers}, {RANK}, struct({values})) name",
    ).where("name is not null")
    files = (
        one_partition_each(blocks, workers, None)
        .groupBy(KEY)
        .agg(F.collect_list("name").alias("names"))
        .selectExpr("names", f"{CATALOG}.`Blocks$Fetch`(names, {_MOST_FETCHES}) paths")
    )
    cores = int(spark.conf.get("spark.executor.cores", None) or _MOST_THREADS)
    zone = str(spark.conf.get("spark.sql.session.timeZone"))
    read = functools.partial(_read_blocks, min(cores, _MOST_THREADS), schema, zone)
    return Delivery(files, Intake(schema, read), functools.partial(_release, spark, delivery))


def _release(spark: SparkSession, delivery: int) -> None:
    with contextlib.suppress(Exception):  # the session may be gone, and its blocks with it
        release = f"{CATALOG}.`Blocks$Release`({delivery}L)"
        spark.sql(f"select {release} from values (0)").collect()  # no job


def _read_blocks(cores: int, schema: pa.Schema, zone: str, batches: Batches) -> Blocks:
    threads = min(cores, len(os.sched_getaffinity(0)))
    pending: collections.deque[tuple[int, Future[pa.RecordBatch]]] = collections.deque()

    def all_but(count: int) -> Blocks:
        while len(pending) > count:
            position, reading = pending.popleft()
            yield position, reading.result()

    with ThreadPoolExecutor(threads) as pool:
        for files in (row for batch in batches for row in batch.to_pylist()):
            for name, path in zip(files["names"], files["paths"], strict=True):
                contents, _, partition, number = name.split("_")[-4:]
                reading = pool.submit(_read, path, contents, schema, zone)
                pending.append((int(partition) << 32 | int(number), reading))
                yield from all_but(threads)
        yield from all_but(0)


def _read(path: str, contents: str, schema: pa.Schema, zone: str) -> pa.RecordBatch:
    with pa.memory_map(path) as file:
        block = file.read_buffer()
        numbers = np.frombuffer(block, np.int32)
        sizes = numbers[-2 : -2 - numbers[-1] : -1].astype(np.int64)
        starts = np.cumsum(sizes) - sizes
        if contents == "rows":
            return decode(block, starts, schema, zone)
        pieces = [deserialize(block[start:]).columns for start in starts]
        columns = [pa.concat_arrays(column) for column in zip(*pieces, strict=True)]  # a copy
        return pa.record_batch(columns, schema.names)
