"""The Arrow route to the ranks: Python packs blocks, and Spark's shuffle carries them."""

import contextlib
import itertools

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import DataFrame

from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.data.sources import blocks
from spark_gpu_bind.data.sources.route import (
    RANK,
    Batches,
    Delivery,
    Intake,
    one_partition_each,
    shuffle_keys,
)
from spark_gpu_bind.data.store import RowStore

BLOCK_BYTES = 4 << 20
PACKING_BYTES = 64 << 20  # that a packing task holds in memory; the rest waits on local disk
_ROWS_PER_BATCH = "spark.sql.execution.arrow.maxRecordsPerBatch"


def deliver(rows: DataFrame, schema: pa.Schema, workers: int) -> Delivery:
    keys = shuffle_keys(workers)
    piece_size = blocks.piece_bytes(int(str(rows.sparkSession.conf.get(_ROWS_PER_BATCH))))

    def pack(batches: Batches) -> Batches:
        partition = context.partitionId() if (context := TaskContext.get()) else 0
        positions = itertools.count(partition << 32)
        tables = regroup_within(batches, 1 << 30, BLOCK_BYTES * min(workers, 16))
        whole = (batch for table in tables for batch in table.combine_chunks().to_batches())
        for batch in _after_the_last(whole, schema):
            columns = pa.record_batch(batch.columns[:-1], schema.names)
            for rank in pc.unique(batch[RANK]).to_pylist():
                share = columns.filter(pc.equal(batch[RANK], rank)) if workers > 1 else columns
                yield blocks.cut(share, keys[rank], next(positions), piece_size)

    pieces = rows.mapInArrow(pack, blocks.SCHEMA)
    return Delivery(
        one_partition_each(pieces, workers, -1, 0, 0, b""), Intake(schema, blocks.joined)
    )


def _after_the_last(batches: Batches, schema: pa.Schema) -> Batches:
    """The same batches, once all have been read.

    Some Linux kernels stall a loopback connection for good when both its directions are full.
    """
    with contextlib.closing(RowStore(schema, PACKING_BYTES)) as held:
        for order, batch in enumerate(batches):
            held.add(order, batch)
        yield from held.batches()
