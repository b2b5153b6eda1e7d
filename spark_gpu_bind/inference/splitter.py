"""A splitter: a process that can see no GPU, and runs `split` for the worker that started it.

It is given some rows, and then asked for one handful of pieces after another. In between, the
user's generator waits, so a row's pieces are never all in memory.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind import helpers
from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference import failures, pieces, preparer
from spark_gpu_bind.inference.arguments import ColumnShapes
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.loaded import Loaded
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.pieces import Piece, PieceForm
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.spark.job_files import JobFiles

NAME = "python-split"  # as top and ps show it
MOST_PIECES = 10_000_000  # of one row, so that a generator without an end fails
_HANDFUL_BYTES, _HANDFUL_SECONDS = 4 << 20, 0.2


class Recipe(NamedTuple):
    split: Sealed
    key: str
    columns: ColumnShapes
    form: PieceForm
    bad_rows: BadRows
    handful: int  # pieces
    files: JobFiles


class Request(NamedTuple):
    """It comes with two parcels: a table, and one to fill with its next Handful."""

    recipe: Recipe | None  # only with the first of each task


class EndedRows(NamedTuple):
    counts: NDArray[np.int64]  # of each row's pieces, with those of earlier handfuls
    tried: NDArray[np.bool_]
    errors: dict[int, str]
    shown: dict[int, str]


class Handful(NamedTuple):
    pieces: pa.RecordBatch
    ended: EndedRows
    is_last: bool  # of its table


class _End(NamedTuple):
    pieces: int = 0
    tried: bool = True
    error: str = ""
    shown: str = ""


def serve() -> Iterator[bool | Exception | None]:
    """Yields None once it has started, and then an answer to each request."""
    preparer.keep_to_the_cpu(NAME, "split")
    yield None
    handfuls: Iterator[Handful] | None = None
    for request, (rows, result) in helpers.requests(Request):
        parcels = Parcel[None](rows), Parcel[Handful](result)
        try:
            if request.recipe:
                (recipe := request.recipe).files.adopt()
            handfuls = handfuls or _handfuls(recipe, parcels[0].open_table())
            parcels[1].filled(handful := next(handfuls))
            handfuls = None if handful.is_last else handfuls
            del handful
            yield True
        except Exception as error:
            handfuls = None
            yield failures.portable(error, "split")
        del parcels


def _handfuls(recipe: Recipe, table: pa.Table) -> Iterator[Handful]:
    split = cache.of_process.get(CPU, recipe.key, lambda: Loaded(recipe.split.opened)).enter()
    assert callable(split)
    made, ends, size, start = list[Piece](), list[_End](), 0, time.monotonic()
    for each in _pieces_and_ends(recipe, split, table):
        if isinstance(each, _End):
            ends.append(each)
        else:
            made.append(each)
            size += len(each.piece)
        is_full = len(made) >= recipe.handful or size >= _HANDFUL_BYTES
        if is_full or time.monotonic() - start > _HANDFUL_SECONDS:
            yield _handful(made, ends, is_last=False)
            made, ends, size, start = [], [], 0, time.monotonic()
    yield _handful(made, ends, is_last=True)


def _handful(made: list[Piece], ends: list[_End], is_last: bool) -> Handful:
    ended = EndedRows(
        np.array([end.pieces for end in ends], np.int64),
        np.array([end.tried for end in ends], bool),
        {row: end.error for row, end in enumerate(ends) if end.error},
        {row: end.shown for row, end in enumerate(ends) if end.error},
    )
    return Handful(pieces.as_batch(made), ended, is_last)


def _pieces_and_ends(
    recipe: Recipe, split: Callable[..., object], table: pa.Table
) -> Iterator[Piece | _End]:
    tried, names = recipe.bad_rows.to_try(table), table.column_names
    staged = _values(recipe.columns, table if tried.all() else table.filter(tried))
    for row, is_tried in enumerate(tried.tolist()):
        if not is_tried:
            yield _End(tried=False)
            continue
        values, count, shown = next(staged), 0, ""
        try:
            if isinstance(values, Exception):
                raise values
            for piece in _iterable(split(*values)):
                if count == MOST_PIECES:
                    raise DataError(f"A row may have {MOST_PIECES:,} pieces. Yield larger ones.")
                shown = shown or failures.in_words(names, values)
                yield recipe.form.written(piece, count, shown)
                count += 1
        except Exception as error:
            fault, shown = failures.fault(error, CPU), failures.shortened(table.slice(row, 1))
            if not recipe.bad_rows.report:
                failures.with_row(error, failures.of_piece(shown, count))
                raise
            yield _End(count, error=failures.of_piece(fault.message, count), shown=shown)
        else:
            yield _End(count)


def _values(columns: ColumnShapes, table: pa.Table) -> Iterator[list[object] | Exception]:
    """Each row's, or why it has none."""
    if not table.num_rows:
        return
    try:
        rows: list[list[object] | Exception] = [
            row.values for row in columns.stage_rows(table).each_row()
        ]
    except (ValueError, OverflowError) as error:  # ours, or of a value that Python lacks
        half = table.num_rows // 2
        halves = table.slice(0, half), table.slice(half)
        rows = [row for each in halves for row in _values(columns, each)] if half else [error]
    yield from rows


def _iterable(given: object) -> Iterable[object]:
    # A text or a dictionary would pass for its characters or its keys.
    if isinstance(given, str | bytes | bytearray | Mapping) or not isinstance(given, Iterable):
        raise DataError(
            f"split returned a {type(given).__name__}. Yield each piece, or return a list of them."
        )
    return given
