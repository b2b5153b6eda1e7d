"""Fits on two GPUs, over NCCL. They are skipped on a host that has only one."""

import contextlib
import gc
import json
import os
import signal

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from regression import XY, predicted
from scipy.sparse import random as sparse_random
from sklearn.metrics import ndcg_score

from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.testing import embedded_cluster
from spark_gpu_bind.xgboost import XGBClassifier, XGBRanker, XGBRegressor

pytestmark = pytest.mark.hardware
DEVICE = "cuda"
ROUNDS = 8


@contextlib.contextmanager
def two_rank_cluster():
    cards = read_inventory().cards
    if len(cards) < 2:
        pytest.skip("needs two GPUs")
    with embedded_cluster([str(card.index) for card in cards[:2]], memory_mb=4096) as spark:
        yield spark


@pytest.fixture(scope="module")
def spark():
    with two_rank_cluster() as spark:
        yield spark


def grid(rows=4000, seed=0):
    """Fewer distinct values than bins, so that the trees do not depend on who holds which rows."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(-20, 20, (rows, 2)) / 8, columns=XY)
    return frame.assign(label=frame.x * 2 - frame.y**2 + random.normal(size=rows))


def fit(kind, table, workers=2, callbacks=(), **values):
    device = DEVICE

    class RequireGang(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            used = json.loads(model.save_config())["learner"]["generic_param"]["device"]
            assert used.startswith(device) and xgb.collective.get_world_size() == workers
            return False

    defaults = {"n_estimators": ROUNDS, "max_depth": 4, "progress": False, "timeout": 120}
    values = defaults | values | {"callbacks": [RequireGang(), *callbacks]}
    return kind(device=device, workers=workers, **values).fit(table)


def assert_as_plain_xgboost(model, table, rows, labels, column="prediction", **parameters):
    """A rank whose rows were lost, or counted twice, would change every leaf."""
    matrix = xgb.DMatrix(rows, labels, enable_categorical=True)
    quiet = {"max_depth": 4, "nthread": 1, "disable_default_eval_metric": True}
    alone = xgb.train(quiet | parameters, matrix, ROUNDS)
    np.testing.assert_allclose(predicted(model, table, column), alone.predict(matrix), atol=2e-3)


@pytest.mark.parametrize("one_rank_empty", [False, True])
def test_dense_rows(spark, one_rank_empty):
    table = spark.createDataFrame(frame := grid()).coalesce(1)
    model = fit(XGBRegressor, table, balance=not one_rank_empty)
    assert_as_plain_xgboost(model, table, frame[XY], frame.label)


def test_sparse_vectors(spark):
    random = np.random.default_rng(0)
    matrix = sparse_random(600, 2000, 0.002, "lil", np.float32, random, data_rvs=np.ones)
    matrix[::2, 7], matrix[::3, 1500] = 1, 2
    matrix = matrix.tocsr()
    labels = matrix[:, 7].toarray().ravel() - matrix[:, 1500].toarray().ravel()
    vectors = [Vectors.sparse(2000, row.indices, row.data) for row in matrix]
    rows = zip(vectors, labels.tolist(), strict=True)
    table = spark.createDataFrame(rows, ["features", "label"]).coalesce(1)
    model = fit(XGBRegressor, table)
    assert model.description.features[0].zero_is_missing
    assert_as_plain_xgboost(model, table, matrix, labels)


def test_categories_and_classes_that_only_one_rank_holds(spark):
    frame = grid().assign(city=np.repeat(list("abcdefgh"), 500))
    score = frame.label + 3 * frame.city.isin(list("bdg"))
    frame["label"] = np.where(frame.city == "h", "rare", np.where(score > 0, "yes", "no"))
    halves = [spark.createDataFrame(half).coalesce(1) for half in (frame[:2000], frame[2000:])]
    table = halves[0].union(halves[1])
    model = fit(XGBClassifier, table, balance=False)
    alone = fit(XGBClassifier, table, workers=1)
    assert (model.classes, model.categories["city"]) == (["no", "rare", "yes"], list("abcdefgh"))
    chances = [predicted(each, table, "probability") for each in (model, alone)]
    np.testing.assert_allclose(*chances, atol=2e-3)


@pytest.mark.parametrize("one_rank_empty", [False, True])
def test_ranking(spark, one_rank_empty):
    frame = grid().assign(query=np.arange(4000) // 20)
    frame["label"] = np.digitize(frame.label, [-4, -2, 0, 2])
    table = everything = spark.createDataFrame(frame).coalesce(1)
    if one_rank_empty:
        table = table.where(F.pmod(F.xxhash64("query"), F.lit(2)) == 0)
    models = [fit(XGBRanker, table, workers, group="query") for workers in (2, 1)]
    scores = [predicted(model, everything).reshape(-1, 20) for model in models]
    both, alone = (ndcg_score(frame.label.values.reshape(-1, 20), each) for each in scores)
    assert both == pytest.approx(alone, abs=0.005) and both > 0.95
    reported = [model.evals_result["train"].popitem()[1] for model in models]
    np.testing.assert_allclose(*reported, atol=0.01)


def test_early_stopping(spark):
    table, held_out = (spark.createDataFrame(grid(400, seed)).coalesce(1) for seed in (0, 1))
    values = {"validation": held_out, "n_estimators": 200, "early_stopping_rounds": 3}
    both, alone = (fit(XGBRegressor, table, workers, **values) for workers in (2, 1))
    scores = both.evals_result["validation"]["rmse"]
    assert both.best_iteration == np.argmin(scores) == len(scores) - 4
    assert min(scores) == pytest.approx(min(alone.evals_result["validation"]["rmse"]), rel=0.01)


def test_external_memory(spark):
    class SeesExternalMemory(xgb.callback.TrainingCallback):
        def before_training(self, model):
            assert xgb.ExtMemQuantileDMatrix in map(type, gc.get_objects())
            return model

    table = spark.createDataFrame(frame := grid()).coalesce(1)
    values = {"external_memory": True, "callbacks": SeesExternalMemory()}
    model = fit(XGBRegressor, table, **values)
    assert_as_plain_xgboost(model, table, frame[XY], frame.label)
    with pytest.raises(GpuBindError, match="has no training rows"):
        fit(XGBRegressor, table, balance=False, **values)


def test_a_killed_rank_resumes_from_the_checkpoint(spark, tmp_path):
    class KillOnce(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if xgb.collective.get_rank() == 1:
                with open(tmp_path / "rounds", "a") as log:
                    print(epoch + 1, file=log)
                if len((tmp_path / "rounds").read_text().split()) == 6:
                    os.kill(os.getpid(), signal.SIGKILL)
            return False

    table = spark.createDataFrame(frame := grid()).coalesce(1)
    values = {"checkpoint_dir": tmp_path / "c", "checkpoint_interval": 4}
    with pytest.warns(UserWarning, match="Resuming from the last checkpoint"):
        model = fit(XGBRegressor, table, callbacks=[KillOnce()], **values)
    assert (tmp_path / "rounds").read_text().split() == list("1234565678")
    assert_as_plain_xgboost(model, table, frame[XY], frame.label)
