"""What the routes to the ranks have in common: their result, and the shuffle that steers rows."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

Batches = Iterator[pa.RecordBatch]
Blocks = Iterator[tuple[int, pa.RecordBatch]]  # each with its position among its rank's
RANK, KEY = "rank", "key"


@dataclass(frozen=True)
class Intake:
    """How a rank reads its partition."""

    schema: pa.Schema
    blocks: Callable[[Batches], Blocks]
    with_validation: bool = False  # the schema's last column then tells those rows
    even_out: bool = False


@dataclass(frozen=True)
class Delivery:
    partitions: DataFrame  # one for each rank
    intake: Intake
    release: Callable[[], object] = lambda: None  # on the driver, once the ranks have ended


def one_partition_each(parts: DataFrame, workers: int, *placeholder: object) -> DataFrame:
    """Shuffle rows whose first column is KEY, so that partition n holds those of rank n.

    Each rank also gets a placeholder row, or Spark would drop the stage when the input is empty.
    """
    keys = F.explode(F.array(*map(F.lit, shuffle_keys(workers))))
    placeholders = parts.sparkSession.range(0, 1, 1, 1).select(keys, *map(F.lit, placeholder))
    return parts.union(placeholders).repartition(workers, KEY)


def shuffle_keys(workers: int) -> list[int]:
    """For each partition, an integer that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    candidates = itertools.count()
    while len(keys) < workers:
        key = next(candidates)
        keys.setdefault(_spark_hash(key) % workers, key)
    return [keys[rank] for rank in range(workers)]


def _spark_hash(value: int) -> int:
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
