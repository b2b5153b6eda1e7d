"""A trained model: a Spark ML Transformer that never touches a GPU on the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.storage.whole import Files
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.local_table import Table
from spark_gpu_bind.xgboost.params import MODEL_PARAMETERS, TRAINING_PARAMETERS, Parameters
from spark_gpu_bind.xgboost.predict.local import LocalModel
from spark_gpu_bind.xgboost.predict.transform import SharedBooster, transform
from spark_gpu_bind.xgboost.saved import from_booster, layout
from spark_gpu_bind.xgboost.saved.description import Description, History, Importance, Label
from spark_gpu_bind.xgboost.saved.metadata import CLASS_PREFIX, Metadata, plain_values

if TYPE_CHECKING:
    from pyspark.ml._typing import ParamMap
    from xgboost import Booster


class XGBModel(Parameters, Model, MLWritable, MLReadable["XGBModel"]):
    """Trained trees, and how columns feed them. `fit`, `load` or `from_booster` gives one.

    It knows what it was trained with, as in getOrDefault("max_depth"), where None means XGBoost's
    default, or not recorded. Only `device`, `base_margin`, `direct_read`, `batch_size` and the
    names of the output columns can be changed.
    """

    table = MODEL_PARAMETERS

    def __init__(self, saved_booster: bytes, description: Description) -> None:
        """
        Args:
            saved_booster: The trees, in XGBoost's UBJSON format.
            description: The features, the classes and the history.
        """
        super().__init__()
        self.saved_booster, self.description = saved_booster, description
        self._shared = SharedBooster(saved_booster)
        self._local = LocalModel(saved_booster, description)
        self._trained_with({}, {})

    def _trained_with(self, chosen: Mapping[str, object], defaults: Mapping[str, object]) -> Self:
        model, columns = self.description, [f.name for f in self.description.features]
        self._setDefault(features=columns if columns[1:] else columns[0], label=model.label)
        self._setDefault(**{n: v for n, v in defaults.items() if v is not None})
        return self._setDefault(missing=model.missing)._set(**chosen)

    @classmethod
    def from_booster(
        cls,
        booster: object,
        features: str | Sequence[str] | None = None,
        *,
        categories: Mapping[str, Sequence[object]] | None = None,
        classes: Sequence[Label] | None = None,
        label: str | None = None,
        missing: float | None = None,
        sparse: bool | None = None,
        **values: object,
    ) -> "XGBModel":
        """Take in a model that was trained elsewhere.

        Args:
            booster: A Booster, a scikit-learn or xgboost.spark model, a model file, or its bytes.
            features: The columns, in the booster's order. By default, the names that it knows.
            categories: Each categorical column's values, in the order of their codes.
            classes: A classifier's labels, in order. By default 0, 1, ...
            label: The label column, from which `labelIndex` is made.
            missing: The number that stood for a missing value in training.
            sparse: Whether it was trained on a sparse matrix, whose zeros were missing. Without
                this, the model refuses sparse vectors.
            **values: The model's parameters, such as `device` or `prediction_col`.

        Returns:
            A model that predicts as the booster does.

        Raises:
            ModelFileError: XGBoost cannot read it, or it does not consist of trees.
            DataError: `features` or `categories` are needed, or contradict it.
            SettingError: `classes` do not suit its objective.
        """
        adopted = from_booster.adopt(booster, features, categories, classes, label, missing, sparse)
        return cls(*adopted).setParams(**from_booster.parameters_of(booster) | values)

    def get_booster(self) -> "Booster":
        """A new xgboost.Booster on the CPU, with `feature_names`, in which [ ] < become ( ) _.

        It reads a pandas category by its values, or raises an error where it cannot. A plain
        number stands for that place in `categories`.
        """
        library.xgboost()
        from spark_gpu_bind.xgboost.named_booster import named_booster  # it imports XGBoost

        return named_booster(self.saved_booster, self.description)

    @property
    def categories(self) -> dict[str, list[str]]:
        """Each categorical column's values, in the order of their codes."""
        known = self.description.features
        return {f.name: list(f.categories) for f in known if f.categories is not None}

    @property
    def classes(self) -> list[Label] | None:
        """The labels, in the order of the probabilities. None unless it chooses among classes."""
        return None if self.description.classes is None else list(self.description.classes)

    @property
    def evals_result(self) -> History:
        """Each round's scores, as in evals_result["validation"]["rmse"]."""
        return self.description.history

    @property
    def best_iteration(self) -> int | None:
        """The last round that early stopping kept, counted from 0. None without early stopping."""
        return self.description.best_iteration

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of the booster's matrix, such as `age` or `pixels[3]`."""
        return self.description.input_names()

    def feature_importances(self, kind: Importance = "gain") -> dict[str, float]:
        """XGBoost's importance for each of `feature_names`; 0 if it is unused.

        Args:
            kind: "gain", "cover", "weight", "total_gain" or "total_cover", as XGBoost defines them.

        Raises:
            SettingError: This model has no importance of that kind.
        """
        known = self.description.importances
        scores = known[settings.choice("kind", kind, list(known))]
        return {name: scores.get(str(slot), 0.0) for slot, name in enumerate(self.feature_names)}

    def setFeaturesCol(self, value: str) -> Self:
        """Read the features from another column, and return this model.

        Args:
            value: That column's name.

        Raises:
            SettingError: The model reads several columns.
        """
        first, *others = self.description.features
        if others or not isinstance(value, str):
            raise SettingError("setFeaturesCol renames a model's only column. Rename the table's.")
        self.description = replace(self.description, features=(replace(first, name=value),))
        return self._set(features=value)

    def setLabelCol(self, value: str) -> Self:
        """Make `labelIndex` from another column, and return this model.

        Args:
            value: That column's name.
        """
        self.description = replace(self.description, label=value)
        return self._set(label=value)

    def transform(
        self, dataset: DataFrame, params: "ParamMap | None" = None, **values: object
    ) -> DataFrame:
        """Add the model's output columns to a table.

        Args:
            dataset: Rows with the feature columns, which are found by name.
            params: A Spark ML param map for this call.
            **values: Parameters for this call, as in transform(df, device="cpu").

        Returns:
            The table with `prediction` and the other outputs. No job runs yet.

        Raises:
            DataError: A feature is absent or has another type, or an output's name is taken.
            SettingError: A parameter has a value that cannot be used.
        """
        model = self.copy().setParams(**values) if values else self
        return Model.transform(model, dataset, params)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return transform(dataset, self._shared, self.description, self.values())

    def predict(self, table: Table, **values: object) -> Table:
        """Score a table on this machine's CPU, with no Spark session and no JVM.

        The answers are those of `transform`. It opens no CUDA context, whatever `device` the model
        has. Threads may share a model.

        Args:
            table: A pandas DataFrame, or an Arrow table or batch. Columns are found by name.
            **values: Parameters for this call, as in predict(rows, contributions_col="shap").

        Returns:
            Only the columns that `transform` adds, with vectors as arrays: as a DataFrame with the
            same index, or as an Arrow table.

        Raises:
            DataError: A feature is absent, or has a type or a value that cannot be used.
            SettingError: A parameter has a value that cannot be used, such as device="cuda".
        """
        if settings.device_kind(values.get("device", "cpu")) != "cpu":
            raise SettingError("predict runs on the CPU. To score on GPUs, use transform.")
        if self._local.model is not self.description:  # a column has been renamed
            self._local = LocalModel(self.saved_booster, self.description)
        model = self.copy().setParams(**values) if values else self
        return self._local.predict(table, model.values())

    def write(self) -> layout.Writer:
        """A writer, as in write().overwrite().save(path). A failed save leaves the old model."""

        def files() -> Files:
            unset = [name for name in TRAINING_PARAMETERS if not self.isSet(name)]
            defaults = {name: self.getOrDefault(name) for name in unset if name != "missing"}
            kind, plain = CLASS_PREFIX + type(self).__name__, plain_values(self.chosen())
            saved = Metadata(kind, self.uid, plain, defaults)
            return layout.model_files(self.saved_booster, self.description, saved)

        return layout.Writer(files)

    @classmethod
    def read(cls) -> layout.Reader["XGBModel"]:
        """A reader, as in read().load(path), which raises ModelFileError for a damaged model."""

        def restore(location: str, files: Files) -> XGBModel:
            booster, description, saved = layout.read_model(location, files)
            model = cls(booster, description)._trained_with(saved.values, saved.defaults)
            return model._resetUid(saved.uid)

        return layout.Reader(restore)
