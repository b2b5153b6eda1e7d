"""What commit f7f9fab saved still opens, and predicts what it predicted then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from harness import xgboost_before
from pyspark.ml import PipelineModel
from pyspark.ml.tuning import TrainValidationSplitModel

from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.xgboost import XGBModel, XGBRegressor

from .released.make import outputs, table

RELEASED = Path(__file__).parent / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
pytestmark = pytest.mark.skipif(xgboost_before(3, 1), reason="they were saved by XGBoost 3.4")


@pytest.fixture(scope="module")
def spark(engine):
    if engine.device != "cpu":
        pytest.skip("they were saved with device='cpu'")
    return engine.spark


@pytest.fixture(scope="module")
def frame(spark):
    rows = table(spark, 8)
    return pd.DataFrame(rows.collect(), columns=rows.columns)


def assert_predicts_as(name, model, spark):
    got = outputs(model, table(spark, 8))
    assert list(got) == list(EXPECTED[name])
    for column, values in EXPECTED[name].items():
        if isinstance(values[0], str):
            assert got[column] == values
        else:
            np.testing.assert_allclose(got[column], values, atol=1e-5)
    return got


@pytest.mark.parametrize("name", ["binary", "classes", "vectors", "ranker", "adopted"])
def test_a_model_predicts_as_before_with_and_without_spark(spark, frame, name):
    model = XGBModel.load(RELEASED / name)
    transformed = assert_predicts_as(name, model, spark)
    for copies in (1, 3):  # a few rows are encoded by other code
        got = model.predict(pd.concat([frame] * copies))[:8]
        assert {column: np.stack(got[column].tolist()).tolist() for column in got} == transformed


def test_a_pipeline_and_a_tuned_model_predict_as_before(spark):
    assert_predicts_as("pipeline", PipelineModel.load(f"{RELEASED}/pipeline"), spark)
    tuned = TrainValidationSplitModel.load(f"{RELEASED}/tuned")
    assert_predicts_as("tuned", tuned, spark)
    assert [list(each.values()) for each in tuned.getEstimatorParamMaps()] == [[1], [3]]


def test_a_fit_resumes_a_checkpoint_of_format_2(spark, tmp_path):
    shutil.copytree(RELEASED / "checkpoint_2", tmp_path / "c")
    estimator = XGBRegressor.load(RELEASED / "estimator")
    estimator.setParams(checkpoint_dir=tmp_path / "c", checkpoint_interval=4)
    with pytest.raises(ModelFileError, match="made from other rows"):
        estimator.fit(table(spark, 119))
    assert len(estimator.fit(table(spark)).evals_result["train"]["rmse"]) == 6
    assert not list((tmp_path / "c").iterdir())  # a fit deletes only what it has continued


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint_of_parquet"])
def test_a_saved_estimator_resumes_a_checkpoint(spark, tmp_path, name):
    class LogRounds(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            (tmp_path / f"round-{epoch}").touch()
            return False

    shutil.copytree(RELEASED / name, tmp_path / "c")
    estimator = XGBRegressor.load(RELEASED / "estimator")
    estimator.setParams(checkpoint_dir=tmp_path / "c", checkpoint_interval=4, callbacks=LogRounds())
    rows = table(spark)
    with pytest.warns(UserWarning, match="format 1"):
        if name == "checkpoint":
            with pytest.raises(ModelFileError, match="made from other rows"):
                estimator.fit(table(spark, 119))
            schedule = xgb.callback.LearningRateScheduler([0.5] + [0.0] * 5)
            scores = estimator.fit(rows, callbacks=schedule).evals_result["train"]["rmse"]
            assert scores[1] == scores[5]  # it did not take the checkpoint's four trees
        else:
            rows.write.parquet(f"{tmp_path}/rows")
            rows = spark.read.parquet(f"{tmp_path}/rows")
        model = estimator.fit(rows)
    assert sorted(path.name for path in tmp_path.glob("round-*")) == ["round-4", "round-5"]
    assert len(model.evals_result["train"]["rmse"]) == 6
    assert not list((tmp_path / "c").iterdir())
    if xgboost_before(3, 5):  # which splits categories otherwise
        assert_predicts_as("estimator", model, spark)
