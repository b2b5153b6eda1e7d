"""Add a model's output columns to a DataFrame, on the driver."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pyspark import Broadcast
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_gpu_bind import settings
from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference.column_function import column_function
from spark_gpu_bind.spark.arrow_types import arrow_type
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.xgboost.features import schema
from spark_gpu_bind.xgboost.features.projection import number_column, projected_names, projection
from spark_gpu_bind.xgboost.features.roles import LABEL, MARGIN
from spark_gpu_bind.xgboost.predict.outputs import Kind, outputs
from spark_gpu_bind.xgboost.predict.prediction import Prediction
from spark_gpu_bind.xgboost.predict.predictor import CONTRIBUTIONS, LEAVES, RAW, VALUE
from spark_gpu_bind.xgboost.saved.description import Description, Label

_SQL_TYPES = {float: "double", str: "string", bool: "boolean"}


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
    dataset: DataFrame, booster: SharedBooster, model: Description, values: Mapping[str, object]
) -> DataFrame:
    table, spark = Columns(dataset), dataset.sparkSession
    found, fields = schema.match(model.features, table)
    margin = None if values[MARGIN] is None else table.find(str(values[MARGIN]), MARGIN)
    on_gpu = settings.device_kind(values["device"]) == "cuda"
    mapped = settings.flag("direct_read", values["direct_read"] or False)
    size = values["batch_size"]
    added = outputs(model, values, table)
    label = table.find(added.label, LABEL) if added.label else None
    if taken := [name for name in added.columns if name in table]:
        raise DataError(
            f"The table already has a column {taken[0]!r}, which transform would add. Drop it, or "
            "rename the output, as in transform(df, prediction_col='score')."
        )

    margins = [number_column(margin, MARGIN, arrays=True).alias(MARGIN)] if margin else []
    wanted = T.StructType([T.StructField(name, _type_of(name, model)) for name in added.wanted])
    prediction = Prediction(
        booster=booster.for_tasks(spark),
        key=("xgboost", booster.key),
        columns=projected_names(found) + [MARGIN] * len(margins),
        features=found,
        width=model.inputs,
        scores=model.outputs,
        missing=model.missing,
        outputs=arrow_type(wanted),
        margin_column=margin.name if margin else None,
        batch_size=None if size is None else settings.count("batch_size", size),
    )
    returns = wanted if len(wanted) > 1 else wanted[0].dataType
    scratch, title = f"xgboost_{uuid.uuid4().hex}", "xgboost_predict"
    identity, name = repr(replace(prediction, booster=b"")), f"xgboost-{booster.key[:8]}"
    predict = column_function(spark, prediction, identity, returns, title, name, on_gpu, mapped)
    scores = {n: column(scratch)[n] if len(wanted) > 1 else column(scratch) for n in added.wanted}
    columns = [
        _built(kind, scores, model.outputs, added.classes, label).alias(name)
        for name, kind in added.columns.items()
    ]
    scored = dataset.select("*", predict(*projection(found, fields), *margins).alias(scratch))
    return scored.select("*", *columns).drop(scratch)


def _type_of(scores: str, model: Description) -> T.DataType:
    if scores == LEAVES:
        return T.ArrayType(T.IntegerType())
    each = T.ArrayType(T.FloatType()) if scores == CONTRIBUTIONS else T.FloatType()
    return T.ArrayType(each) if model.outputs > 1 else each


def _built(
    kind: Kind,
    scores: Mapping[str, Column],
    count: int,
    classes: Sequence[Label],
    label: T.StructField | None,
) -> Column:
    """An output column. The JVM builds it, so that tasks return only a few numbers for each row."""
    value, single = scores[VALUE], count == 1
    if kind == "number":
        return value.cast("double" if single else "array<double>")
    if kind == "decisions":
        chances = [value] if single else [value[n] for n in range(count)]
        return F.array(*((chance > 0.5).cast("double") for chance in chances))
    if kind == "probabilities":
        return array_to_vector(
            F.array(F.lit(1.0).cast("float") - value, value) if single else value
        )
    if kind == "margins":
        return array_to_vector(F.array(-scores[RAW], scores[RAW]) if single else scores[RAW])
    if kind in (CONTRIBUTIONS, LEAVES):
        return scores[kind]
    index = (value > 0.5) if single else _position(value, F.array_max(value)) - 1
    if kind == "index":
        return index.cast("double")
    labels = F.array(*map(F.lit, classes))
    if kind == "class" or label is None:
        return F.element_at(labels, index.cast("int") + 1)
    given, target = column(label.name), _SQL_TYPES.get(type(classes[0]), "long")
    convert = given.try_cast if hasattr(Column, "try_cast") else given.cast  # Spark 4 would raise
    position = _position(labels, convert(target))
    return F.when(position > 0, position - 1).cast("double")


def _position(array: Column, element: Column) -> Column:
    return F.call_function("array_position", array, element)  # Spark 3.5's wrapper takes no column
