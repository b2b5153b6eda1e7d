"""What a model returns, as an Arrow column of the declared type: exactly, or as a row's error."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import formats
from spark_gpu_bind.data.arrays import is_list, is_vector
from spark_gpu_bind.data.protocols import HostArray
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference import exact, failures
from spark_gpu_bind.inference.contracts import Answer

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_NULLS = ("NAType", "NaTType", "MaskedConstant")  # by name, so that pandas is not imported
_MISFITS = (TypeError, ValueError, ArithmeticError, pa.ArrowException)
_TEXT = (str, bytes, bytearray, memoryview)
_Rows: TypeAlias = list[object] | HostArray | pa.Array
_WHAT = "The model's result"


@dataclasses.dataclass(frozen=True)
class Converter:
    device: Device
    zone: str = "UTC"

    def answer(self, result: object, kind: pa.DataType, rows: int) -> Answer:
        """Raises DataError for a wrong count, and DeviceMismatchError for another device."""
        return self._answer(result, pa.field("", kind), rows, _WHAT)

    def _answer(self, result: object, field: pa.Field, rows: int, what: str) -> Answer:
        kind, by_rows = field.type, isinstance(result, list | pa.Array) or _rank(result) == 1
        if pa.types.is_struct(kind) and not is_vector(kind) and not by_rows:
            parts = zip(_fields_of(result, kind), kind, strict=True)
            answers = [self._answer(part, f, rows, f"Field {f.name!r}") for part, f in parts]
            errors = {row: text for each in answers[::-1] for row, text in each.errors.items()}
            bad = pa.array(np.isin(np.arange(rows), list(errors))) if errors else None
            columns = [each.results for each in answers]
            return Answer(pa.StructArray.from_arrays(columns, fields=list(kind), mask=bad), errors)
        values = self._on_host(result)
        if rows == 1:
            values = [None] if result is np.ma.masked else _unsqueezed(values, kind)
        sized = isinstance(values, list | pa.Array)
        if (count := len(values) if sized or _rank(values) else 0) != rows:
            raise DataError(f"{what} has {count} rows for a batch of {rows}. Return one for each.")
        # Arrow would keep a view, and a model may reuse its output buffer for the next batch.
        if isinstance(values, np.ndarray) and formats.location(result) in (None, "cpu"):
            values = values.copy()
        return self._what_fits(values, field, what)

    def _what_fits(self, values: _Rows, field: pa.Field, what: str) -> Answer:
        """The model is not asked again: only the conversion goes by halves."""
        try:
            return Answer(self._array(values, field), {})
        except _MISFITS as error:
            text = f"{what} is not of the declared type: {str(error).rstrip('.')}."
        if not (half := len(values) // 2):
            misfit = DataError(f"{text} Correct the model, or `returns`.")
            return Answer(pa.nulls(1, field.type), {0: failures.message(misfit)})
        halves = values[:half], values[half:]
        return Answer.joined([self._what_fits(each, field, what) for each in halves])

    def _array(self, values: _Rows, field: pa.Field) -> pa.Array:
        if isinstance(values, np.ndarray) and values.dtype != object:
            array = to_arrow(values, field.type, self.zone)
        elif not isinstance(values, pa.Array):
            array = self._from_objects(values, field.type)
        elif pa.types.is_nested(values.type) and values.type != field.type:
            array = self._from_objects(values.to_pylist(), field.type)
        else:
            array = pa.concat_arrays([exact.cast(values, field.type, self.zone)])  # a copy
        return _allowed(array, field)

    def _from_objects(self, values: _Rows, kind: pa.DataType) -> pa.Array:
        """Level by level: given the type at once, Arrow would cut fractions and split texts."""
        if is_vector(kind):
            return _dense_vectors(self._from_objects(values, kind["values"].type), kind)
        nested, is_struct = pa.types.is_nested(kind), pa.types.is_struct(kind)
        if not nested and len(types := set(map(type, values))) == 1 and types < _SCALARS:
            return exact.cast(exact.of_one_type(list(values)), kind, self.zone)  # as from tolist()
        items = list(values) if is_struct else list(map(self._on_host, values))
        if not nested:
            items = [_single(item) if isinstance(item, np.ndarray) else item for item in items]
        present = np.array([not _is_null(item, nested) for item in items], bool)
        items = [item for item, here in zip(items, present, strict=True) if here]
        if is_struct:
            table = [_fields_of(item, kind) for item in items]
            fields = [self._array([row[n] for row in table], f) for n, f in enumerate(kind)]
            return among_nulls(pa.StructArray.from_arrays(fields, fields=list(kind)), present)
        made = self._lists(items, kind) if nested else exact.from_objects(items, kind, self.zone)
        return among_nulls(made, present)

    def _lists(self, items: list[Any], kind: pa.DataType) -> pa.Array:
        if is_map := pa.types.is_map(kind):
            items = [list(item.items()) if isinstance(item, Mapping) else item for item in items]
        if any(np.isscalar(item) or isinstance(item, (Mapping, *_TEXT)) for item in items):
            raise TypeError(f"single values do not fit the type {kind}")
        if items and all(isinstance(item, np.ndarray) and item.dtype != object for item in items):
            rows = (np.atleast_1d(item)[None] for item in items)
            return pa.concat_arrays([to_arrow(row, kind, self.zone) for row in rows])
        offsets = pa.array(np.cumsum([0, *map(len, items)]), pa.int32())
        elements = [element for item in items for element in item]
        if not is_map:
            return pa.ListArray.from_arrays(offsets, self._array(elements, kind.value_field), kind)
        pair = pa.field("", pa.struct([kind.key_field, kind.item_field]), nullable=False)
        pairs = self._array(elements, pair)
        keys = map(repr, pairs.field(0).to_pylist())
        if any(len({next(keys) for _ in item}) < len(item) for item in items):
            raise ValueError("a map cannot hold a key twice")
        return pa.MapArray.from_arrays(offsets, *pairs.flatten()).cast(kind)

    def _on_host(self, value: Any) -> Any:
        if type(value) in _SCALARS or isinstance(value, list | np.generic | pa.Array):
            return value
        if isinstance(value, enum.Enum | pa.Scalar):
            return value.value if isinstance(value, enum.Enum) else value.as_py()
        if _is_null(value):
            return None
        if isinstance(value, Iterator | Sequence | ValuesView) and not isinstance(value, _TEXT):
            return list(value)
        if isinstance(value, pa.ChunkedArray):
            return value.combine_chunks()
        if hasattr(value, "isna") and value.ndim == 1:  # pandas', where a NaN too is a null
            if value.dtype != object:
                return self._on_host(pa.array(value, from_pandas=True))
            return [None if null else item for item, null in zip(value, value.isna(), strict=True)]
        remedy = "Return it where it was computed, or as NumPy."
        formats.require_within_task(self.device, value, _WHAT, remedy)
        value = formats.download(value)
        if dense := getattr(value, "toarray", getattr(value, "toArray", None)):  # SciPy's; Spark's
            return dense()
        if hasattr(value, "isna") and ({*value.dtypes} - {value.to_numpy().dtype}):
            value = value.astype(object)  # NumPy would round integers among floats or nulls
        return np.asanyarray(value) if hasattr(value, "__array__") else value


def to_arrow(values: HostArray, kind: pa.DataType, zone: str = "UTC") -> pa.Array:
    """Rows of any rank as the Arrow type; surplus axes are flattened into the innermost array."""
    if is_vector(kind):
        return _dense_vectors(to_arrow(values, kind["values"].type), kind)
    if not is_list(kind):
        if values.size != len(values):
            raise TypeError(f"rows of shape {values.shape[1:]} do not fit the type {kind}")
        return exact.cast(exact.from_numpy(values), kind, zone)
    if values.ndim < 2:
        raise TypeError(f"single values do not fit the type {kind}")
    if is_list(kind.value_type) or is_vector(kind.value_type):
        length = values.shape[1]
        elements = values.reshape(len(values) * length, *values.shape[2:])
    else:
        length, elements = int(np.prod(values.shape[1:])), values.reshape(-1)
    offsets = pa.array(np.arange(len(values) + 1) * length, pa.int32())
    inner = _allowed(to_arrow(elements, kind.value_type, zone), kind.value_field)
    return pa.ListArray.from_arrays(offsets, inner, kind)


def among_nulls(array: pa.Array, present: NDArray[np.bool_]) -> pa.Array:
    return array if present.all() else array.take(pa.array(np.cumsum(present) - 1, mask=~present))


def _fields_of(value: Any, kind: pa.DataType) -> list[object]:
    """A struct's fields, in order, from one row or from a batch of columns."""
    names = [field.name for field in kind]
    if isinstance(value, tuple):
        own = getattr(value, "_fields", getattr(value, "__fields__", ()))  # a named tuple or a Row
        if set(names) <= set(own):
            return [value[list(own).index(name)] for name in names]
        if len(value) == len(names):
            return list(value)
    elif isinstance(value, Mapping) or hasattr(value, "iloc"):
        if all(name in value for name in names):
            return [value[name] for name in names]
    elif _is_record(type(value)) and all(hasattr(value, name) for name in names):
        return [getattr(value, name) for name in names]
    raise DataError(
        f"A struct must be a dict, tuple, dataclass or Pydantic object with the fields {names}, as "
        f"`returns` says, and not {value!r:.120}."
    )


