"""Plan the rows of `run`: training and validation as one, in a fixed order for checkpoints."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_gpu_bind.data.columns import Columns, column, is_vector
from spark_gpu_bind.data.sources import delivery
from spark_gpu_bind.data.sources.delivery import Delivery
from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.jvm.java_parts import CATALOG
from spark_gpu_bind.storage.executor_files import ExecutorFiles

# Changing how rows are ordered or shared out would orphan users' checkpoints.
_PARTITIONS_FOR_EACH_RANK = 16
_VALIDATES, _FILES = "spark_gpu_bind_validates", "spark_gpu_bind_files"


def plan(
    training: DataFrame,
    validation: DataFrame | None,
    workers: int,
    balance: bool,
    mapped: bool,
    fixed_order: bool,
) -> Delivery:
    rows = _plain(training)
    if fixed_order:
        rows = _ordered_by_contents(rows, workers * _PARTITIONS_FOR_EACH_RANK)
    if validation is None:
        return delivery.deliver(rows, workers, balance, mapped)
    held_out = _plain(_like(training, validation))
    both = rows.withColumn(_VALIDATES, F.lit(False)).union(
        held_out.withColumn(_VALIDATES, F.lit(True))
    )
    return replace(delivery.deliver(both, workers, balance, mapped), with_validation=True)


def with_executor_files(rows: Delivery) -> Delivery:
    """Each rank's task also opens its executor's file systems to the rank."""
    receive = rows.receive

    def without_address(batch: pa.RecordBatch) -> pa.RecordBatch:
        if batch.num_rows:
            ExecutorFiles.address = batch[_FILES][0].as_py()
        return batch.select(range(batch.num_columns - 1))

    def receive_both(batches: Iterator[pa.RecordBatch], rank: int, store: RowStore) -> None:
        receive(map(without_address, batches), rank, store)

    partitions = rows.partitions.withColumn(_FILES, F.expr(f"{CATALOG}.Files()"))
    return replace(rows, partitions=partitions, receive=receive_both)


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
    keys = [
        F.to_json(F.struct(column(name))) if "map<" in kind or "variant" in kind else column(name)
        for name, kind in rows.dtypes
    ]
    digest = F.xxhash64(*map(F.xxhash64, keys))
    return rows.repartition(partitions, digest).sortWithinPartitions(digest, *keys)
