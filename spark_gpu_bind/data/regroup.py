"""Cut a stream of Arrow batches into tables of other sizes, without copying."""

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
        if any(part.num_rows for part in parts):
            yield joined(parts)
        if size:
            return


def regroup_within(
    batches: Iterable[pa.RecordBatch], rows: int, max_bytes: int
) -> Iterator[pa.Table]:
    """Tables of at most `rows` rows and `max_bytes`. A row that is larger than that goes alone."""
    parts: list[pa.RecordBatch] = []
    rows_left, bytes_left = rows, max_bytes
    for batch in batches:
        while batch.num_rows:
            offered = batch.slice(0, rows_left)
            part, size = _start_within(offered, bytes_left, least=0 if parts else 1)
            parts.append(part)
            batch = batch.slice(part.num_rows)
            rows_left, bytes_left = rows_left - part.num_rows, bytes_left - size
            if part.num_rows < offered.num_rows or not rows_left or bytes_left <= 0:
                yield joined(parts)
                parts, rows_left, bytes_left = [], rows, max_bytes
    if parts:
        yield joined(parts)


def _start_within(batch: pa.RecordBatch, max_bytes: int, least: int) -> tuple[pa.RecordBatch, int]:
    surely_fewer = 1
    while (size := batch.nbytes) > max_bytes and batch.num_rows > least:
        fitting = min(batch.num_rows * max_bytes // size, batch.num_rows - surely_fewer)
        batch = batch.slice(0, max(fitting, least))
        surely_fewer *= 2  # where a few large rows lead, proportion alone would creep
    return batch, size


def joined(parts: list[pa.RecordBatch]) -> pa.Table:
    """Through pandas, an older Spark's batches can differ in type where one is all null."""
    tables = [pa.Table.from_batches([part]) for part in parts if part.num_rows]
    return pa.concat_tables(tables, promote_options="permissive")


def step_sizes(rows: int, steps: int, size: int) -> list[int]:
    """Split a rank's rows over the steps that all ranks take. No row is dropped or repeated."""
    if steps and rows > (steps - 1) * size:
        return [size] * (steps - 1) + [rows - (steps - 1) * size]
    return [rows // steps + (step < rows % steps) for step in range(steps)]
