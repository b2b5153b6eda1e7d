"""What a model is called with: a batch's columns, or what `prepare` made of them."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data import arrays, formats
from spark_gpu_bind.data.formats import NumpyFormat, Ragged, Staged, fits_a_device
from spark_gpu_bind.data.images.decoder import Decoding, decoding
from spark_gpu_bind.data.images.staging import Pictures
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference.parcels import Parcel


@dataclass(frozen=True)
class Arguments:
    """Each value is on the host, and has an entry for each row."""

    rows: int
    values: list[Any]  # each is Staged, or Pictures until `joined`
    form: Literal["columns", "tuple", "dict"] = "columns"
    names: tuple[str, ...] = ()

    @property
    def layout(self) -> Hashable:
        """Batches of one layout can be joined."""
        kinds = (isinstance(v, np.ndarray) and (v.dtype, v.shape[1:]) for v in self.values)
        return self.form, self.names, tuple(kinds)

    @property
    def array_bytes(self) -> int:
        return sum(value.nbytes for value in self.values if isinstance(value, np.ndarray))

    @property
    def leaves_its_parcel(self) -> bool:
        """Whether no model can keep a view of the parcel that this came in."""
        return all(isinstance(value, np.ndarray | Pictures) for value in self.values)

    def each_row(self) -> list["Arguments"]:
        """For `give_to`: one row's values, without the batch's axis."""
        rows = zip(*map(_entries, self.values), strict=True)
        return [Arguments(1, list(row), self.form, self.names) for row in rows]

    def uploading(self, target: NumpyFormat) -> "Arguments":
        """The same for `give_to`, with the copies to the device under way."""
        return replace(self, values=[target.start_upload(value) for value in self.values])

    def give_to(self, model: Callable[..., object], target: NumpyFormat) -> object:
        """A tuple or a dictionary is spread over the model's parameters if it fits them."""
        values = [target.upload(value) for value in self.values]
        if self.form == "dict":
            named = dict(zip(self.names, values, strict=True))
            return model(**named) if _fits(model, **named) else model(named)
        if self.form == "tuple" and not _fits(model, *values):
            return model(tuple(values))
        return model(*values)


Packed = Parcel[list[Arguments]]


@dataclass(frozen=True)
class ColumnShapes:
    """How to read each column. `predict_udf` describes the fields."""

    shapes: Sequence[Sequence[int] | None] | None
    ragged: bool | Sequence[bool]

    def stage_rows(self, table: pa.Table) -> Arguments:
        """For a model of single rows, where values need no common type and arrays no one length."""
        values: list[Staged] = []
        for n, column in enumerate(table.columns):
            if arrays.is_list(column.type) or arrays.is_vector(column.type):
                alone = ColumnShapes(self.shapes and [self.shapes[n]], True)
                values += alone.stage(NumpyFormat(CPU), table.select([n])).values
            else:
                values.append(column.to_pylist())
        return Arguments(table.num_rows, values)

    def stage(self, target: NumpyFormat, table: pa.Table) -> Arguments:
        staged = []
        for n, (title, given) in enumerate(zip(table.column_names, table.columns, strict=True)):
            shape = None if self.shapes is None else self.shapes[n]
            ragged = self.ragged if isinstance(self.ragged, bool) else self.ragged[n]
            values = target.stage(given, title, ragged=ragged and shape is None)
            _require_whole_digits(given, title)
            staged.append(values if shape is None else _reshaped(values, shape, title))
        return Arguments(table.num_rows, staged)


