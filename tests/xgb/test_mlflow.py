"""MLflow with a model of the installed XGBoost. test_serving.py has the rest, from XGBoost 3.1."""

import pandas as pd
import pytest

from spark_gpu_bind.xgboost import XGBModel


@pytest.mark.lowest
def test_a_logged_model_predicts_as_its_booster(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(name, (tmp_path / "store").as_uri())
    import mlflow
    import xgboost

    from spark_gpu_bind.xgboost.mlflow import log_model

    rows = pd.DataFrame({"age": [1.0, 2.0, 30.0, 40.0]})
    booster = xgboost.train({}, matrix := xgboost.DMatrix(rows, [0, 0, 5, 5]), 3)
    with mlflow.start_run():
        logged = log_model(XGBModel.from_booster(booster), input_example=rows)
    served = mlflow.pyfunc.load_model(logged.model_uri)
    assert served.predict(rows).prediction.tolist() == pytest.approx(booster.predict(matrix))
