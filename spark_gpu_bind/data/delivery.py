"""Getting a DataFrame's rows to the ranks. The input is evaluated once.

Partitions are packed into Arrow blocks in parallel, and Spark shuffles the blocks, not the rows.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from spark_gpu_bind.data import parquet_reader
from spark_gpu_bind.data.parquet_plan import ParquetSource
from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.data.store import RowStore, deserialize, serialize

BLOCK_BYTES = 4 << 20
_BLOCKS = "key int, position long, block binary"
_ROUTE = "spark_gpu_bind_rank"
Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class Delivery:
    tickets: DataFrame  # one partition for each rank
    schema: pa.Schema
    receive: Callable[[Batches, int, RowStore], None]


def no_rows(spark: SparkSession, workers: int) -> Delivery:
    return Delivery(spark.range(0, workers, 1, workers), pa.schema([]), _receive_nothing)


def from_parquet(spark: SparkSession, source: ParquetSource, workers: int) -> Delivery:
    receive = functools.partial(_receive_parquet, source, workers)
    return Delivery(no_rows(spark, workers).tickets, source.schema, receive)


def by_shuffle(
    frame: DataFrame,
    workers: int,
    *,
    balance: bool = True,
    together: Column | None = None,
    check: Callable[[pa.RecordBatch], None] | None = None,
) -> Delivery:
    """Rows with one value of `together` stay on one rank. `check` may refuse a batch early."""
    schema = to_arrow_schema(frame.schema)
    if routed := together is not None:
        frame = frame.withColumn(_ROUTE, F.pmod(F.xxhash64(together), F.lit(workers)))
    names = frame.columns
    frame = frame.toDF(*(f"c{n}" for n in range(len(names))))  # mapInArrow trips over dots
    keys = shuffle_keys(workers)

    def pack(batches: Batches) -> Batches:
        partition = context.partitionId() if (context := TaskContext.get()) else 0
        positions = itertools.count(partition << 32)
        turn = partition
        for table in regroup_within(batches, 1 << 30, BLOCK_BYTES * min(workers, 16)):
            (batch,) = table.rename_columns(names).combine_chunks().to_batches()
            if check:
                check(batch)
            if routed:
                shares = _by_route(batch, workers)
            elif balance:
                shares = _evenly(batch, workers, turn)
                turn += batch.num_rows
            else:
                shares = {partition % workers: batch}
            for rank, share in shares.items():
                if share.num_rows:
                    yield _block(keys[rank], next(positions), serialize(share))

    # A row for each rank, or Spark would drop the stage when the input is empty.
    tickets = frame.sparkSession.range(0, 1, 1, 1).select(
        F.explode(F.array(*map(F.lit, keys))), F.lit(-1).cast("long"), F.lit(None).cast("binary")
    )
    blocks = frame.mapInArrow(pack, _BLOCKS).union(tickets)
    return Delivery(blocks.repartition(workers, "key"), schema, _receive_blocks)


def _evenly(batch: pa.RecordBatch, workers: int, turn: int) -> dict[int, pa.RecordBatch]:
    size, longer = divmod(batch.num_rows, workers)
    return {
        (turn + n) % workers: batch.slice(n * size + min(n, longer), size + (n < longer))
        for n in range(workers)
    }


def _by_route(batch: pa.RecordBatch, workers: int) -> dict[int, pa.RecordBatch]:
    rows = batch.select(range(batch.num_columns - 1))
    return {rank: rows.filter(pc.equal(batch.column(_ROUTE), rank)) for rank in range(workers)}


def _block(key: int, position: int, data: pa.Buffer) -> pa.RecordBatch:
    offsets = pa.array([0, data.size], pa.int32()).buffers()[1]
    block = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, data])
    columns = [pa.array([key], pa.int32()), pa.array([position], pa.int64()), block]
    return pa.record_batch(columns, ["key", "position", "block"])


def _receive_nothing(batches: Batches, rank: int, store: RowStore) -> None:
    for _ in batches:
        pass


def _receive_blocks(batches: Batches, rank: int, store: RowStore) -> None:
    for batch in batches:
        for position, block in zip(batch.column("position"), batch.column("block"), strict=True):
            if block.is_valid:
                store.add(position.as_py(), deserialize(block.as_buffer()))


def _receive_parquet(
    source: ParquetSource, workers: int, batches: Batches, rank: int, store: RowStore
) -> None:
    _receive_nothing(batches, rank, store)
    threads = context.cpus() if (context := TaskContext.get()) else 1
    for position, batch in enumerate(parquet_reader.share(source, rank, workers, threads)):
        store.add(position, batch)


def shuffle_keys(workers: int) -> list[int]:
    """For each partition, an integer that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    candidates = itertools.count()
    while len(keys) < workers:
        key = next(candidates)
        keys.setdefault(spark_hash(key) % workers, key)
    return [keys[rank] for rank in range(workers)]


def spark_hash(value: int) -> int:
    """Spark SQL's hash() of an int: 32-bit MurmurHash3 with seed 42."""
    bits = 0xFFFFFFFF

    def rotated(word: int, by: int) -> int:
        return (word << by | word >> (32 - by)) & bits

    word = rotated(value * 0xCC9E2D51 & bits, 15) * 0x1B873593 & bits
    state = (rotated(42 ^ word, 13) * 5 + 0xE6546B64) & bits ^ 4
    state = (state ^ state >> 16) * 0x85EBCA6B & bits
    state = (state ^ state >> 13) * 0xC2B2AE35 & bits
    state ^= state >> 16
    return state - (state >> 31 << 32)
