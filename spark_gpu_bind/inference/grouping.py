"""The Step of `group_by_length`: it sorts a stretch of rows at a time, and their results back."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_gpu_bind.data import arrays
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.inference.failures import are_pieces
from spark_gpu_bind.inference.feed import Feed
from spark_gpu_bind.inference.scored import Scored, ScoredQueue
from spark_gpu_bind.inference.steps import in_batches

# The first stretches are short, so that the model starts soon. Of N batches, about 1/N is padding.
_BATCHES, _MOST_ROWS, _MOST_BYTES = (8, 32, 64), 1 << 16, 128 << 20
_READ_BYTES, _RESULT_BYTES = 8 << 20, 64 << 20  # at a time


def rows_to_group(batch_rows: int, batches: int = _BATCHES[-1]) -> int:
    return batch_rows * min(batches, max(_MOST_ROWS // batch_rows, 2))


class Grouping:
    def __init__(self, batch_rows: int) -> None:
        self._batch_rows = batch_rows
        self._places: collections.deque[NDArray[np.intp]] = collections.deque()  # once sorted
        self._scored = ScoredQueue()
        self._result_bytes = 1  # for each row, lately
        self._sorted: Feed[list[pa.RecordBatch]] | None = None

    def forward(self, rows: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        # The next stretch is read while this one is scored, or the model would wait between them.
        self._sorted = Feed(self._stretches(rows), lambda waiting: not waiting)
        return itertools.chain.from_iterable(self._sorted)

    def _stretches(self, rows: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
        held: list[pa.Table] = []
        turn = count = size = 0
        for table in in_batches(rows, self._batch_rows, _READ_BYTES):
            held.append(table)
            count, size = count + table.num_rows, size + table.nbytes
            wanted = rows_to_group(self._batch_rows, _BATCHES[min(turn, len(_BATCHES) - 1)])
            is_full = count >= wanted or max(size, count * self._result_bytes) >= _MOST_BYTES
            if count and (is_full or not table.num_rows):
                # Down and up in turn, since a batch may span two stretches.
                yield self._in_order(held, descending=turn % 2 == 0)
                turn, count, size = turn + 1, 0, 0
            if not table.num_rows:
                held.clear()
                yield [pa.RecordBatch.from_pylist([], table.schema)]
        if count:
            yield self._in_order(held, descending=turn % 2 == 0)

    def _in_order(self, held: list[pa.Table], descending: bool) -> list[pa.RecordBatch]:
        table = pa.concat_tables(held, promote_options="permissive")
        held.clear()
        lengths = _lengths_of_rows(table)
        order = np.argsort(-lengths if descending else lengths, kind="stable")
        self._places.append(np.argsort(order))
        return list(table.take(order).to_batches())

    def back(self, scored: Scored) -> Iterator[Scored]:
        self._scored.add(scored)
        if scored.rows:
            self._result_bytes = scored.results.nbytes // scored.rows
        while self._places and len(self._places[0]) <= self._scored.rows:
            places = self._places.popleft()
            yield from _restored(self._scored.take(len(places)), places)
        if not scored.rows:
            yield scored

    def close(self) -> None:
        if self._sorted:
            self._sorted.close()


def _restored(parts: list[Scored], places: NDArray[np.intp]) -> Iterator[Scored]:
    """Large results go some at a time, since one Arrow array may not hold them all."""
    turns = sum(part.results.nbytes for part in parts) // _RESULT_BYTES + 1
    if turns == 1:
        yield Scored.joined(parts).at(places)
        return
    starts = np.cumsum([0, *(part.rows for part in parts)])
    for wanted in np.array_split(places, min(turns, len(places))):
        rising = np.sort(wanted)
        shares = np.split(rising, np.searchsorted(rising, starts[1:-1]))
        found = [p.at(rows - at) for p, rows, at in zip(parts, shares, starts, strict=False)]
        yield Scored.joined(found).at(np.searchsorted(rising, wanted))


def _lengths_of_rows(table: pa.Table) -> NDArray[np.int64]:
    if are_pieces(table):
        return np.asarray(table["length"].to_numpy())
    measured = [column for column in table.columns if _has_length(column.type)]
    if not measured and not any(map(pa.types.is_null, table.schema.types)):
        kinds = ", ".join(f"{field.name} is {field.type}" for field in table.schema)
        raise SettingError(
            f"group_by_length needs a column of texts, bytes or arrays, but {kinds:.300}. Pass "
            "such a column, or leave group_by_length out."
        )
    lengths = np.zeros(table.num_rows, np.int64)
    for column in measured:
        lengths += np.concatenate([_lengths(chunk) for chunk in column.chunks if len(chunk)])
    return lengths


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _has_length(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return not arrays.is_vector(kind) and any(_has_length(field.type) for field in kind)
    return _is_text(kind) or kind in (pa.binary(), pa.large_binary()) or arrays.is_list(kind)


def _lengths(array: pa.Array) -> NDArray[np.int64]:
    """Characters, bytes and numbers, at any depth. A null has none."""
    kind = array.type
    if pa.types.is_struct(kind):
        fields = [_lengths(field) for field in array.flatten() if _has_length(field.type)]
        return np.asarray(np.sum(fields, axis=0))
    if arrays.is_list(kind):
        counted = pc.list_value_length(array)
    else:
        counted = pc.utf8_length(array) if _is_text(kind) else pc.binary_length(array)
    lengths: NDArray[np.int64] = counted.fill_null(0).to_numpy().astype(np.int64)
    if arrays.is_list(kind) and _has_length(kind.value_type):
        before = np.concatenate([[0], np.cumsum(_lengths(array.flatten()))])
        return np.diff(before[np.cumsum(lengths)], prepend=0)
    return lengths
