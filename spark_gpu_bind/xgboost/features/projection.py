"""The Spark columns that the encoder reads, built on the driver."""

import re
from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_gpu_bind.data.columns import column, is_vector
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost.features import schema
from spark_gpu_bind.xgboost.features.schema import PACKED, SCALARS, Feature, alias, is_number


def projection(features: Sequence[Feature], fields: Sequence[T.StructField]) -> list[Column]:
    """The columns that the encoder reads."""
    scalars, others = [], []
    for position, (feature, field) in enumerate(zip(features, fields, strict=True)):
        if feature.kind in SCALARS:
            scalars.append(field)
        elif feature.kind == schema.CATEGORY:
            others.append(column(field.name).cast("string").alias(alias(position)))
        else:
            others.append(as_float(field).alias(alias(position)))
    return [_packed(scalars).alias(PACKED), *others] if scalars else others


def projected_names(features: Sequence[Feature]) -> list[str]:
    others = [alias(n) for n, feature in enumerate(features) if feature.kind not in SCALARS]
    return [PACKED, *others] if len(others) < len(features) else others


def _packed(fields: Sequence[T.StructField]) -> Column:
    # A Column takes milliseconds to build, and SQL text none. But Spark rewrites ${...} even
    # inside backticks, so only names that are plain words go into text.
    if all(is_number(f.dataType) and re.fullmatch(r"\w+", f.name, re.ASCII) for f in fields):
        return F.expr(f"array({', '.join(f'cast(`{field.name}` as float)' for field in fields)})")
    return F.array(*map(as_float, fields))


def as_float(field: T.StructField) -> Column:
    """Dates count days, and timestamps seconds, from 1970."""
    value, kind = column(field.name), field.dataType
    if is_vector(kind):
        return F.unwrap_udt(value)
    if isinstance(kind, T.ArrayType):
        return value if kind.elementType == T.FloatType() else value.cast("array<float>")
    if isinstance(kind, T.DateType):
        value = F.unix_date(value)
    elif isinstance(kind, T.TimestampType):
        value = F.unix_seconds(value)
    elif isinstance(kind, T.TimestampNTZType):
        value = (value - F.expr("TIMESTAMP_NTZ '1970-01-01 00:00:00'")).cast("long")
    return value if kind == T.FloatType() else value.cast("float")


def number_column(field: T.StructField, role: str, arrays: bool) -> Column:
    kinds = [schema.NUMBER, schema.INDEXED, *([schema.ARRAY] if arrays else [])]
    if schema.describe(field).kind not in kinds:
        raise DataError(
            f"The {role} column {field.name!r} has type {field.dataType.simpleString()}, and must "
            f"be a number{' or an array of numbers' if arrays else ''}. Cast it."
        )
    return as_float(field)
