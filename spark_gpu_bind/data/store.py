"""A rank's rows: in memory up to a budget, and on the executor's local disk past it."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from spark_gpu_bind.executor.folder import scratch_folder

_MOST_RANKS_PER_HOST = 8
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def serialize(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialize(data: pa.Buffer | bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()


def default_budget(workers: int) -> int:
    """A quarter of the host's or container's memory, shared among the ranks it may have."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // 4 // min(workers, _MOST_RANKS_PER_HOST)


class _Spilled(NamedTuple):
    offset: int
    size: int


class RowStore:
    def __init__(self, schema: pa.Schema, budget: int) -> None:
        self.schema = schema
        self.rows = self.spilled_bytes = 0
        self._free = budget
        self._blocks: dict[int, pa.RecordBatch | _Spilled] = {}
        self.sizes: dict[int, int] = {}
        self._file: IO[bytes] | None = None

    def add(self, order: int, batch: pa.RecordBatch) -> None:
        """Blocks are read back by `order`, so the order of arrival does not matter."""
        self.rows += batch.num_rows
        size = self.sizes[order] = batch.nbytes
        if size <= self._free:
            self._free -= size
            self._blocks[order] = batch
            return
        self._free = 0
        self._file = self._file or tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        written = self._file.write(serialize(batch))
        self._file.flush()
        self._blocks[order] = _Spilled(self.spilled_bytes, written)
        self.spilled_bytes += written

    def extend(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            self.add(max(self.sizes, default=0) + 1, batch)

    def pop(self, rows: int) -> list[pa.RecordBatch]:
        """Remove the last rows, and return them."""
        popped: list[pa.RecordBatch] = []
        while rows > 0:
            batch = self.read(last := max(self.sizes))
            del self._blocks[last], self.sizes[last]
            self.rows -= batch.num_rows
            if kept := max(batch.num_rows - rows, 0):
                self.add(last, batch[:kept])
            popped.insert(0, batch[kept:])
            rows -= batch.num_rows
        return popped

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.read, sorted(self._blocks))

    def close(self) -> None:
        self._blocks.clear()
        pa.default_memory_pool().release_unused()
        if self._file:
            self._file.close()

    def read(self, order: int) -> pa.RecordBatch:
        block = self._blocks[order]
        if isinstance(block, _Spilled) and self._file:
            return deserialize(os.pread(self._file.fileno(), block.size, block.offset))
        return block
