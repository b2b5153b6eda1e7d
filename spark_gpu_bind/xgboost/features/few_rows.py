"""A few rows of ordinary Python values, encoded cell by cell.

Arrow and the encoder take longer to set up for each column than Python takes for the whole row.
A cell that is not what its feature expects sends the table their way, to be accepted or refused.
"""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import TypeGuard

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyspark.sql.types import LongType

from spark_gpu_bind.xgboost.features import schema
from spark_gpu_bind.xgboost.features.local_table import LocalTable
from spark_gpu_bind.xgboost.features.schema import Feature

MOST_ROWS, _MOST_VALUES = 16, 2048
_EXACT_IN_DOUBLE, _HALF_STEPS_OF_FLOAT = 2**53, 2**25
_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)
Reader = Callable[[object], float | None]  # None if the cell is unexpected


class FewRows:
    def __init__(self, features: Sequence[Feature], inputs: int, missing: float) -> None:
        widths = [feature.width or 1 for feature in features]
        self._suits = sum(widths) == inputs and not any(f.zero_is_missing for f in features)
        self._readers = [
            (_reader(feature), width if feature.kind in (schema.ARRAY, schema.VECTOR) else None)
            for feature, width in zip(features, widths, strict=True)
        ]
        coded = [feature.is_categorical or feature.categories is not None for feature in features]
        self._missing = np.repeat(np.where(coded, math.nan, missing), widths).astype(np.float32)

    def matrix(self, table: LocalTable, positions: Sequence[int]) -> NDArray[np.float32] | None:
        """What the encoder would make, or None if it is needed."""
        if not self._suits or table.rows > min(MOST_ROWS, _MOST_VALUES / len(self._missing)):
            return None
        rows = list(table.cells(positions))
        if len(rows) > 1 and any(map(_mixes_types, zip(*rows, strict=True))):
            return None
        numbers: list[float | None] = []
        for row in rows:
            for cell, (read, width) in zip(row, self._readers, strict=True):
                if _is_null(cell):
                    numbers += [math.nan] * (width or 1)
                else:
                    numbers += [read(cell)] if width is None else _elements(cell, width)
        if None in numbers:
            return None
        with np.errstate(over="ignore"):  # Spark too makes it infinite
            matrix = np.array(numbers, np.float32).reshape(table.rows, -1)
        matrix[matrix == self._missing] = np.nan
        return matrix


def _reader(feature: Feature) -> Reader:
    if feature.categories is None or feature.kind == schema.INDEXED:
        times = {schema.DATE: _days, schema.TIMESTAMP: _instant, schema.TIMESTAMP_NTZ: _local_time}
        return times.get(feature.kind, _number)
    codes = {value: code for code, value in reversed(list(enumerate(feature.categories)))}
    if schema.holds_these_categories(LongType(), feature):
        return lambda cell: codes.get(str(cell), math.nan) if _is_text_or_long(cell) else None
    return lambda cell: codes.get(cell, math.nan) if type(cell) is str else None


def _is_text_or_long(cell: object) -> bool:
    return type(cell) is str or (type(cell) is int and abs(cell) <= _EXACT_IN_DOUBLE)


def _is_null(cell: object) -> bool:
    return cell is None or cell is pd.NA or (type(cell) is float and math.isnan(cell))


def _mixes_types(cells: Sequence[object]) -> bool:
    """Dense and sparse vectors go together."""
    return len({type(c) for c in cells if not (_is_null(c) or hasattr(c, "toArray"))}) > 1


def _number(cell: object) -> float | None:
    if type(cell) is Decimal:
        return _decimal(cell)
    if type(cell) is int or type(cell) is bool:
        return float(cell) if abs(cell) <= _EXACT_IN_DOUBLE else None
    return cell if type(cell) is float else None


def _decimal(cell: Decimal) -> float | None:
    if not cell.is_finite():
        return None
    # A double that was rounded to halfway between two floats would be rounded a second time.
    may_be_halfway = (math.frexp(number := float(cell))[0] * _HALF_STEPS_OF_FLOAT).is_integer()
    if may_be_halfway and (exact := Decimal.from_float(number)) != cell:
        return math.nextafter(number, math.inf if cell > exact else -math.inf)
    return number


def _elements(cell: object, width: int) -> list[float | None]:
    cell = cell.toArray() if hasattr(cell, "toArray") else cell
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":
        cell = cell.tolist()
    return list(map(_number, cell)) if type(cell) is list and len(cell) == width else [None]


def _days(cell: object) -> float | None:
    return (cell - _EPOCH.date()).days if type(cell) is date else None


def _is_time(cell: object) -> TypeGuard[datetime]:
    return type(cell) in (datetime, pd.Timestamp)


def _instant(cell: object) -> float | None:
    if not _is_time(cell) or cell.tzinfo is None:
        return None
    return float((cell - _EPOCH.replace(tzinfo=UTC)) // _SECOND)


def _local_time(cell: object) -> float | None:
    if not _is_time(cell) or cell.tzinfo is not None or cell < _EPOCH:
        return None
    return float((cell - _EPOCH) // _SECOND)
