"""Cut a stream of Arrow batches into tables of other sizes, without copying."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa


def regroup(batches: Iterable[pa.RecordBatch], sizes: Iterable[int]) -> Iterator[pa.Table]:
    """A table for each size, each above 0; the last may fall short. Never reads ahead."""
    source, rest = iter(batches), None
    for size in sizes:
        parts = []
        while size and (batch := next(source, None) if rest is None else rest) is not None:
            parts.append(batch.slice(0, size))
            rest = batch.slice(size) if batch.num_rows > size else None
            size -= parts[-1].num_rows
        if parts := [part for part in parts if part.num_rows]:
            # Through pandas, an older Spark's batches can differ in type where one is all null.
            tables = [pa.Table.from_batches([part]) for part in parts]
            yield pa.concat_tables(tables, promote_options="permissive")
        if size:
            return


def regroup_within(
    batches: Iterable[pa.RecordBatch], rows: int, max_bytes: int
) -> Iterator[pa.Table]:
    """Tables of `rows` rows, or fewer where rows like the first would pass `max_bytes`."""
    source = (batch for batch in batches if batch.num_rows)
    if (first := next(source, None)) is not None:
        fitting = max_bytes * first.num_rows // max(first.nbytes, 1)
        sizes = itertools.repeat(max(1, min(rows, fitting)))
        yield from regroup(itertools.chain([first], source), sizes)


def step_sizes(rows: int, steps: int, size: int) -> list[int]:
    """Split a rank's rows over the steps that all ranks take. No row is dropped or repeated."""
    if steps and rows > (steps - 1) * size:
        return [size] * (steps - 1) + [rows - (steps - 1) * size]
    return [rows // steps + (step < rows % steps) for step in range(steps)]
