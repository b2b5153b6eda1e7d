"""Measures of rows that depend on their values alone, and not on how Arrow has laid them out."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_gpu_bind.data.arrays import is_list, without_negative_zero

_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def row_bytes(batch: pa.RecordBatch) -> NDArray[np.int64]:
    return np.zeros(batch.num_rows, np.int64) + sum(map(_bytes, batch.columns))


def _bytes(array: pa.Array) -> NDArray[np.int64] | int:
    """Of each value, or one number if they are all alike."""
    array = _plain(array)
    if pa.types.is_struct(array.type):
        return sum(map(_bytes, array.flatten()))
    if array.type in _TEXTS:
        return _lengths(array) + 4
    if not is_list(array.type):
        return 1 if pa.types.is_null(array.type) else max(int(array.type.bit_width) // 8, 1)
    if isinstance(each := _bytes(array.flatten()), int):
        return _lengths(array) * each + 4
    return np.diff(np.append(0, each.cumsum())[np.append(0, _lengths(array).cumsum())]) + 4


def digest(batches: Iterable[pa.RecordBatch]) -> str:
    """Equal for the same rows in the same order, wherever the batches are cut."""
    digests: dict[int, hashlib._Hash] = {}
    for batch in batches:
        streams = itertools.chain.from_iterable(map(_streams, batch.columns))
        for number, data in enumerate(streams):
            digests.setdefault(number, hashlib.sha256()).update(data)
    return hashlib.sha256(b"".join(each.digest() for each in digests.values())).hexdigest()


def _streams(array: pa.Array) -> Iterator[memoryview]:
    """Which values are null, and then the others' lengths and bytes. The type fixes how many."""
    yield array.is_null().to_numpy(zero_copy_only=False).data
    array = _plain(array.drop_null())
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _streams(field)
    elif is_list(array.type):
        yield _lengths(array).data
        yield from _streams(array.flatten())
    elif array.type in _TEXTS:
        yield _lengths(array).data
        array = array.cast(pa.large_binary())
        edges = np.frombuffer(array.buffers()[1] or bytes(8), np.int64)[array.offset :]
        yield memoryview(array.buffers()[2] or b"")[edges[0] : edges[len(array)]]
    elif not pa.types.is_null(array.type):
        array = array.cast(pa.uint8()) if pa.types.is_boolean(array.type) else array
        array = without_negative_zero(array)  # or two rows that Spark's sort calls equal could swap
        width = array.type.bit_width // 8
        yield memoryview(array.buffers()[1] or b"")[array.offset * width :][: len(array) * width]


def _plain(array: pa.Array) -> pa.Array:
    """A map as the list of its entries."""
    if not pa.types.is_map(array.type):
        return array
    entries = pa.list_(pa.struct([array.type.key_field, array.type.item_field]))
    return array.view(entries)


def _lengths(array: pa.Array) -> NDArray[np.int64]:
    lengths = pc.list_value_length(array) if is_list(array.type) else pc.binary_length(array)
    return np.asarray(lengths.fill_null(0), np.int64)
