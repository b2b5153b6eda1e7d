"""From a Spark schema to a model's features, on the driver."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final, Literal

from pyspark.sql import types as T

from spark_gpu_bind.data.columns import Columns, is_vector
from spark_gpu_bind.errors import DataError

Kind = Literal[
    "number", "date", "timestamp", "timestamp_ntz", "category", "indexed", "array", "vector",
    "unknown",
]  # fmt: skip
NUMBER: Final = "number"
DATE: Final = "date"
TIMESTAMP: Final = "timestamp"
TIMESTAMP_NTZ: Final = "timestamp_ntz"
CATEGORY: Final = "category"  # strings
INDEXED: Final = "indexed"  # a StringIndexer's codes
ARRAY: Final = "array"
VECTOR: Final = "vector"
UNKNOWN: Final = "unknown"  # of a model trained elsewhere: the table decides
SCALARS = (NUMBER, DATE, TIMESTAMP, TIMESTAMP_NTZ)
PACKED = "numbers"  # all scalars as one array, which Spark sends much faster than many columns


@dataclass(frozen=True)
class Feature:
    """One input column. Saved models and checkpoints depend on these fields and their order."""

    name: str
    kind: Kind
    width: int | None = 1  # None until the rows have been seen
    categories: tuple[str, ...] | None = None
    zero_is_missing: bool | None = False  # for a vector that is kept sparse; None if nobody knows
    elements: tuple[str, ...] | None = None  # a vector's own names for them, as Spark ML gives

    @property
    def is_categorical(self) -> bool:
        """Whether XGBoost gets a code that has no order."""
        return self.kind in (CATEGORY, INDEXED)


def alias(position: int) -> str:
    """The name under which a feature's column reaches the tasks."""
    return f"feature{position}"


def is_number(data_type: T.DataType) -> bool:
    """Booleans count too."""
    return isinstance(data_type, T.NumericType | T.BooleanType)


def describe(field: T.StructField) -> Feature:
    """The feature that a column makes. Raises DataError for a type that makes none."""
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
    return [matched(*pair) for pair in zip(trained, fields, strict=True)], fields


def sized(
    features: Sequence[Feature], inputs: int, width_in_table: Callable[[int], int | None]
) -> list[Feature]:
    """A model from elsewhere knows only its total width, so the table supplies its arrays'."""
    widths = [feature.width or width_in_table(n) for n, feature in enumerate(features)]
    spare = inputs - sum(width or 0 for width in widths)
    if widths.count(None) == 1 and spare > 0:  # that column is null throughout
        widths[widths.index(None)] = spare
    elif spare or None in widths:
        lengths = {feature.name: width for feature, width in zip(features, widths, strict=True)}
        raise DataError(
            f"The model takes {inputs} values, but its columns hold {lengths}. Give from_booster "
            "the features that it was trained on, with the lengths that they had."
        )
    return [replace(feature, width=width) for feature, width in zip(features, widths, strict=True)]


def with_zeros_known(features: Sequence[Feature], sparse: bool | None) -> tuple[Feature, ...]:
    """`sparse` decides what zeros mean for the features of an adopted model that cannot tell."""
    return tuple(
        replace(each, zero_is_missing=sparse) if each.zero_is_missing is None else each
        for each in features
    )


def matched(trained: Feature, field: T.StructField) -> Feature:
    """The feature as this column feeds it. Raises DataError if its meaning has changed."""
    found = describe(field)
    if trained.kind == UNKNOWN:
        trained = _settled(trained, found, field)
    kinds = {trained.kind, found.kind}
    if trained.kind == CATEGORY and holds_these_categories(field.dataType, trained):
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
        kind: Kind = INDEXED if found.kind == INDEXED else CATEGORY
        return replace(trained, kind=kind, width=1, zero_is_missing=False)
    if found.kind == CATEGORY:
        raise DataError(
            f"Column {field.name!r} holds strings, but the model has no vocabulary for it. "
            "Pass categories={column: [values in code order]} to from_booster."
        )
    if trained.zero_is_missing and found.kind not in (ARRAY, VECTOR):
        raise DataError(f"sparse=True is for vectors, and {field.name!r} is none. Use missing=0.")
    return replace(trained, kind=found.kind, width=found.width)


def holds_these_categories(data_type: T.DataType, trained: Feature) -> bool:
    """Categories may be integers or booleans, which read the same as text."""
    values = trained.categories or ("",)
    if isinstance(data_type, T.IntegralType):
        return all(re.fullmatch("0|-?[1-9][0-9]*", value) for value in values)
    return isinstance(data_type, T.BooleanType) and set(values) <= {"true", "false"}
