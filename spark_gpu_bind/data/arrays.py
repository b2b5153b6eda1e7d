"""Arrow columns as NumPy arrays: scalars, arrays, nested arrays and Spark ML vectors."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from spark_gpu_bind.data.protocols import HostArray
from spark_gpu_bind.errors import DataError

Shape = tuple[int, ...]
Allocate = Callable[[Shape, DTypeLike], HostArray]
_FLOATS = {"halffloat": "float16", "float": "float32"}
_BYTES_PER_THREAD = 32 << 20
_VECTOR_FIELDS = ["type", "size", "indices", "values"]


def is_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and [field.name for field in kind] == _VECTOR_FIELDS


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def numeric_dtype(kind: pa.DataType) -> np.dtype[np.generic] | None:
    """The NumPy type of a column's elements; None if they are not numbers."""
    if is_list(kind):
        return numeric_dtype(kind.value_type)
    if is_vector(kind):
        return np.dtype(np.float32)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        name = "bool" if pa.types.is_boolean(kind) else str(kind)
        return np.dtype(_FLOATS.get(name, name))
    return None


def row_shape(array: pa.Array) -> Shape | None:
    """The shape of the first row that is not null."""
    if not (is_list(array.type) or is_vector(array.type)):
        return None if pa.types.is_null(array.type) else ()
    if array.null_count == len(array):
        return None
    first = array.slice(pc.index(array.is_valid(), True).as_py() if array.null_count else 0, 1)
    if is_vector(array.type):
        return (int(_vector_sizes(first)[0]),)
    elements = first.flatten()
    return (len(elements), *(row_shape(elements) or ()))


def to_numpy(
    column: pa.ChunkedArray,
    name: str,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    allocate: Allocate = np.empty,
) -> NDArray[Any]:
    """One copy, into memory from `allocate`. Nulls become NaN."""
    if shape is None:
        shape = next((s for s in map(row_shape, column.chunks) if s is not None), None)
    if shape is None:
        if is_list(column.type) or is_vector(column.type):
            raise DataError(f"Column {name!r} is null throughout a batch. Filter out its nulls.")
        shape = ()
    target: NDArray[Any] = allocate(
        (len(column), *shape), dtype or numeric_dtype(column.type) or float
    )
    fill(target, column, name)
    return target


def fill(target: HostArray, column: pa.ChunkedArray, name: str) -> None:
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    parts = np.split(target, np.cumsum([len(chunk) for chunk in chunks[:-1]], dtype=int))
    threads = min(target.nbytes // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)))
    if threads < 4:
        list(map(_fill, parts, chunks, repeat(name)))
        return
    with ThreadPoolExecutor(threads) as pool:  # one core cannot keep up with a fit's GPU
        list(pool.map(_fill, parts, chunks, repeat(name)))


def _fill(target: HostArray, array: pa.Array, name: str) -> None:
    if array.null_count and target.dtype.kind != "f":
        raise DataError(
            f"Column {name!r} has nulls, which {target.dtype} cannot hold. Filter or fill them, "
            "or cast the column to float to get NaN."
        )
    if array.null_count == len(array):
        target[...] = np.nan
    elif array.null_count and target.ndim > 1:
        present = np.empty((len(array) - array.null_count, *target.shape[1:]), target.dtype)
        _fill(present, array.drop_null(), name)
        target[...] = np.nan
        target[array.is_valid().to_numpy(zero_copy_only=False)] = present
    elif is_vector(array.type):
        _fill_vectors(target, array, name)
    elif is_list(array.type):
        require_length(pc.list_value_length(array).to_numpy(), target.shape[1], name)
        if target.size:
            _fill(target.reshape(-1, *target.shape[2:]), array.flatten(), name)
    else:
        if pa.types.is_decimal(array.type) or pa.types.is_boolean(array.type):
            array = array.cast(pa.float64())
        target[...] = array.to_numpy(zero_copy_only=False)


def _fill_vectors(target: HostArray, array: pa.Array, name: str) -> None:
    if pc.min(array.field("type")).as_py() == 1:  # all dense
        _fill(target, array.field("values"), name)
        return
    entries = nonzero_entries(array, target.shape[1], name)
    target[...] = 0
    target[entries.rows, entries.columns] = entries.values


def require_length(lengths: NDArray[np.integer], expected: int, name: str) -> None:
    if (wrong := lengths[lengths != expected]).size:
        raise DataError(
            f"Column {name!r} has rows of length {int(wrong[0])} where {expected} is expected. "
            "Pad or filter the rows to one length; predict_udf and batches also take ragged=True."
        )


def _vector_sizes(array: pa.Array) -> NDArray[np.integer]:
    stored = pc.list_value_length(array.field("values"))
    return np.asarray(pc.if_else(pc.equal(array.field("type"), 1), stored, array.field("size")))


class Entries(NamedTuple):
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    values: NDArray[np.float32]


def nonzero_entries(array: pa.Array, width: int, name: str) -> Entries:
    """The same for a row whether it is an array, a dense vector or a sparse one."""
    rows = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))
    if not rows.size:
        return Entries(rows, rows, np.empty(0, np.float32))
    array = array.drop_null()
    vectors = is_vector(array.type)
    lists = array.field("values") if vectors else array
    counts = pc.list_value_length(lists).to_numpy()
    require_length(_vector_sizes(array) if vectors else counts, width, name)
    columns = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    if vectors and (sparse := np.repeat(array.field("type").to_numpy() == 0, counts)).any():
        columns[sparse] = array.field("indices").flatten().to_numpy(zero_copy_only=False)
    values = lists.flatten().to_numpy(zero_copy_only=False).astype(np.float32)
    kept = values != 0
    return Entries(np.repeat(rows, counts)[kept], columns[kept], values[kept])


def without_negative_zero(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Arrow tells -0.0 from 0.0, where Spark and Python do not."""
    floating = pa.types.is_floating(column.type)
    return pc.add(column, pa.scalar(0.0, column.type)) if floating else column
