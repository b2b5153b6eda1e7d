"""Steps stand between a task's rows and its batches, and are undone on the results."""

import itertools
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import pyarrow as pa

from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.inference.counters import Counters
from spark_gpu_bind.inference.scored import Scored


class Step(Protocol):
    """An empty batch is a flush: what is held before it goes on, and then so does the flush."""

    def forward(self, rows: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """On the reading thread."""

    def back(self, scored: Scored) -> Iterator[Scored]:
        """On the main thread, with the results of what `forward` gave, in that order."""

    def close(self) -> None: ...


@runtime_checkable
class HasSteps(Protocol):
    """A Scorer may."""

    def steps(self, counters: Counters) -> list[Step]: ...


def in_batches(source: Iterator[pa.RecordBatch], rows: int, size: int) -> Iterator[pa.Table]:
    """Full tables, but for the last before a flush, which itself is an empty one."""
    for has_rows, run in itertools.groupby(source, lambda batch: batch.num_rows > 0):
        if has_rows:
            yield from regroup_within(run, rows, size)
        else:
            yield from (pa.Table.from_batches([flush]) for flush in run)
