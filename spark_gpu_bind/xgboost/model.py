"""A trained model: a Spark ML Transformer that never touches a GPU on the driver."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_gpu_bind import settings
from spark_gpu_bind.data import features
from spark_gpu_bind.data.arrow_types import arrow_type
from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.data.parquet_plan import ROW_ADDRESS, parquet_source, with_row_input
from spark_gpu_bind.data.udf import stream_udf
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.xgboost import foreign, library, outputs, storage
from spark_gpu_bind.xgboost.description import Description, History
from spark_gpu_bind.xgboost.files import Folder
from spark_gpu_bind.xgboost.inputs import MARGIN, number_column
from spark_gpu_bind.xgboost.params import MODEL_PARAMETERS, Parameters
from spark_gpu_bind.xgboost.prediction import Prediction


class XGBModel(Parameters, Model, MLWritable, MLReadable["XGBModel"]):
    table = MODEL_PARAMETERS

    def __init__(self, saved_booster: bytes, description: Description, **values: Any) -> None:
        super().__init__(**values)
        self.saved_booster, self.description = saved_booster, description
        self._key = hashlib.sha256(saved_booster).hexdigest()
        self._broadcasts: dict[str, Any] = {}  # shared with copies of this model

    @classmethod
    def from_booster(
        cls,
        booster: Any,
        features: str | Sequence[str] | None = None,
        *,
        categories: Mapping[str, Sequence[Any]] | None = None,
        classes: Sequence[Any] | None = None,
        label: str | None = None,
        missing: float | None = None,
        sparse: bool | None = None,
        **values: Any,
    ) -> "XGBModel":
        """Take a Booster, a scikit-learn or xgboost.spark model, a model file, or its bytes."""
        adopted = foreign.adopt(booster, features, categories, classes, label, missing, sparse)
        if hasattr(booster, "isDefined") and booster.isDefined("base_margin_col"):
            values.setdefault("base_margin", booster.getOrDefault("base_margin_col") or None)
        return cls(*adopted, **values)

    def get_booster(self) -> Any:
        """A new xgboost.Booster, on the CPU."""
        return library.load_booster(self.saved_booster)

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of the probabilities."""
        return None if self.description.classes is None else list(self.description.classes)

    @property
    def evals_result(self) -> History:
        return self.description.history

    @property
    def best_iteration(self) -> int | None:
        return self.description.best_iteration

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of the booster's matrix, such as `age` or `pixels[3]`."""
        model = self.description
        if len(model.features) == model.inputs and all(
            f.kind != features.ARRAY for f in model.features
        ):
            return [feature.name for feature in model.features]
        if len(model.features) > 1 and any(feature.width is None for feature in model.features):
            return [f"f{slot}" for slot in range(model.inputs)]
        return [
            f"{feature.name}[{n}]" if feature.width != 1 else feature.name
            for feature in model.features
            for n in range(feature.width or model.inputs)
        ]

    def feature_importances(self, kind: str = "gain") -> dict[str, float]:
        known = self.description.importances
        scores = known[settings.choice("kind", kind, list(known))]
        return {name: scores.get(str(slot), 0.0) for slot, name in enumerate(self.feature_names)}

    def transform(self, dataset: DataFrame, params: Any = None, **values: Any) -> DataFrame:
        """Keywords set parameters for this call, as in transform(df, device="cpu")."""
        model = self.copy().setParams(**values) if values else self
        return Model.transform(model, dataset, params)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        values, table, cluster = self.values(), Columns(dataset), Cluster(dataset.sparkSession)
        found, fields = features.match(self.description.features, table)
        margin = None if values[MARGIN] is None else table.find(values[MARGIN], MARGIN)
        on_gpu = settings.device_kind(values["device"]) == "cuda"
        if on_gpu:
            cluster.require_task_gpus()
        if (batch_size := values["batch_size"]) is not None:
            batch_size = settings.count("batch_size", batch_size)

        margins = [number_column(margin, MARGIN, arrays=True).alias(MARGIN)] if margin else []
        stored = values["direct_read"] and features.stored_columns(found, fields)
        if stored and margin:
            stored[MARGIN] = margin.name
        source = parquet_source(dataset, stored, by_address=True) if stored else None
        inputs = (
            [*map(F.col, ROW_ADDRESS)] if source else features.projection(found, fields) + margins
        )
        wanted = outputs.task_outputs(self.description, values)
        prediction = Prediction(
            booster=self._shipped(dataset.sparkSession, cluster.connect),
            key=self._key,
            features=found,
            inputs=self.description.inputs,
            missing=self.description.missing,
            outputs=arrow_type(wanted),
            source=source,
            margin_column=margin.name if margin else None,
            batch_size=batch_size,
            on_gpu=on_gpu,
            may_lease=cluster.in_process,
        )
        names = ["file", "row"] if source else dataset.select(*inputs).columns
        returns = wanted if len(wanted) > 1 else wanted[0].dataType
        predict = stream_udf(prediction.stream, names, returns, "xgboost_predict")
        scratch = f"xgboost_{uuid.uuid4().hex}"

        def result(name: str) -> Column:
            return column(scratch)[name] if len(wanted) > 1 else column(scratch)

        added = outputs.added_columns(self.description, values, result, table)
        _require_new_names([name for name, _ in added], table)
        rows = dataset if source else with_row_input(dataset, [field.name for field in fields])
        scored = rows.withColumn(scratch, predict(*inputs))
        return scored.select("*", *(value.alias(name) for name, value in added)).drop(scratch)

    def _shipped(self, spark: SparkSession, connect: bool) -> Any:
        if connect:  # it has no broadcasts
            return self.saved_booster
        application = spark.sparkContext.applicationId
        if application not in self._broadcasts:
            self._broadcasts.clear()
            self._broadcasts[application] = spark.sparkContext.broadcast(self.saved_booster)
        return self._broadcasts[application]

    def write(self) -> storage.Writer:
        return storage.Writer(
            lambda: (
                storage.model_files(self.saved_booster, self.description)
                | storage.metadata_file(self, self.chosen())
            )
        )

    @classmethod
    def read(cls) -> storage.Reader:
        def restore(folder: Folder) -> XGBModel:
            saved, metadata = storage.read_model(folder), storage.read_metadata(folder)
            return cls(*saved, **metadata["paramMap"])._resetUid(metadata["uid"])

        return storage.Reader(restore)


def _require_new_names(names: list[str], table: Columns) -> None:
    if len(set(names)) < len(names):
        raise SettingError(f"Two output columns share a name: {names}. Give each its own.")
    if taken := [name for name in names if name in table]:
        raise DataError(
            f"The table already has a column {taken[0]!r}, which transform would add. Drop it, or "
            "rename the output, as in transform(df, prediction_col='score')."
        )
