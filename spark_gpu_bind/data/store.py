"""A rank's rows: in memory up to a budget, and on the executor's local disk past it."""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.executor.folder import scratch_folder

SHUFFLE_WINDOW_BYTES = 256 << 20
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
        self._sizes: dict[int, int] = {}
        self._file: IO[bytes] | None = None

    def add(self, order: int, batch: pa.RecordBatch) -> None:
        """Blocks are read back by `order`, so the order of arrival does not matter."""
        self.rows += batch.num_rows
        size = self._sizes[order] = batch.nbytes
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

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self._read, sorted(self._blocks))

    def shuffled(self, random: np.random.Generator) -> Iterator[pa.RecordBatch]:
        """Blocks in a random order, and rows at random within a window of blocks."""
        order = random.permutation(sorted(self._blocks))
        # By their sizes on arrival, so that the order does not depend on what was spilled.
        sizes = [self._sizes[block] for block in order.tolist()]
        windows = np.cumsum(sizes) // SHUFFLE_WINDOW_BYTES
        for blocks in np.split(order, np.flatnonzero(np.diff(windows)) + 1):
            for window in regroup_within(map(self._read, blocks.tolist()), self.rows, sys.maxsize):
                yield from window.take(random.permutation(window.num_rows)).to_batches()

    def digest(self) -> str:
        """Equal for stores that serve the same rows in the same order, shuffled or not."""
        digest = hashlib.sha256()
        for order in sorted(self._blocks):
            digest.update(self._sizes[order].to_bytes(8))
            digest.update(serialize(self._read(order)))
        return digest.hexdigest()

    def close(self) -> None:
        self._blocks.clear()
        pa.default_memory_pool().release_unused()
        if self._file:
            self._file.close()

    def _read(self, order: int) -> pa.RecordBatch:
        block = self._blocks[order]
        if isinstance(block, _Spilled) and self._file:
            return deserialize(os.pread(self._file.fileno(), block.size, block.offset))
        return block


class TwoSplitStore(RowStore):
    """Takes rows whose last column tells whether they are for validation, and keeps them apart."""

    def __init__(self, schema: pa.Schema, budget: int) -> None:
        super().__init__(schema, 0)
        plain = schema.remove(len(schema) - 1)
        self.training = RowStore(plain, budget - budget // 4)
        self.validation = RowStore(plain, budget // 4)

    def add(self, order: int, batch: pa.RecordBatch) -> None:
        flags, rows = batch.columns[-1], batch.select(range(batch.num_columns - 1))
        if flags.true_count and flags.false_count:
            self.validation.add(order, rows.filter(flags))
            self.training.add(order, rows.filter(pc.invert(flags)))
        else:
            (self.validation if flags.true_count else self.training).add(order, rows)

    def close(self) -> None:
        self.training.close()
        self.validation.close()
