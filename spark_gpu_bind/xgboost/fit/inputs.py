"""Which columns play which role in training, and how they reach the ranks. Runs on the driver."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.data.sources import delivery
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.xgboost.features import schema
from spark_gpu_bind.xgboost.features.projection import number_column, projection
from spark_gpu_bind.xgboost.features.roles import GROUP, LABEL, ROLES, VALIDATION, WEIGHT, names
from spark_gpu_bind.xgboost.features.schema import Feature
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.saved.description import CLASSIFIER, RANKER

# The random number by which Spark's tuners split the rows, and which they leave in the table.
_TUNERS_DRAW = re.compile(r"\w+_[0-9a-f]{12}_rand")


@dataclass(frozen=True)
class Inputs:
    """A fit's columns, and the plan that brings their rows to the ranks."""

    features: tuple[Feature, ...]
    roles: Mapping[str, str]  # role -> the user's name for its column
    censored: bool
    rows: delivery.Delivery


def prepare(
    frame: DataFrame, values: FitValues, known: Sequence[Feature] | None, censored: bool
) -> Inputs:
    """Check the columns and plan their delivery, without running a job.

    `known` are the features of a model that training continues. `censored` says that the label is
    a lower and an upper bound.
    """
    if frame.isStreaming:
        raise DataError("A streaming DataFrame has no end. Train on a static one.")
    columns, task = Columns(frame), values.task
    held_out = values.validation
    if (task == RANKER) != (values.group is not None):
        raise SettingError(
            "XGBRanker needs `group`, its column of query ids; the others take none."
        )
    given = {role: getattr(values, role) for role in ROLES}
    if not isinstance(held_out, str):
        given[VALIDATION] = None
    roles = _find_roles(columns, given)
    if known is None:
        known = [schema.describe(field) for field in _feature_fields(columns, values, roles)]
        if values.sparse and all(feature.kind != schema.VECTOR for feature in known):
            raise SettingError("sparse=True is for vectors, and no feature is one. Use missing=0.")
    found, fields = schema.match(schema.with_zeros_known(known, values.sparse), columns)
    titles = {role: ", ".join(field.name for field in group) for role, group in roles.items()}
    selected = _select(frame, task, found, fields, roles)

    if held_out is not None and not isinstance(held_out, str):
        if not hasattr(held_out, "mapInArrow"):  # Spark 3.5 has two classes of DataFrame
            raise SettingError("validation must be a DataFrame, or the name of a boolean column.")
        others = Columns(held_out)
        second = _select(held_out, task, *schema.match(found, others), _find_roles(others, given))
        kinds = {rows.schema[LABEL].dataType.typeName() for rows in (selected, second)}
        if len(kinds) > 1 and kinds & {"string", "boolean"}:
            raise DataError(f"The label {titles[LABEL]!r} has another type in validation. Cast it.")
        selected = selected.withColumn(VALIDATION, F.lit(False))
        selected = selected.union(second.withColumn(VALIDATION, F.lit(True)))
        titles[VALIDATION] = VALIDATION

    gang, together = values.gang, GROUP if task == RANKER else None
    rows = delivery.deliver(selected, gang.workers, values.balance, values.direct_read, together)
    return Inputs(tuple(found), titles, censored, rows)


def _find_roles(
    columns: Columns, given: Mapping[str, str | None]
) -> dict[str, list[T.StructField]]:
    if not given[LABEL]:
        raise SettingError("label is empty. Name the label column.")
    return {
        role: [columns.find(name, role) for name in (names(value) if role == LABEL else [value])]
        for role, value in given.items()
        if value is not None
    }


def _feature_fields(
    columns: Columns, values: FitValues, roles: Mapping[str, list[T.StructField]]
) -> list[T.StructField]:
    taken = {field.name: role for role, group in roles.items() for field in group}
    if values.features is not None:
        fields = [columns.find(name, "feature") for name in names(values.features)]
    elif "features" in columns:
        fields = [columns.find("features", "feature")]
    else:
        free = [field for field in columns.fields if field.name not in taken]
        fields = [field for field in free if not _TUNERS_DRAW.fullmatch(field.name)]
    seen: set[str] = set()
    for field in fields:
        if field.name in seen or taken.get(field.name) == LABEL:
            why = "is listed twice" if field.name in seen else "is also the label"
            raise DataError(f"The feature {field.name!r} {why}. Remove it from `features`.")
        seen.add(field.name)
    if not fields:
        raise DataError("There is no feature column. Name at least one in `features`.")
    return fields


def _select(
    frame: DataFrame,
    task: str,
    found: Sequence[Feature],
    fields: Sequence[T.StructField],
    roles: Mapping[str, list[T.StructField]],
) -> DataFrame:
    others = [_role_column(task, role, group).alias(role) for role, group in roles.items()]
    return frame.select(*projection(found, fields), *others)


def _role_column(task: str, role: str, fields: Sequence[T.StructField]) -> Column:
    field, kind = fields[0], schema.describe(fields[0]).kind
    value = column(field.name)
    if len(fields) > 1:
        return F.array(*(number_column(each, role, arrays=False) for each in fields))
    if role == VALIDATION and not isinstance(field.dataType, T.BooleanType):
        raise DataError(f"The validation column {field.name!r} must be boolean. Cast it.")
    if role == GROUP and kind in (schema.ARRAY, schema.VECTOR):
        raise DataError(f"The group column {field.name!r} must hold single values.")
    if role == GROUP and isinstance(field.dataType, T.FloatType | T.DoubleType):
        return value + F.lit(0.0).cast(field.dataType)  # -0.0 becomes 0.0
    if role in (VALIDATION, GROUP):
        return value
    if (task, role) == (CLASSIFIER, LABEL) and kind == schema.CATEGORY:
        return value.cast("string")
    if (task, role) == (CLASSIFIER, LABEL) and schema.is_number(field.dataType):
        return value.cast("double") if isinstance(field.dataType, T.DecimalType) else value
    return number_column(field, role, arrays=role != WEIGHT)
