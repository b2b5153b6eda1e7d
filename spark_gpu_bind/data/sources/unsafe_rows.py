"""Rows in Spark's own binary form (UnsafeRow) as Arrow columns, a whole column at a time.

Everything lies in words of 8 bytes. A struct is a bit for each null field, a word for each field,
and then its long values. An array is its length, a bit for each null, and then its elements. The
word of a long value holds its offset from the struct or array, and its size.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import types as T

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
# Rows of one layout need no array of either. Each NumPy call that is saved is also one less wait
# for Python's lock, which is what limits a rank's threads.
Starts = Numbers | range
Sizes = Numbers | int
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


def decode(
    data: pa.Buffer, starts: Numbers, schema: pa.Schema, zone: str = "UTC"
) -> pa.RecordBatch:
    """Copies the rows that begin at the byte offsets `starts` out of the buffer `data`."""
    step = _alike(starts[1:] - starts[:-1])
    even = isinstance(step, int) and step > 0
    places = range(starts[0], starts[-1] + 1, step) if even else starts
    columns = _Decoder(np.frombuffer(data, np.uint8), zone).fields(places, schema.types)
    return pa.record_batch(columns, schema.names)


def _width(kind: pa.DataType) -> int:
    """Bytes of a value that lies in its own word or array slot; 0 for one that lies elsewhere."""
    if pa.types.is_decimal(kind):
        return 8 if kind.precision <= _DIGITS_IN_A_WORD else 0
    return max(int(kind.bit_width) // 8, 1) if pa.types.is_primitive(kind) else 0


def _bitmap(flags: Flags | NDArray[np.signedinteger]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _alike(values: NDArray[np.signedinteger]) -> Sizes:
    return (
        int(values[0])
        if len(values) and (values == values[0]).all()
        else values.astype(np.int64, copy=False)
    )


def _each(starts: Starts) -> Numbers:
    return (
        np.arange(starts.start, starts.stop, starts.step) if isinstance(starts, range) else starts
    )


def _moved(starts: Starts, by: Sizes) -> Starts:
    if isinstance(starts, range) and isinstance(by, int):
        return range(starts.start + by, starts.stop + by, starts.step)
    return _each(starts) + by


def _edges(sizes: Sizes, count: int) -> Starts:
    """Where each of `count` values starts if they lie end to end, and where the last ends."""
    if isinstance(sizes, int) and sizes:
        return range(0, sizes * count + 1, sizes)
    return np.append(0, np.cumsum(np.broadcast_to(sizes, count)))


def _ranges(data: NDArray[np.uint8], starts: Numbers, sizes: Sizes) -> pa.Array:
    """The byte ranges, side by side. Arrow copies them at memory speed, without the GIL."""
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, starts, starts + sizes, len(data)
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    return with_gaps.take(np.arange(1, len(edges) - 1, 2))


def _joined(data: NDArray[np.uint8], starts: Starts, sizes: Sizes) -> NDArray[np.uint8]:
    if isinstance(starts, range) and isinstance(sizes, int) and sizes:
        rows = np.ndarray(len(starts), f"V{sizes}", data, starts.start, (starts.step,))
        copy = np.frombuffer(pa.allocate_buffer(rows.nbytes), rows.dtype)  # a pool's warm pages
        copy[:] = rows
        return copy.view(np.uint8)
    _, edges, joined = _ranges(data, _each(starts), sizes).buffers()
    return np.frombuffer(joined or b"", np.uint8, np.frombuffer(edges, np.int64)[len(starts)])


class _Decoder:
    def __init__(self, data: NDArray[np.uint8], zone: str) -> None:
        self._bytes, self._words, self._zone = data, data[: len(data) & ~7].view(np.int64), zone

    def fields(self, starts: Starts, kinds: list[pa.DataType]) -> list[pa.Array]:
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

    def _array(self, starts: Starts, kind: pa.DataType) -> pa.Array:
        lengths, element = _alike(self._words_at(starts)), kind.value_type
        null_bytes, width, nulls = (lengths + 63) // 64 * 8, _width(element) or 8, None
        if (bits := _joined(self._bytes, _moved(starts, 8), null_bytes)).any():
            flags = np.unpackbits(bits, bitorder="little")
            nulls = _joined(flags, _edges(8 * null_bytes, len(starts))[:-1], lengths).view(bool)
        slots = _joined(self._bytes, _moved(starts, 8 + null_bytes), lengths * width)
        owners = starts if _width(element) else np.repeat(_each(starts), lengths)
        values = self._column(element, slots.view(f"i{width}"), owners, nulls)
        edges = pa.array(_each(_edges(lengths, len(starts))), pa.int32())
        return pa.ListArray.from_arrays(edges, values)

    def _words_at(self, starts: Starts) -> Numbers:
        if isinstance(starts, range):
            return self._words[starts.start >> 3 :: starts.step >> 3][: len(starts)]
        return self._words[starts >> 3]

    def _column(
        self,
        kind: pa.DataType,
        slots: NDArray[np.signedinteger],
        owners: Starts,
        nulls: Flags | None,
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
            present = self._column(kind, slots[~nulls], _each(owners)[~nulls], None)
            return present.take(pa.array(np.cumsum(~nulls) - 1, mask=nulls))
        places = _moved(owners, _alike(slots) >> 32)
        if pa.types.is_list(kind):
            return self._array(places, kind)
        if pa.types.is_struct(kind):
            fields = self.fields(places, [field.type for field in kind])
            return pa.StructArray.from_arrays(fields, [field.name for field in kind])
        starts, sizes = _each(places), slots & 0xFFFFFFFF
        if pa.types.is_decimal(kind):  # as few bytes as it needs, the most significant first
            at = (starts + sizes - 1)[:, None] - np.arange(16)
            sign = (self._bytes[starts].view(np.int8) >> 7).view(np.uint8)[:, None]
            digits = np.where(at >= starts[:, None], self._bytes[at.clip(0)], sign)
            return pa.Array.from_buffers(kind, len(starts), [None, pa.py_buffer(digits)])
        return _ranges(self._bytes, starts, sizes).cast(pa.binary()).view(kind)
