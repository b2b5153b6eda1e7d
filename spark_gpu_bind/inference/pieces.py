"""What `split` yields, as the rows of a table, and how a batch of them reaches a function.

A piece is pickled when it is yielded. So it keeps its exact type, and a generator may reuse its
buffer. How it arrives depends on the piece alone: unlike pieces go to separate calls.
"""

import itertools
import pickle
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import cloudpickle

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import NumpyFormat, Staged, fits_a_device
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.inference.arguments import Arguments, from_prepared
from spark_gpu_bind.inference.contracts import Inputs, Part
from spark_gpu_bind.inference.failures import OF_PIECES, are_pieces

MOST_PIECE_BYTES = 1 << 30
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_Form = Literal["columns", "tuple", "dict"]


class Piece(NamedTuple):
    piece: bytes
    layout: str  # pieces of one layout can share a call
    length: int
    number: int  # in its row, from 0
    row: str  # as an error shows it


_TYPES = pa.binary(), pa.string(), pa.int64(), pa.int64(), pa.string()
SCHEMA = pa.schema(zip(Piece._fields, _TYPES, strict=True), {OF_PIECES: b""})


def as_batch(pieces: Sequence[Piece]) -> pa.RecordBatch:
    columns = [pa.array([each[n] for each in pieces], kind) for n, kind in enumerate(_TYPES)]
    return pa.record_batch(columns, schema=SCHEMA)


def alike(table: pa.Table) -> list[pa.Table]:
    """The runs that can each share a call. A table of rows is one."""
    if not are_pieces(table):
        return [table]
    layouts = table["layout"]
    changes = np.flatnonzero(pc.not_equal(layouts[1:], layouts[:-1]).to_numpy()) + 1
    edges = itertools.pairwise([0, *changes.tolist(), table.num_rows])
    return [table.slice(start, end - start) for start, end in edges]


@dataclass(frozen=True)
class PieceForm:
    """It writes pieces, and reads them as `ColumnShapes` reads columns."""

    ragged: bool = False
    for_torch: bool = False  # the model gets them as tensors, so bfloat16 can stay
    are_files: bool = False  # for Images, which reads the bytes as they are
    need_length: bool = False

    def written(self, piece: object, number: int, row: str) -> Piece:
        if self.are_files:
            if not isinstance(piece, bytes | bytearray | memoryview):
                raise DataError(f"split gave a {type(piece).__name__}. For Images, yield bytes.")
            data, layout = bytes(piece), ""
            length = len(data)
        else:
            form, names, given = _taken_apart(piece)
            values = list(map(self._on_host, given))
            data, length = _pickled((form, names, values)), self._length(values, piece)
            kinds = [self._is_stacked(v) and (_name(v.dtype), v.shape) for v in values]
            layout = repr((form, names, kinds))
        if len(data) > MOST_PIECE_BYTES:
            raise DataError(f"A piece has {len(data):,} bytes. Yield pieces of at most 1 GiB.")
        return Piece(data, layout, length, number, row)

    def stage(self, target: NumpyFormat, table: pa.Table) -> Arguments:
        """The pieces must be `alike`."""
        forms, names, pieces = zip(*map(pickle.loads, table.column(0).to_pylist()), strict=True)
        values: list[Staged] = []
        for column in zip(*pieces, strict=True):
            if self._is_stacked(first := column[0]):
                memory = target.staging((len(column), *first.shape), first.dtype)
                values.append(np.stack(column, out=memory))
            else:
                values.append(list(column))
        return Arguments(table.num_rows, values, forms[0], names[0])

    def stage_rows(self, table: pa.Table) -> Arguments:
        return self.stage(NumpyFormat(CPU), table)

    def _on_host(self, value: Any) -> Any:
        """Numbers and tensors as NumPy's arrays."""
        if isinstance(value, str | bytes):
            return value
        if isinstance(value, np.number | np.bool_) or type(value) in _NUMBERS:
            return np.array(value, _NUMBERS.get(type(value)))
        if isinstance(value, np.ndarray) or hasattr(value, "detach"):
            return from_prepared([value], 1, self.for_torch).values[0][0]
        return value.tobytes() if isinstance(value, memoryview) else value

    def _is_stacked(self, value: object) -> bool:
        return fits_a_device(value) and not (self.ragged and value.ndim)

    def _length(self, values: list[object], piece: object) -> int:
        if not self.need_length or piece is None:
            return 0
        sized: list[Any] = [v for v in values if v is None or _has_length(v)]
        if not sized:
            raise SettingError(
                f"group_by_length needs pieces that have a length, and split gave {piece!r:.80}. "
                "Yield a text, bytes, a list or an array, or leave group_by_length out."
            )
        return sum(v.size if isinstance(v, np.ndarray) else len(v) for v in sized if v is not None)


class PieceInputs:
    """Gives Inputs that know only columns each run of like pieces, as one column."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self.limits, self.width = inputs, inputs.limits, inputs.width

    def prepare(self, table: pa.Table, searching: bool) -> list[Part]:
        parts, start = [], 0
        for run in alike(table):
            for rows, ready in self._inputs.prepare(run.select([0]), searching):
                parts.append(Part(table.slice(start, rows.num_rows), ready))
                start += rows.num_rows
        return parts

    def may_run_ahead(self) -> bool:
        return self._inputs.may_run_ahead()

    def close(self) -> None:
        self._inputs.close()


def _taken_apart(piece: object) -> tuple[_Form, tuple[str, ...], Sequence[object]]:
    if isinstance(piece, Mapping) and piece:
        return "dict", tuple(piece), list(piece.values())
    if isinstance(piece, tuple) and piece:
        return "tuple", (), piece
    return "columns", (), [piece]


def _has_length(value: object) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", None) != 0


def _name(kind: np.dtype[np.generic]) -> object:
    return kind.names or kind.str


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError):  # as for a class of the driver's own script
        return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]
