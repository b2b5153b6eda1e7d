"""From a Spark schema to a model's features, on the driver."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_gpu_bind.data.columns import Columns, column, is_vector
from spark_gpu_bind.errors import DataError

NUMBER, DATE, TIMESTAMP, TIMESTAMP_NTZ = "number", "date", "timestamp", "timestamp_ntz"
CATEGORY, INDEXED = "category", "indexed"  # strings; a StringIndexer's codes
ARRAY, VECTOR = "array", "vector"
UNKNOWN = "unknown"  # of a model trained elsewhere: the table decides
SCALARS = (NUMBER, DATE, TIMESTAMP, TIMESTAMP_NTZ)
PACKED = "numbers"  # all scalars as one array, which Spark sends much faster than many columns


@dataclass(frozen=True)
class Feature:
    name: str
    kind: str
    width: int | None = 1  # None until the rows have been seen
    categories: tuple[str, ...] | None = None
    zero_is_missing: bool = False  # for a vector that is kept sparse
    elements: tuple[str, ...] | None = None  # a vector's own names for them, as Spark ML gives

    @property
    def is_categorical(self) -> bool:
        return self.kind in (CATEGORY, INDEXED)


def alias(position: int) -> str:
    return f"feature{position}"


def is_number(data_type: T.DataType) -> bool:
    return isinstance(data_type, T.NumericType | T.BooleanType)


def describe(field: T.StructField) -> Feature:
    name, kind = field.name, field.dataType
    attribute = field.metadata.get("ml_attr", {})
    if is_number(kind) and attribute.get("type") == "nominal":
        values = attribute.get("vals")
        return Feature(name, INDEXED, categories=None if values is None else tuple(values))
    if is_number(kind):
        return Feature(name, NUMBER)
    if isinstance(kind, T.DateType):
        return Feature(name, DATE)
    if isinstance(kind, T.TimestampType):
        return Feature(name, TIMESTAMP)
    if isinstance(kind, T.TimestampNTZType):
        return Feature(name, TIMESTAMP_NTZ)
    if isinstance(kind, T.StringType | T.CharType | T.VarcharType):
        return Feature(name, CATEGORY)
    if isinstance(kind, T.ArrayType) and is_number(kind.elementType):
        return Feature(name, ARRAY, None)
    if is_vector(kind):
        slots = [slot for group in attribute.get("attrs", {}).values() for slot in group]
        named = sorted((slot["idx"], slot["name"]) for slot in slots if "name" in slot)
        return Feature(name, VECTOR, None, elements=tuple(title for _, title in named) or None)
    raise DataError(
        f"Column {name!r} has type {kind.simpleString()}, which cannot be a feature. Leave it "
        "out, or turn it into a number, boolean, date, timestamp, string, numeric array or vector."
    )


def match(
    trained: Sequence[Feature], columns: Columns
) -> tuple[list[Feature], list[T.StructField]]:
    """Find a model's features in another table, refusing any whose meaning has changed."""
    fields = [columns.find(feature.name, "feature") for feature in trained]
    return [_matched(*pair) for pair in zip(trained, fields, strict=True)], fields


def _matched(trained: Feature, field: T.StructField) -> Feature:
    found = describe(field)
    if trained.kind == UNKNOWN:
        trained = _settled(trained, found, field)
    kinds = {trained.kind, found.kind}
    if trained.kind == CATEGORY and _holds_these_categories(field.dataType, trained):
        return trained
    if kinds == {INDEXED} and len({found.categories, trained.categories} - {None}) > 1:
        raise DataError(
            f"Column {field.name!r} was indexed with other labels than in training, so its codes "
            "mean other things. Apply the StringIndexerModel that was fitted for training."
        )
    before, now = trained.elements or (), found.elements or ()
    if before != now and sorted(before) == sorted(now):
        raise DataError(
            f"Vector {field.name!r} holds its elements in another order than in training. Assemble "
            f"it as before: {', '.join(before[:20])}."
        )
    if len(kinds) == 1 or kinds in ({ARRAY, VECTOR}, {NUMBER, INDEXED}):
        return trained
    raise DataError(
        f"Column {field.name!r} has type {field.dataType.simpleString()}, but the model was "
        f"trained on it as a {trained.kind}. Cast it back, or train again."
    )


def _settled(trained: Feature, found: Feature, field: T.StructField) -> Feature:
    """A feature of a model trained elsewhere takes its kind from the table."""
    if trained.categories is not None:
        kind = INDEXED if found.kind == INDEXED else CATEGORY
        return replace(trained, kind=kind, width=1, zero_is_missing=False)
    if found.kind == CATEGORY:
        raise DataError(
            f"Column {field.name!r} holds strings, but the model has no vocabulary for it. "
            "Pass categories={column: [values in code order]} to from_booster."
        )
    if trained.zero_is_missing and found.kind not in (ARRAY, VECTOR):
        raise DataError(f"sparse=True is for vectors, and {field.name!r} is none. Use missing=0.")
    return replace(trained, kind=found.kind, width=found.width)


def _holds_these_categories(data_type: T.DataType, trained: Feature) -> bool:
    """Categories may be integers or booleans, which read the same as text."""
    values = trained.categories or ("",)
    if isinstance(data_type, T.IntegralType):
        return all(re.fullmatch("0|-?[1-9][0-9]*", value) for value in values)
    return isinstance(data_type, T.BooleanType) and set(values) <= {"true", "false"}


def projection(features: Sequence[Feature], fields: Sequence[T.StructField]) -> list[Column]:
    """The columns that the encoder reads."""
    scalars, others = [], []
    for position, (feature, field) in enumerate(zip(features, fields, strict=True)):
        if feature.kind in SCALARS:
            scalars.append(field)
        elif feature.kind == CATEGORY:
            others.append(column(field.name).cast("string").alias(alias(position)))
        else:
            others.append(as_float(field).alias(alias(position)))
    return [_packed(scalars).alias(PACKED), *others] if scalars else others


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


def stored_columns(
    features: Sequence[Feature], fields: Sequence[T.StructField]
) -> dict[str, str] | None:
    """The encoder's columns as a file holds them; None if one needs Spark to convert it."""
    for feature, field in zip(features, fields, strict=True):
        if feature.kind == CATEGORY and not isinstance(field.dataType, T.StringType):
            return None
    return {alias(position): field.name for position, field in enumerate(fields)}
