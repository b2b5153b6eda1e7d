"""Add a model's output columns to a DataFrame, on the driver."""

import hashlib
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyspark import Broadcast
from pyspark.sql import Column, DataFrame, SparkSession

from spark_gpu_bind import settings
from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference.column_function import column_function
from spark_gpu_bind.spark.arrow_types import arrow_type
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.xgboost.features import schema
from spark_gpu_bind.xgboost.features.projection import number_column, projected_names, projection
from spark_gpu_bind.xgboost.features.roles import MARGIN
from spark_gpu_bind.xgboost.predict import outputs
from spark_gpu_bind.xgboost.predict.prediction import Prediction
from spark_gpu_bind.xgboost.saved.description import Description


class SharedBooster:
    """A saved booster, broadcast once for a model and its copies."""

    def __init__(self, saved: bytes) -> None:
        self.saved, self.key = saved, hashlib.sha256(saved).hexdigest()
        self._broadcasts: dict[str, Broadcast[bytes]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return SharedBooster, (self.saved,)  # a broadcast means nothing outside its application

    def for_tasks(self, spark: SparkSession) -> "bytes | Broadcast[bytes]":
        if is_connect(spark):  # it has no broadcasts
            return self.saved
        application = spark.sparkContext.applicationId
        if application not in self._broadcasts:
            self._broadcasts = {application: spark.sparkContext.broadcast(self.saved)}
        return self._broadcasts[application]


def transform(
    dataset: DataFrame, booster: SharedBooster, description: Description, values: Mapping[str, Any]
) -> DataFrame:
    table, spark = Columns(dataset), dataset.sparkSession
    found, fields = schema.match(description.features, table)
    margin = None if values[MARGIN] is None else table.find(values[MARGIN], MARGIN)
    on_gpu = settings.device_kind(values["device"]) == "cuda"
    mapped = settings.flag("direct_read", values["direct_read"] or False)
    if (batch_size := values["batch_size"]) is not None:
        batch_size = settings.count("batch_size", batch_size)

    margins = [number_column(margin, MARGIN, arrays=True).alias(MARGIN)] if margin else []
    inputs = projection(found, fields) + margins
    wanted = outputs.task_outputs(description, values)
    prediction = Prediction(
        booster=booster.for_tasks(spark),
        key=("xgboost", booster.key),
        columns=projected_names(found) + [MARGIN] * len(margins),
        features=found,
        width=description.inputs,
        missing=description.missing,
        outputs=arrow_type(wanted),
        margin_column=margin.name if margin else None,
        batch_size=batch_size,
    )
    returns = wanted if len(wanted) > 1 else wanted[0].dataType
    scratch, title = f"xgboost_{uuid.uuid4().hex}", "xgboost_predict"
    identity = repr(replace(prediction, booster=b""))
    predict = column_function(spark, prediction, identity, returns, title, on_gpu, mapped)

    def result(name: str) -> Column:
        return column(scratch)[name] if len(wanted) > 1 else column(scratch)

    added = outputs.added_columns(description, values, result, table)
    _require_new_names([name for name, _ in added], table)
    scored = dataset.select("*", predict(*inputs).alias(scratch))
    return scored.select("*", *(value.alias(name) for name, value in added)).drop(scratch)


def _require_new_names(names: list[str], table: Columns) -> None:
    outputs.require_distinct(names)
    if taken := [name for name in names if name in table]:
        raise DataError(
            f"The table already has a column {taken[0]!r}, which transform would add. Drop it, or "
            "rename the output, as in transform(df, prediction_col='score')."
        )
