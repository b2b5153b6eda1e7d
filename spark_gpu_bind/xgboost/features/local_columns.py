"""What `projection` has Spark do to a column, done by Arrow. The two must agree to the bit."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import types as T

from spark_gpu_bind.data import arrays
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost.features import schema
from spark_gpu_bind.xgboost.features.schema import Feature

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_TYPES_OF_NULLS = {
    schema.DATE: pa.date32(),
    schema.TIMESTAMP: pa.timestamp("us", "UTC"),
    schema.TIMESTAMP_NTZ: pa.timestamp("us"),
}


def restored(column: pa.ChunkedArray, feature: Feature, is_array: bool) -> pa.ChunkedArray:
    """With the type that it had in Spark, where pandas has lost that and no value changes."""
    kind = column.type
    is_category = feature.categories is not None and feature.kind != schema.INDEXED
    if column.null_count == len(column):  # None or NaN alone says nothing of a type
        if is_array or (feature.kind == schema.UNKNOWN and pa.types.is_nested(kind)):
            kind = pa.list_(pa.float32())
        else:
            kind = pa.string() if is_category else _TYPES_OF_NULLS.get(feature.kind, pa.float32())
        return pa.chunked_array([pa.nulls(len(column), kind)])
    if is_category and pa.types.is_floating(kind):
        with contextlib.suppress(pa.ArrowException):  # pandas makes floats of integers with gaps
            integers = column.cast(pa.int64())
            integers.cast(kind)  # raises if they are so large that the floats may have rounded them
            return integers
    if not pa.types.is_timestamp(kind) or kind.tz is not None:
        return column
    if feature.kind == schema.TIMESTAMP:
        raise DataError(
            f"The times in column {feature.name!r} have no time zone, and those in training had. "
            "Give them theirs, as with column.dt.tz_localize('UTC'). Those from toPandas() are in "
            "spark.sql.session.timeZone."
        )
    if feature.kind == schema.DATE and (days := column.cast(pa.date32())).cast(kind) == column:
        return days
    return column


def spark_type(kind: pa.DataType, name: str) -> T.DataType:
    """Close enough for `schema.match`. Raises DataError for a type that makes no feature."""
    if pa.types.is_boolean(kind):
        return T.BooleanType()
    if pa.types.is_integer(kind):
        return T.LongType()
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return T.DoubleType()
    if pa.types.is_date(kind):
        return T.DateType()
    if pa.types.is_timestamp(kind):
        return T.TimestampNTZType() if kind.tz is None else T.TimestampType()
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return T.StringType()
    if arrays.is_list(kind):
        return T.ArrayType(spark_type(kind.value_type, name))
    if arrays.is_vector(kind):
        return VectorUDT()
    raise DataError(
        f"Column {name!r} has type {kind}, which cannot be a feature. Convert it to the type that "
        "it had in training."
    )


def as_float(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers, or lists of them, as float32. Vectors stay as they are."""
    if arrays.is_vector(column.type):
        return column
    nested = arrays.is_list(column.type)
    wrapped = pa.large_list if nested else lambda kind: kind
    if pa.types.is_decimal(column.type.value_type if nested else column.type):
        column = column.cast(wrapped(pa.string()))  # only text is rounded as Java rounds
    return column.cast(wrapped(pa.float32()), safe=False)


def scalars(column: pa.ChunkedArray) -> NDArray[np.float32]:
    """Dates count days, and timestamps seconds, from 1970. Null becomes NaN."""
    kind = column.type
    if pa.types.is_date(kind):
        column = column.cast(pa.date32()).cast(pa.int32())
    elif pa.types.is_timestamp(kind):
        ticks, second = column.cast(pa.int64()), _TICKS_PER_SECOND[kind.unit]
        if kind.tz is not None:  # Spark rounds an instant down, but an interval towards zero
            ticks = pc.if_else(pc.less(ticks, 0), pc.subtract(ticks, second - 1), ticks)
        column = pc.divide(ticks, second)
    return np.asarray(as_float(column).to_numpy())
