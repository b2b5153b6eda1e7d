"""An XGBModel in MLflow, as a Python function that loads and predicts with no JVM."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from spark_gpu_bind import __version__
from spark_gpu_bind.errors import ModelFileError, SettingError
from spark_gpu_bind.xgboost.model import XGBModel

try:
    import mlflow.models
    import mlflow.pyfunc
except ModuleNotFoundError as error:
    if error.name != "mlflow":
        raise
    raise SettingError("MLflow is not installed. Install spark-gpu-bind's mlflow extra.") from None


def log_model(
    model: XGBModel, name: str = "model", **options: object
) -> "mlflow.models.model.ModelInfo":
    """Log a model to the active MLflow run. `mlflow.pyfunc.load_model` loads it back.

    Args:
        model: The model. Nothing of it is pickled.
        name: Its name in the run.
        **options: Those of `mlflow.pyfunc.log_model`, such as `registered_model_name`. An
            `input_example` also gives the signature. By default the requirements are this package
            and the XGBoost that trained the model.

    Returns:
        MLflow's ModelInfo, whose `model_uri` names the model.

    Raises:
        SettingError: `model` is no XGBModel, or no signature can describe the `input_example`.
        DataError: The model cannot score the `input_example`.
    """
    with _pyfunc_options(model, options) as complete:
        return mlflow.pyfunc.log_model(name=name, **complete)


def save_model(model: XGBModel, path: str | os.PathLike[str], **options: object) -> None:
    """Write a model to a new local folder, in MLflow's format.

    Args:
        model: The model.
        path: The folder.
        **options: As for `log_model`.

    Raises:
        SettingError: `model` is no XGBModel, or no signature can describe the `input_example`.
        DataError: The model cannot score the `input_example`.
    """
    with _pyfunc_options(model, options) as complete:
        mlflow.pyfunc.save_model(os.fspath(path), **complete)


def load_model(uri: str | os.PathLike[str]) -> XGBModel:
    """The XGBModel itself, which can also `transform` on a cluster's GPUs.

    Args:
        uri: Any of MLflow's model URIs, such as "models:/churn/1", or a folder.

    Returns:
        The model as it was logged.

    Raises:
        ModelFileError: It is another kind of model, or is damaged.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = mlflow.artifacts.download_artifacts(os.fspath(uri), dst_path=scratch)
        flavor = mlflow.models.Model.load(folder).flavors.get(mlflow.pyfunc.FLAVOR_NAME, {})
        if flavor.get("loader_module") != __name__:
            raise ModelFileError(f"{uri} was not written by {__name__}. Use its own loader.")
        return _load_pyfunc(os.path.join(folder, flavor["data"])).get_raw_model()


@contextlib.contextmanager
def _pyfunc_options(model: XGBModel, given: Mapping[str, Any]) -> Iterator[dict[str, object]]:
    if not isinstance(model, XGBModel):
        raise SettingError(
            f"Give an XGBModel, not a {type(model).__name__}. After tuning, that is bestModel. A "
            "pipeline's other stages need Spark, so log a whole pipeline with mlflow.spark."
        )
    options = dict(given)
    if options.get("pip_requirements") is None and options.get("conda_env") is None:
        extra = options.pop("extra_pip_requirements", None) or []
        options["pip_requirements"] = [
            f"spark-gpu-bind=={__version__}",
            f"xgboost=={model.description.xgboost_version}",
            *([f"-r {extra}"] if isinstance(extra, str) else extra),
        ]
    if (example := options.get("input_example")) is not None:
        rows = example.to_pandas() if hasattr(example, "to_pandas") else _as_table(example)
        options["input_example"] = rows
        predicted = model.predict(rows)
        if options.get("signature") is None:
            options["signature"] = _signature(rows, predicted)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "xgboost")
        model.write().save(folder.as_uri())  # a bare path would lie on Spark's default file system
        yield options | {"loader_module": __name__, "data_path": str(folder)}


def _signature(rows: pd.DataFrame, predicted: pd.DataFrame) -> mlflow.models.ModelSignature:
    """MLflow only warns of types that it cannot describe, and the model then refuses all rows."""
    signature = mlflow.models.infer_signature(rows, predicted)
    zoned = any(isinstance(kind, pd.DatetimeTZDtype) for kind in rows.dtypes)
    if zoned or not signature.inputs.has_input_names():
        raise SettingError(
            "An MLflow signature cannot describe input_example: it has no type for Spark's "
            "vectors, lists of mixed types, or times with a zone. Give vectors and lists as "
            "NumPy arrays, or leave out input_example."
        )
    return signature


def _as_table(given: object) -> pd.DataFrame:
    """With no signature, MLflow's server hands over records or columns, with arrays for values."""
    if isinstance(given, list):
        return pd.DataFrame([_plain(row) if isinstance(row, dict) else row for row in given])
    if not isinstance(given, dict):
        return given
    values = _plain(given)
    return pd.DataFrame(values if all(map(is_list_like, values.values())) else [values])


def _plain(values: dict[str, object]) -> dict[str, object]:
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in values.items()}


class _PythonFunction:
    def __init__(self, model: XGBModel) -> None:
        self._model = model

    def predict(self, model_input: object) -> pd.DataFrame:
        return self._model.predict(_as_table(model_input))

    def get_raw_model(self) -> XGBModel:
        return self._model


def _load_pyfunc(path: str) -> _PythonFunction:
    """MLflow calls this by name, and logged models name this module: neither may change."""
    return _PythonFunction(XGBModel.load(Path(path).absolute().as_uri()))
