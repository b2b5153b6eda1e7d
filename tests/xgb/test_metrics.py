"""On ranks whose rows differ, every metric is the one that XGBoost gives for the whole table."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from harness import xgboost_before
from sklearn.metrics import f1_score

import spark_gpu_bind as sgb
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.xgboost import XGBClassifier, XGBRanker, XGBRegressor, library
from spark_gpu_bind.xgboost.fit import metrics

pytestmark = pytest.mark.xgboost_versions
AREAS = ["aucpr", "auc"]


def noisy(rows, classes=2, seed=0):
    random = np.random.default_rng(seed)
    x = np.sort(random.normal(size=rows)).astype("f4")
    label = np.digitize(x + random.normal(size=rows), [0.5, 1.5][: classes - 1])
    return pd.DataFrame({"x": x, "label": label, "weight": random.uniform(0, 2, rows)})


def scores_of_one_process(booster, matrix, names, custom=None, **parameters):
    booster.set_param([*parameters.items(), *(("eval_metric", name) for name in names)])
    text = booster.eval_set([(matrix, "all")], feval=custom, output_margin=False)
    pairs = (each.removeprefix("all-").split(":") for each in text.split()[1:])
    return {name: float(score) for name, score in pairs}


def last(history):
    return {name: scores[-1] for name, scores in history.items()}


def f1(chances, matrix):
    guesses = chances > 0.5 if chances.ndim == 1 else chances.argmax(1)
    weighted = {"average": "macro", "sample_weight": matrix.get_weight()}
    return "f1", f1_score(matrix.get_label(), guesses, **weighted)


@pytest.mark.parametrize(
    ("classes", "names"),
    [(2, ["error", "rmse", "mae", "mphe", "logloss", *AREAS]), (3, ["merror", *AREAS])],
)
def test_a_classifiers_metrics_are_the_tables(engine, classes, names):
    frame = noisy(900, classes)
    frame["held"] = (frame.index % 3 == 0) & (frame.index >= 600)  # the first rank has none
    halves = engine.table(frame).repartitionByRange(2, "x")
    values = {"features": "x", "weight": "weight", "validation": "held", "balance": False}
    estimator = engine.make(XGBClassifier, eval_metric=names, custom_metric=f1, **values)
    model = estimator.fit(halves)
    booster = model.get_booster()

    def scores(_):
        parts = frame[~frame.held], frame[frame.held]
        matrices = (xgb.DMatrix(rows[["x"]], rows.label, weight=rows.weight) for rows in parts)
        return [scores_of_one_process(booster, matrix, names, f1) for matrix in matrices]

    # For several classes XGBoost's GPU build asks for a GPU, which the guarded driver lacks.
    both = scores(None) if engine.device == "cpu" else sgb.run(scores, device=engine.device)[0]
    for name, expected in zip(("train", "validation"), both, strict=True):
        assert last(model.evals_result[name]) == pytest.approx(expected, abs=1e-5)


def test_a_regressors_metrics_are_the_tables(engine):
    frame = noisy(300).assign(label=lambda f: np.exp(f.x + f.label))
    names = ["rmsle", "mape", "poisson-nloglik", "gamma-nloglik", "gamma-deviance", "quantile"]
    names.append("tweedie-nloglik@1.5")
    values = {"features": "x", "weight": "weight", "eval_metric": names, "quantile_alpha": 0.3}
    estimator = engine.make(XGBRegressor, n_estimators=2, balance=False, **values)
    model = estimator.fit(engine.table(frame).repartitionByRange(3, "x"))  # two go to rank 0
    matrix = xgb.DMatrix(frame[["x"]], frame.label, weight=frame.weight)
    expected = scores_of_one_process(model.get_booster(), matrix, names, quantile_alpha=0.3)
    assert last(model.evals_result["train"]) == pytest.approx(expected, abs=1e-5)


def test_a_rankers_metrics_are_the_tables(engine):
    def queries(scores, matrix):
        return "queries", np.count_nonzero(matrix.get_group() == 30)

    frame = noisy(210).sample(frac=1, random_state=0).assign(query=np.arange(210) // 30)
    names = ["ndcg@5", "map", "pre@3", *AREAS]
    values = {"features": "x", "group": "query", "eval_metric": names, "custom_metric": queries}
    model = engine.make(XGBRanker, n_estimators=2, **values).fit(engine.table(frame))
    matrix = xgb.DMatrix(frame[["x"]], frame.label, qid=frame["query"])
    expected = scores_of_one_process(model.get_booster(), matrix, names) | {"queries": 7}
    assert last(model.evals_result["train"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["binary", "fractions", "classes", "labels", "thinned"])
@pytest.mark.parametrize("seed", range(3))
def test_areas_are_computed_as_xgboost_does(kind, seed, monkeypatch):
    if kind == "labels" and xgboost_before(3, 4):
        pytest.skip("XGBoost has no areas for several labels")
    frame = noisy(3000, 3 if kind == "classes" else 2, seed)
    other = {"fractions": frame.label * 0.8 + 0.1, "labels": np.c_[frame.label, frame.x < -1]}
    matrix = xgb.DMatrix(frame[["x"]], other.get(kind, frame.label), weight=frame.weight)
    many = {"objective": "multi:softprob", "num_class": 3} if kind == "classes" else {}
    common = {"objective": "binary:logistic", "disable_default_eval_metric": True, "nthread": 1}
    booster = xgb.train(common | many, matrix, 4**seed)
    if kind == "thinned":
        monkeypatch.setattr(metrics, "_MOST_THRESHOLDS", 100)
    expected = scores_of_one_process(booster, matrix, AREAS)
    got = metrics._areas(booster, matrix, NumpyFormat(CPU))
    assert got == pytest.approx(expected, abs=1 / 200 if kind == "thinned" else 1e-5)


def test_areas_are_computed_on_the_ranks_device(engine):
    """A fit needs two ranks for that, and one GPU gives it only one."""
    if engine.device == "cpu":
        pytest.skip("the other tests compute them with NumPy")

    def compare(context):
        for classes, weighted in [(2, False), (2, True), (3, True)]:
            frame = noisy(300_000, classes)
            matrix = xgb.DMatrix(
                frame[["x"]], frame.label, weight=frame.weight if weighted else None
            )
            many = {"objective": "multi:softprob", "num_class": 3} if classes == 3 else {}
            values = {"objective": "binary:logistic", "device": str(context.device)} | many
            booster = xgb.train(values | {"disable_default_eval_metric": True}, matrix, 3)
            got = metrics._areas(booster, matrix, library.array_format(context.device))
            yield got, scores_of_one_process(booster, matrix, AREAS)

    [pairs] = sgb.run(lambda context: list(compare(context)), device=engine.device)
    for got, expected in pairs:
        assert got == pytest.approx(expected, abs=1e-4)
