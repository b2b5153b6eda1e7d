"""The mapped route to a scorer: its input holds places, and the rows lie in the JVM's lanes.

jvm/parts/lanes/Lane.java writes a lane. A place is 12 bytes: the lane, the row's size, and how many
bytes the lane had taken before it. That of a large row is padded with a multiple of 8 bytes. A row
that found its lane full stands in the input itself. Beside a columnar engine, pieces of columns take
the place of rows: each is an Arrow stream.

No place is read after its reuse: the JVM reuses only what this reader has released, which is an
unbroken run of rows that it has already copied. A lane serves one task, and is never used again.
"""

import contextlib
import functools
import itertools
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import TaskContext
from pyspark.sql.types import StructType

from spark_gpu_bind import processes
from spark_gpu_bind.data.sources.unsafe_rows import Numbers, decode
from spark_gpu_bind.data.store import deserialize
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.spark.arrow_types import arrow_type

_OPENING = b"spark_gpu_bind:places:"  # then the rows' type, a line break, and the first row's place
_HEADER_BYTES, _PIECE_BYTES = 4096, 16 << 20
_COUNTER_MASK = (1 << 32) - 1
Copy = Callable[[NDArray[np.uint8], Numbers, Numbers], list[pa.RecordBatch]]  # by starts and sizes


def with_rows(inputs: Iterable[Sequence[pa.Array]]) -> Iterator[list[pa.Array]]:
    """Each batch's columns as the scorer was given them. Raises DataError without places."""
    batches: Iterator[Sequence[pa.Array]] = (columns for columns in inputs if len(columns[0]))
    if (first := next(batches, None)) is None:
        return
    opening = first[0][0].as_py() if first[0].type in (pa.binary(), pa.large_binary()) else None
    if opening is None or not opening.startswith(_OPENING):
        raise _unreachable("something has come between the rows' sender and the scorer")
    kind, _, row = opening.removeprefix(_OPENING).partition(b"\n")
    schema, lanes = _schema(kind), dict[int, _Lane]()

    def copy_rows(data: NDArray[np.uint8], starts: Numbers, _: Numbers) -> list[pa.RecordBatch]:
        return [decode(data, starts, schema)]

    head = [pa.array([row]), *(column[:1] for column in first[1:])]
    batches = itertools.chain([head, [column[1:] for column in first]], batches)
    for places, *others in batches:
        done = 0
        for rows in _read(places.cast(pa.binary()), copy_rows, lanes):
            restored = [column.slice(done, rows.num_rows) for column in others]
            for position, column in zip(schema.names, rows.columns, strict=True):
                restored.insert(int(position), column)
            done += rows.num_rows
            yield restored


def with_columns(inputs: Iterable[Sequence[pa.Array]]) -> Iterator[list[pa.Array]]:
    """The same for pieces of columns. The input has a null for each row but a piece's last."""
    lanes: dict[int, _Lane] = {}
    for (places,) in inputs:
        for piece in _read(places.drop_null().cast(pa.binary()), _copy_pieces, lanes):
            yield piece.columns


def _copy_pieces(data: NDArray[np.uint8], starts: Numbers, sizes: Numbers) -> list[pa.RecordBatch]:
    copies = [pa.allocate_buffer(size) for size in sizes]  # a pool's warm pages
    for copy, start in zip(copies, starts, strict=True):
        np.frombuffer(copy, np.uint8)[:] = data[start : start + copy.size]
    return list(map(deserialize, copies))


@functools.lru_cache(maxsize=8)
def _schema(kind: bytes) -> pa.Schema:
    return pa.schema(list(arrow_type(StructType.fromJson(json.loads(kind)))))


def _read(sent: pa.Array, copy: Copy, lanes: dict[int, "_Lane"]) -> Iterator[pa.RecordBatch]:
    if not len(sent):
        return
    edges = np.frombuffer(sent.buffers()[1], np.int32, len(sent) + 1, 4 * sent.offset)
    data = np.frombuffer(sent.buffers()[2], np.uint8)
    is_place = np.diff(edges) & 4 > 0  # a row's size is a multiple of 8
    for first, end in _runs(is_place):
        run, starts = data[edges[first] : edges[end]], edges[first:end] - edges[first]
        if not is_place[first]:
            yield from copy(run, starts.astype(np.int64), np.diff(edges[first : end + 1]))
            continue
        words, at = run.view(np.uint32), starts >> 2
        names, sizes, counts = (words[at + n].astype(np.int64) for n in range(3))
        # In pieces, so that large rows take little memory and their room is free early.
        for low, high in _runs(names + (np.cumsum(sizes) // _PIECE_BYTES << 32)):
            if (name := int(names[low])) not in lanes:
                lanes[name] = _Lane(name)
            yield from lanes[name].take(sizes[low:high], counts[low:high], copy)


def _runs(values: NDArray[np.generic]) -> Iterator[tuple[int, int]]:
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return itertools.pairwise([0, *changes.tolist(), len(values)])


class _Lane:
    """The mapping ends with this object, which nothing outside this module refers to."""

    def __init__(self, name: int) -> None:
        memory = np.frombuffer(_map(f"spark-gpu-bind-lane-{name:x}"), np.uint8)
        self._released, self._rows = memory[8:12].view(np.uint32), memory[_HEADER_BYTES:]
        task = TaskContext.get()
        if task is None or memory[:8].view(np.int64)[0] != task.taskAttemptId():
            raise _unreachable("they belong to another task")

    def take(self, sizes: Numbers, counts: Numbers, copy: Copy) -> list[pa.RecordBatch]:
        starts = counts % len(self._rows)
        wrapped = starts + sizes > len(self._rows)
        ends = (counts + sizes + wrapped * (len(self._rows) - starts)) & _COUNTER_MASK
        rows = copy(self._rows, np.where(wrapped, 0, starts), sizes)
        # After a gap, as a limit leaves, nothing is released: the lane fills, and rows go round it.
        if counts[0] == self._released[0] and (ends[:-1] == counts[1:]).all():
            self._released[0] = ends[-1]
        return rows


def _map(name: str) -> mmap.mmap:
    """The file has no path, so it is opened through the descriptor that the JVM holds."""
    for pid in processes.lineage(os.getppid()):
        with contextlib.suppress(OSError):
            for entry in sorted(os.scandir(f"/proc/{pid}/fd"), key=lambda e: -int(e.name)):
                with contextlib.suppress(OSError):
                    if f"/{name} " in f"{os.readlink(entry)} ":
                        with open(entry, "r+b") as file:
                            if name in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                                return mmap.mmap(file.fileno(), 0)
    raise _unreachable("their task has ended, or this worker may not open its JVM's files")


def _unreachable(cause: str) -> DataError:
    return DataError(
        f"A Python worker cannot read the rows that its executor mapped: {cause}. Pass "
        "direct_read=False, as on a platform that isolates Python from the JVM."
    )