def _is_record(kind: type) -> bool:
    return any(
        hasattr(kind, name) for name in ("__dataclass_fields__", "model_fields", "__fields__")
    )


def _unsqueezed(values: object, kind: pa.DataType) -> object:
    """A batch of one, with the first axis that squeeze() took from it."""
    rank, values = 0, np.asarray(values) if isinstance(values, np.generic) else values
    while is_list(kind):
        rank, kind = rank + 1, kind.value_type
    rank += is_vector(kind)
    if isinstance(values, np.ndarray) and values.dtype != object:
        # An array type takes surplus axes, so there a first axis other than 1 is the row's own.
        lost = max(rank + 1 - values.ndim, rank > 0 and values.shape[:1] != (1,))
        return values.reshape(*[1] * lost, *values.shape)
    is_row = rank and isinstance(values, list) and values and type(values[0]) in (int, float)
    return [values] if is_row or type(values) in _SCALARS - {type(None)} else values


def _rank(value: object) -> int:
    return getattr(value, "ndim", 0)


def _is_null(value: object, or_nan: bool = False) -> bool:
    is_nan = or_nan and isinstance(value, float) and value != value
    return value is None or is_nan or type(value).__name__ in _NULLS


def _single(value: HostArray) -> object:
    if value.size != 1:
        raise TypeError(f"rows of shape {value.shape} are not single values")
    return value.reshape(())[()]


def _allowed(array: pa.Array, field: pa.Field) -> pa.Array:
    if array.null_count and not field.nullable:
        raise TypeError(f"{field.name or 'an entry'} cannot be null")
    return array


def _dense_vectors(lists: pa.Array, kind: pa.DataType) -> pa.Array:
    if lists.flatten().null_count:
        raise TypeError("a vector cannot hold a null; give NaN, or None for the whole row")
    dense = pa.array(np.ones(len(lists), np.int8))
    unused = [pa.nulls(len(lists), kind[name].type) for name in ("size", "indices")]
    fields = [dense, *unused, lists]
    return pa.StructArray.from_arrays(fields, fields=list(kind), mask=lists.is_null())
