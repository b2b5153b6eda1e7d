"""Rows in Spark's own binary form (UnsafeRow) as Arrow columns, a whole column at a time.

Everything lies in words of 8 bytes. A struct is a bit for each null field, a word for each field,
and then its long values. An array is its length, a bit for each null, and then its elements. The
word of a long value holds its offset from the struct or array, and its size.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import types as T

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
_DIGITS_IN_A_WORD = 18
_PLAIN = (
    *(T.NumericType, T.BooleanType, T.StringType, T.BinaryType),
    *(T.DateType, T.TimestampType, T.TimestampNTZType),
)


def can_decode(kind: T.DataType) -> bool:
    if isinstance(kind, T.UserDefinedType):
        return can_decode(kind.sqlType())
    if isinstance(kind, T.StructType):
        return bool(kind.fields) and all(can_decode(field.dataType) for field in kind)
    if isinstance(kind, T.ArrayType):
        return can_decode(kind.elementType)
    return isinstance(kind, _PLAIN)


def decode(data: Any, starts: Numbers, schema: pa.Schema, zone: str = "UTC") -> pa.RecordBatch:
    """Copies the rows that begin at the byte offsets `starts` out of the buffer `data`."""
    columns = _Decoder(np.frombuffer(data, np.uint8), zone).fields(starts, schema.types)
    return pa.record_batch(columns, schema.names)


def _width(kind: pa.DataType) -> int:
    """Bytes of a value that lies in its own word or array slot; 0 for one that lies elsewhere."""
    if pa.types.is_decimal(kind):
        return 8 if kind.precision <= _DIGITS_IN_A_WORD else 0
    return max(int(kind.bit_width) // 8, 1) if pa.types.is_primitive(kind) else 0


def _bitmap(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _ranges(data: NDArray[np.uint8], starts: Numbers, sizes: Numbers | int) -> pa.Array:
    """The byte ranges, side by side. Arrow copies them at memory speed, without the GIL."""
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, starts, starts + sizes, len(data)
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    return with_gaps.take(np.arange(1, len(edges) - 1, 2))


def _joined(data: NDArray[np.uint8], starts: Numbers, sizes: Numbers | int) -> NDArray[np.uint8]:
    if len(starts) > 1 and np.ptp(sizes) == 0 and np.ptp(steps := np.diff(starts)) == 0:
        size = int(np.ravel(sizes)[0])  # rows of one layout, as a table of numbers has
        if size:
            rows = np.ndarray(len(starts), f"V{size}", data, int(starts[0]), (int(steps[0]),))
            copy = np.frombuffer(pa.allocate_buffer(rows.nbytes), rows.dtype)  # a pool's warm pages
            copy[:] = rows
            return copy.view(np.uint8)
    _, edges, joined = _ranges(data, starts, sizes).buffers()
    return np.frombuffer(joined or b"", np.uint8, np.frombuffer(edges, np.int64)[len(starts)])


class _Decoder:
    def __init__(self, data: NDArray[np.uint8], zone: str) -> None:
        self._bytes, self._words, self._zone = data, data[: len(data) & ~7].view(np.int64), zone

    def fields(self, starts: Numbers, kinds: list[pa.DataType]) -> list[pa.Array]:
        null_words = (len(kinds) + 63) // 64
        size = 8 * (null_words + len(kinds))
        heads = _joined(self._bytes, starts, size).reshape(len(starts), size)
        with_nulls = np.bitwise_or.reduce(heads.view(np.uint64)[:, :null_words], axis=0).tolist()
        columns = []
        for n, kind in enumerate(kinds):
            width, nulls = _width(kind) or 8, None
            slots = heads.view(f"i{width}")[:, (null_words + n) * 8 // width].copy()
            if with_nulls[n // 64] >> n % 64 & 1:
                nulls = heads[:, n // 8] & 1 << n % 8 != 0
            columns.append(self._column(kind, slots, starts, nulls))
        return columns

    def _array(self, starts: Numbers, kind: pa.DataType) -> pa.Array:
        lengths, element = self._words[starts >> 3], kind.value_type
        null_bytes, width, nulls = (lengths + 63) // 64 * 8, _width(element) or 8, None
        if (bits := _joined(self._bytes, starts + 8, null_bytes)).any():
            flags = np.unpackbits(bits, bitorder="little")
            nulls = _joined(flags, 8 * (np.cumsum(null_bytes) - null_bytes), lengths).view(bool)
        slots = _joined(self._bytes, starts + 8 + null_bytes, lengths * width).view(f"i{width}")
        owners = starts if _width(element) else np.repeat(starts, lengths)
        values = self._column(element, slots, owners, nulls)
        edges = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
        return pa.ListArray.from_arrays(edges, values)

    def _column(
        self, kind: pa.DataType, slots: NDArray[Any], owners: Numbers, nulls: Flags | None
    ) -> pa.Array:
        if _width(kind):
            if pa.types.is_decimal(kind):
                slots = np.stack([slots, slots >> 63], 1)
            elif pa.types.is_timestamp(kind) and kind.tz:
                kind = pa.timestamp(kind.unit, self._zone)
            values = _bitmap(slots) if pa.types.is_boolean(kind) else pa.py_buffer(slots)
            valid = None if nulls is None else _bitmap(~nulls)
            return pa.Array.from_buffers(kind, len(slots), [valid, values])
        if nulls is not None:
            present = self._column(kind, slots[~nulls], owners[~nulls], None)
            return present.take(pa.array(np.cumsum(~nulls) - 1, mask=nulls))
        starts, sizes = owners + (slots >> 32), slots & 0xFFFFFFFF
        if pa.types.is_list(kind):
            return self._array(starts, kind)
        if pa.types.is_struct(kind):
            fields = self.fields(starts, [field.type for field in kind])
            return pa.StructArray.from_arrays(fields, [field.name for field in kind])
        if pa.types.is_decimal(kind):  # as few bytes as it needs, the most significant first
            places = (starts + sizes - 1)[:, None] - np.arange(16)
            sign = (self._bytes[starts].view(np.int8) >> 7).view(np.uint8)[:, None]
            digits = np.where(places >= starts[:, None], self._bytes[places.clip(0)], sign)
            return pa.Array.from_buffers(kind, len(starts), [None, pa.py_buffer(digits)])
        return _ranges(self._bytes, starts, sizes).cast(pa.binary()).view(kind)