def from_prepared(result: object, rows: int, for_torch: bool) -> Arguments:
    """Raises DataError unless each part of `prepare`'s result has an entry for each row."""

    def checked(value: object, which: str) -> Staged:
        value = _on_host(value, for_torch)
        if not isinstance(value, list | np.ndarray) or not getattr(value, "ndim", 1):
            raise DataError(
                f"prepare's result{which} is a {type(value).__name__}. Return an array or a list "
                "with an entry for each row, or a tuple or dictionary of them."
            )
        if len(value) != rows:
            raise DataError(
                f"prepare's result{which} has {len(value)} entries for a batch of {rows} rows. "
                "Return one for each, and raise for a row that is bad."
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "OUST":  # texts and objects
            return list(value.tolist())
        return value

    if isinstance(result, Mapping):
        values = [checked(result[name], f" {name!r}") for name in result]
        return Arguments(rows, values, "dict", tuple(result))
    if isinstance(result, tuple):
        values = [checked(part, f" number {n + 1}") for n, part in enumerate(result)]
        return Arguments(rows, values, "tuple")
    return Arguments(rows, [checked(result, "")])


def unpacked(parts: Iterable[Packed | Arguments], target: NumpyFormat) -> list[Arguments]:
    opened = (part.open() if isinstance(part, Parcel) else [part] for part in parts)
    return joined(itertools.chain.from_iterable(opened), target)


def joined(parts: Iterable[Arguments], target: NumpyFormat) -> list[Arguments]:
    """Each run of one layout as one batch, copied to the target's staging memory."""
    batches = []
    for _, run in itertools.groupby(parts, lambda part: part.layout):
        alike = list(run)
        rows = sum(part.rows for part in alike)
        columns = zip(*(part.values for part in alike), strict=True)
        values = [_concatenated(column, rows, target) for column in columns]
        batches.append(replace(alike[0], rows=rows, values=values))
    return batches


def _concatenated(parts: Sequence[Any], rows: int, target: NumpyFormat) -> Staged:
    first = parts[0]
    if isinstance(first, Pictures | Decoding):
        return decoding(parts, target)
    if all(map(fits_a_device, parts)):
        return np.concatenate(parts, out=target.staging((rows, *first.shape[1:]), first.dtype))
    if isinstance(first, np.ndarray):
        is_masked = any(map(np.ma.isMaskedArray, parts))
        return np.ma.concatenate(parts) if is_masked else np.concatenate(parts)
    return [row for part in parts for row in (part.rows() if isinstance(part, Ragged) else part)]


def _entries(column: Any) -> list[Any]:
    if isinstance(column, Ragged):
        return column.rows()
    is_plain = isinstance(column, np.ndarray) and column.ndim == 1 and not column.dtype.names
    if is_plain and column.dtype.kind in "biufc":
        return list(column.tolist())
    return [column[n, ...] for n in range(len(column))] if fits_a_device(column) else list(column)


def _fits(model: Callable[..., object], /, *arguments: object, **named: object) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*arguments, **named)
    except TypeError:
        return False
    except ValueError:  # native code, without a signature
        pass
    return True


def _on_host(value: Any, for_torch: bool) -> object:
    if isinstance(value, list):
        return [_on_host(row, for_torch) if _holds_arrays(row) else row for row in value]
    if hasattr(value, "detach") and any(name in str(value.dtype) for name in ("bfloat", "float8")):
        return formats.as_bits(value) if for_torch else formats.download(value)
    if getattr(value, "null_count", 0) and hasattr(value, "to_pylist"):
        return value.to_pylist()  # NumPy would round integers that have nulls
    if getattr(value, "hasnans", False) and not isinstance(value.dtype, np.dtype):
        return pa.array(value).to_pylist()
    if hasattr(value, "__array__") and not np.isscalar(value):
        value = value.detach() if hasattr(value, "detach") else value
        return np.require(np.asanyarray(value), requirements=["C", "W"])
    return value


def _holds_arrays(value: object) -> bool:
    return isinstance(value, np.ndarray | list) or hasattr(value, "detach")


def _require_whole_digits(column: pa.ChunkedArray, title: str) -> None:
    """A decimal reaches a model as a double, which may round only its fraction."""
    kind = column.type
    while arrays.is_list(kind):
        kind = kind.value_type
    if pa.types.is_decimal(kind):
        while arrays.is_list(column.type):
            column = pc.list_flatten(column)
        if (pc.max(pc.abs(column)).as_py() or 0) > 2**53:
            raise DataError(
                f"Column {title!r} has a decimal above 2^53, whose last digits a model would not "
                "get. Cast it to bigint or string, or to double to round it."
            )


def _reshaped(values: Any, shape: Sequence[int], title: str) -> Staged:
    try:
        return np.asarray(values.reshape(len(values), *shape))
    except (ValueError, AttributeError):
        raise DataError(
            f"Column {title!r} has rows of shape {getattr(values, 'shape', ())[1:]}, which cannot "
            f"be read as {shape}. Correct `shapes`."
        ) from None
