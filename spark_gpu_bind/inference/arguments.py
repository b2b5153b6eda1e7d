"""What a model is called with: a batch's columns, or what `prepare` made of them."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeGuard

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind.data.formats import NumpyFormat, Ragged, Staged
from spark_gpu_bind.errors import DataError

_NUMBERS = "biufc"  # NumPy's kinds


@dataclass(frozen=True)
class Arguments:
    """Each value is on the host, and has an entry for each row."""

    rows: int
    values: list[Staged]
    form: Literal["columns", "tuple", "dict"] = "columns"
    names: tuple[str, ...] = ()

    @property
    def layout(self) -> Hashable:
        """Batches of one layout can be joined."""
        kinds = (isinstance(v, np.ndarray) and (v.dtype.str, v.shape[1:]) for v in self.values)
        return self.form, self.names, tuple(kinds)

    @property
    def array_bytes(self) -> int:
        return sum(value.nbytes for value in self.values if isinstance(value, np.ndarray))

    def uploading(self, target: NumpyFormat) -> "Arguments":
        """The same for `give_to`, with the copies to the device under way."""
        return replace(self, values=[target.start_upload(value) for value in self.values])

    def give_to(self, model: Callable[..., Any], target: NumpyFormat) -> object:
        """A tuple or a dictionary is spread over the model's parameters if it fits them."""
        values = [_upload(value, target) for value in self.values]
        if self.form == "dict":
            named = dict(zip(self.names, values, strict=True))
            return model(**named) if _fits(model, **named) else model(named)
        if self.form == "tuple" and not _fits(model, *values):
            return model(tuple(values))
        return model(*values)


@dataclass(frozen=True)
class ColumnShapes:
    """How to read each column. `predict_udf` describes the fields."""

    shapes: Sequence[Sequence[int] | None] | None
    ragged: bool | Sequence[bool]

    def stage(self, target: NumpyFormat, table: pa.Table) -> Arguments:
        staged = []
        for n, (title, given) in enumerate(zip(table.column_names, table.columns, strict=True)):
            shape = None if self.shapes is None else self.shapes[n]
            ragged = self.ragged if isinstance(self.ragged, bool) else self.ragged[n]
            values = target.stage(given, title, ragged=ragged and shape is None)
            staged.append(values if shape is None else _reshaped(values, shape, title))
        return Arguments(table.num_rows, staged)


def from_prepared(result: Any, rows: int) -> Arguments:
    """Raises DataError unless each part of `prepare`'s result has an entry for each row."""
    if isinstance(result, Mapping):
        values = [_checked(result[name], rows, f" {name!r}") for name in result]
        return Arguments(rows, values, "dict", tuple(result))
    if isinstance(result, tuple):
        values = [_checked(part, rows, f" number {n + 1}") for n, part in enumerate(result)]
        return Arguments(rows, values, "tuple")
    return Arguments(rows, [_checked(result, rows, "")])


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
    if isinstance(first := parts[0], np.ndarray):
        return np.concatenate(parts, out=target.staging((rows, *first.shape[1:]), first.dtype))
    return [row for part in parts for row in (part.rows() if isinstance(part, Ragged) else part)]


def _upload(value: Staged, target: NumpyFormat) -> Any:
    if isinstance(value, list):
        return [target.upload(row) if _is_numeric(row) else row for row in value]
    return target.upload(value)


def _is_numeric(value: object) -> TypeGuard[NDArray[Any]]:
    return isinstance(value, np.ndarray) and value.dtype.kind in _NUMBERS


def _fits(model: Callable[..., Any], /, *arguments: object, **named: object) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*arguments, **named)
    except TypeError:
        return False
    except ValueError:  # native code, without a signature
        pass
    return True


def _checked(value: Any, rows: int, which: str) -> Staged:
    if hasattr(value, "__array__"):
        array = _as_array(value)
        value = array if _is_numeric(array) and array.ndim else array.tolist()
    elif isinstance(value, list):
        value = [_as_array(row) if _is_tensor(row) else row for row in value]
    if not isinstance(value, list | np.ndarray):
        raise DataError(
            f"prepare's result{which} is a {type(value).__name__}. Return an array or a list with "
            "an entry for each row, or a tuple or dictionary of them."
        )
    if len(value) != rows:
        raise DataError(
            f"prepare's result{which} has {len(value)} entries for a batch of {rows} rows. Return "
            "one for each, and raise for a row that is bad."
        )
    return value


def _is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def _as_array(value: Any) -> NDArray[Any]:
    return np.require(np.asarray(value), requirements=["C", "W"])


def _reshaped(values: Any, shape: Sequence[int], title: str) -> Staged:
    try:
        return np.asarray(values.reshape(len(values), *shape))
    except (ValueError, AttributeError):
        raise DataError(
            f"Column {title!r} has rows of shape {getattr(values, 'shape', ())[1:]}, which cannot "
            f"be read as {shape}. Correct `shapes`."
        ) from None
