"""Single values as an Arrow type, unchanged or not at all. Only a fraction may be rounded."""

import collections
import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gpu_bind.data.protocols import HostArray

_ARROWS_LAST_SUMMER = 2037  # it knows no changes of the clocks after that
_FAMILIES = {
    "number": ("integer", "floating", "decimal", "boolean"),
    "text": ("string", "large_string", "binary", "large_binary"),
    "moment": ("timestamp", "date"),
    "duration": ("duration",),
    "time": ("time",),
}


def family(kind: pa.DataType) -> str:
    """Values of one family can be cast to each other's types, if they fit."""
    for name, members in _FAMILIES.items():
        if any(getattr(pa.types, f"is_{member}")(kind) for member in members):
            return name
    return str(kind)


def from_numpy(values: HostArray) -> pa.Array:
    mask = np.ma.getmaskarray(values).reshape(-1) if np.ma.is_masked(values) else None
    plain = np.ascontiguousarray(values).reshape(-1)
    if plain.dtype == np.float16:
        plain = plain.astype(np.float32)
    elif plain.dtype.kind in "US":
        plain = plain.astype(object)  # Arrow would end each at its first zero byte
    elif plain.dtype.kind in "mM":  # Arrow has no coarser unit, and reads "10ms" as "ms"
        unit = np.datetime_data(plain.dtype.str)[0]
        plain = plain.astype(f"{plain.dtype.kind}8[{'s' if unit in [*'YMWDhm'] else unit}]")
    return pa.array(plain, mask=mask)


def from_objects(items: list[object], kind: pa.DataType, zone: str) -> pa.Array:
    """Each Python type by itself: among floats, Arrow would round an integer."""
    groups = collections.defaultdict(list)
    for n, item in enumerate(items):
        is_naive = getattr(item, "tzinfo", None) is None
        groups[type(item), is_naive, getattr(item, "dtype", 0)].append(n)
    parts = [cast(of_one_type([items[n] for n in group]), kind, zone) for group in groups.values()]
    if len(parts) < 2:
        return parts[0] if parts else pa.nulls(0, kind)
    return pa.concat_arrays(parts).take(np.argsort(np.concatenate(list(groups.values()))))


def of_one_type(items: list[Any]) -> pa.Array:
    if isinstance(first := items[0], np.generic) and not isinstance(first, str | bytes):
        return from_numpy(np.array(items))
    if hasattr(first, "asm8"):  # pandas' times, which may have nanoseconds
        times = from_numpy(np.array([item.asm8 for item in items]))
        aware = getattr(first, "tzinfo", None)
        return times.cast(pa.timestamp(times.type.unit, "UTC")) if aware else times
    if isinstance(first, datetime.datetime) and first.tzinfo:
        return pa.array(items, pa.timestamp("us", "UTC"))
    if type(first) is int and not -(2**63) <= min(items) <= max(items) < 2**63:
        return pa.array(items, pa.decimal128(38))
    return pa.array(items)


def cast(array: pa.Array, kind: pa.DataType, zone: str) -> pa.Array:
    """A time without a zone is read in `zone`."""
    if array.type == kind:
        return array
    if pa.types.is_dictionary(array.type):
        return cast(array.dictionary_decode(), kind, zone)
    source, wanted = array.type, family(kind)
    if pa.types.is_floating(source) and wanted != "number":  # pandas' null
        array = pc.if_else(pc.is_nan(array), None, array)
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if family(source) != wanted:
        raise TypeError(f"a {source} is not a {kind}")
    if wanted == "moment":
        return _moments(array, kind, zone)
    if pa.types.is_decimal(kind) or (pa.types.is_decimal(source) and pa.types.is_floating(kind)):
        array = array.cast(pa.string())  # by the digits that it prints
    result = array.cast(kind, safe=not pa.types.is_floating(kind))
    if pa.types.is_floating(source) and pa.types.is_floating(kind):
        if pc.is_inf(result).true_count > pc.is_inf(array).true_count:
            raise OverflowError(f"a number is too large for a {kind}")
    elif pa.types.is_boolean(kind) or (pa.types.is_floating(kind) and _is_whole(source)):
        _require_same(result.cast(source), array.cast(source), kind)
    return result


def _is_whole(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale))


def _moments(array: pa.Array, kind: pa.DataType, zone: str) -> pa.Array:
    has_zone, wants_zone = (getattr(each, "tz", None) for each in (array.type, kind))
    if has_zone and not wants_zone:
        raise TypeError(f"a time with a zone is not a {kind}")
    array = array.cast(pa.timestamp("us", has_zone))
    if wants_zone and not has_zone:
        array = _in_zone(array, zone)
    result = array.cast(kind)
    _require_same(result.cast(array.type), array, kind)
    return result


def _in_zone(times: pa.Array, zone: str) -> pa.Array:
    """Of an hour that comes twice, the later, as pandas_udf reads it."""
    placed = pc.assume_timezone(times, zone, ambiguous="latest")
    if zone[0] in "+-" or pc.max(pc.year(times)).as_py() <= _ARROWS_LAST_SUMMER:
        return placed
    local = [time and time.replace(tzinfo=ZoneInfo(zone), fold=1) for time in times.to_pylist()]
    if any(time and time.utcoffset() > time.replace(fold=0).utcoffset() for time in local):
        raise ValueError(f"the clocks of {zone} skip that time")
    return pa.array(local, pa.timestamp("us", "UTC"))


def _require_same(back: pa.Array, given: pa.Array, kind: pa.DataType) -> None:
    if back != given:
        raise ValueError(f"the type {kind} would change a value")
