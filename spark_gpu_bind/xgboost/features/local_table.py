"""A pandas or Arrow table, read by the positions of its columns with no Spark session.

Converting the whole table would cost more than scoring a row does.
"""

import datetime
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind.data.protocols import HostArray
from spark_gpu_bind.errors import DataError

Table: TypeAlias = pd.DataFrame | pa.Table
_VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def open_table(table: object) -> "LocalTable":
    """Raises DataError for anything but a pandas DataFrame or an Arrow table or batch."""
    if isinstance(table, pd.DataFrame):
        return _Pandas(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _Arrow(table if isinstance(table, pa.Table) else pa.Table.from_batches([table]))
    remedy = (
        "For a Spark DataFrame, use transform."
        if hasattr(table, "mapInArrow")
        else "Columns are found by name; for one row, pass pd.DataFrame([row])."
    )
    raise DataError(
        f"predict takes a pandas DataFrame or an Arrow table, not {type(table).__module__}."
        f"{type(table).__name__}. {remedy}"
    )


class _Pandas:
    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame, self.rows = frame, len(frame)
        self.names = tuple(map(str, frame.columns.tolist()))

    def cells(self, positions: Sequence[int]) -> Iterable[Sequence[object]]:
        """Each row of those columns, as Python's values."""
        return list(self._frame.to_numpy(object)[:, positions].tolist())

    def numeric(self) -> list[bool]:
        """Whether `numbers`, which has NaN for null, takes each column."""
        return [kind.kind in "biuf" for kind in self._frame.dtypes.tolist()]

    def numbers(self, positions: Sequence[int], part: slice) -> NDArray[np.float32]:
        rows = self._frame if part == slice(0, self.rows) else self._frame.iloc[part]
        return np.asarray(rows.take(positions, axis=1).to_numpy(np.float32, na_value=np.nan))

    def column(self, position: int) -> pa.ChunkedArray:
        """With a dictionary's values in place of its codes."""
        values = self._frame.iloc[:, position]
        try:
            if values.dtype == object:
                column = _from_objects(values.to_numpy())
            else:
                column = pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"Column {self.names[position]!r} does not hold values of one type ({error}). "
                "Convert it to the type that it had in training."
            ) from None
        return _decoded(pa.chunked_array([column]) if isinstance(column, pa.Array) else column)

    def alike(self, columns: dict[str, HostArray]) -> pd.DataFrame:
        cells = {
            name: values if values.ndim == 1 else np.fromiter(values, object, len(values))
            for name, values in columns.items()
        }
        return pd.DataFrame(cells, self._frame.index, copy=False)


class _Arrow:
    """As _Pandas. Its results have nulls where a column is masked."""

    def __init__(self, table: pa.Table) -> None:
        self._table, self.rows = table, table.num_rows
        self.names = tuple(table.schema.names)

    def cells(self, positions: Sequence[int]) -> Iterable[Sequence[object]]:
        return zip(*(self._table.column(n).to_pylist() for n in positions), strict=True)

    def numeric(self) -> list[bool]:
        return [pa.types.is_floating(t) or pa.types.is_integer(t) for t in self._table.schema.types]

    def numbers(self, positions: Sequence[int], part: slice) -> NDArray[np.float32]:
        rows = self._table.select(positions)[part]
        matrix = np.empty((rows.num_rows, len(positions)), np.float32)
        for slot, column in enumerate(rows.columns):
            # With nulls, integers would be rounded twice on their way through float64.
            exact = column.cast(pa.float32(), safe=False) if column.null_count else column
            matrix[:, slot] = exact.to_numpy()
        return matrix

    def column(self, position: int) -> pa.ChunkedArray:
        return _decoded(self._table.column(position))

    def alike(self, columns: dict[str, HostArray]) -> pa.Table:
        return pa.table({name: _nested(values) for name, values in columns.items()})


LocalTable = _Pandas | _Arrow


def _from_objects(values: HostArray) -> pa.Array | pa.ChunkedArray:
    present = values[~pd.isna(values)]
    first = present[0] if len(present) else None
    if hasattr(first, "toArray") or (isinstance(first, dict) and "indices" in first):
        packed = [v.__UDT__.serialize(v) if hasattr(v, "toArray") else v for v in values]
        return pa.array(packed, _VECTOR, from_pandas=True)
    if isinstance(first, datetime.date):  # Arrow would take them all for the kind of the first
        kinds = {(hasattr(v, "hour"), getattr(v, "tzinfo", None) is None) for v in present}
        if len(kinds) > 1:
            raise TypeError("it mixes dates, times with a zone, or times with none")
    return pa.array(values, from_pandas=True)


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    coded = pa.types.is_dictionary(column.type)
    kind = column.type.value_type if coded else column.type
    kind = pa.large_string() if str(kind) == "string_view" else kind  # few functions take views
    if not coded:
        return column if kind == column.type else column.cast(kind)
    return pa.chunked_array([c.dictionary.cast(kind).take(c.indices) for c in column.chunks], kind)


def _nested(values: HostArray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values, pa.string() if values.dtype == object else None)
    rows, length, *inner = values.shape
    offsets = pa.array(np.arange(rows + 1) * length, pa.int32())
    return pa.ListArray.from_arrays(offsets, _nested(values.reshape(rows * length, *inner)))
