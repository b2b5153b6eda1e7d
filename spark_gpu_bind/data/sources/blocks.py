"""Arrow blocks on their way through Spark's shuffle, as rows that each hold a piece of one.

Spark sends Python a fixed number of rows at a time. Whole blocks as rows would make one batch of
all a rank's data, which Spark 3.5 and 4.0 cannot hold past 2 GiB.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind.data.store import deserialize, serialize
from spark_gpu_bind.errors import DataError

# `key` routes a piece. `position` and `size` are its block's, and `start` its place in that.
SCHEMA = "key int, position long, size int, start int, piece binary"
_BATCH_BYTES = 32 << 20
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 10, 128 << 10


def piece_bytes(rows_per_batch: int) -> int:
    """Spark takes 0 or less for no limit on a batch's rows."""
    fitting = _BATCH_BYTES // max(rows_per_batch, 1)
    return min(max(fitting, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)


def cut(block: pa.RecordBatch, key: int, position: int, piece_size: int) -> pa.RecordBatch:
    data = serialize(block)
    edges = np.append(np.arange(0, data.size, piece_size), data.size).astype(np.int32)
    count = len(edges) - 1
    columns = {
        "key": np.full(count, key, np.int32),
        "position": np.full(count, position, np.int64),
        "size": np.full(count, data.size, np.int32),
        "start": edges[:-1],
        "piece": pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(edges), data]),
    }
    return pa.RecordBatch.from_pydict(columns)


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each block with its position, once its pieces have come, in whatever order."""
    unfinished: dict[int, tuple[pa.Buffer, int]] = {}
    for position, size, start, data in itertools.chain.from_iterable(map(_runs, batches)):
        if position not in unfinished:
            unfinished[position] = pa.allocate_buffer(size), size
        buffer, missing = unfinished.pop(position)
        np.frombuffer(buffer, np.uint8)[start : start + len(data)] = data
        if missing := missing - len(data):
            unfinished[position] = buffer, missing
        else:
            yield position, deserialize(buffer)
    if unfinished:
        raise DataError(
            "Spark's shuffle delivered only part of a rank's rows. Run the job again, and see the "
            "executors' logs for lost or corrupt shuffle files."
        )


def _runs(batch: pa.RecordBatch) -> Iterator[tuple[int, int, int, NDArray[np.uint8]]]:
    """Neighbouring pieces of one block as one, so that they are copied at once."""
    positions, sizes, starts = (batch[name].to_numpy() for name in ("position", "size", "start"))
    pieces = batch["piece"]
    _, offsets, data = pieces.buffers()
    width = np.int64 if pa.types.is_large_binary(pieces.type) else np.int32
    edges = np.frombuffer(offsets, width)[pieces.offset : pieces.offset + len(pieces) + 1]
    apart = (np.diff(positions) != 0) | (np.diff(starts) != np.diff(edges)[:-1])
    for first, end in itertools.pairwise([0, *np.flatnonzero(apart) + 1, len(pieces)]):
        if edges[first] < edges[end]:
            run = np.frombuffer(data, np.uint8)[edges[first] : edges[end]]
            yield int(positions[first]), int(sizes[first]), int(starts[first]), run
