import gc
import os

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from harness import CONNECTED, local_ports, xgboost_before
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from regression import XY, plane, predicted
from scipy.sparse import random as sparse_random
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss, ndcg_score

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel, XGBRanker, XGBRegressor
from spark_gpu_bind.xgboost.fit.rounds import best_round


def plain(model, matrix, **options):
    return model.get_booster().inplace_predict(matrix, **options)


def test_ranks_are_as_accurate_as_one_process_and_predict_as_plain_xgboost(engine):
    pixels, digits = load_digits(n_class=4, return_X_y=True)
    frame = pd.DataFrame(pixels).add_prefix("p").assign(label=digits).sample(frac=1, random_state=0)
    train, test = frame[:500], frame[500:]
    model = engine.make(XGBClassifier).fit(engine.table(train).repartition(3))
    # XGBoost 3.4's multi-class metrics fail where a driver is installed and its GPUs are hidden.
    alone = xgb.XGBClassifier(n_estimators=8, n_jobs=1, disable_default_eval_metric=True)
    alone.fit(train.values[:, :64], train.label)

    scored = model.transform(engine.table(test)).toPandas()
    accuracy = (scored.prediction.values == test.label).mean()
    assert accuracy > max(0.9, alone.score(test.values[:, :64], test.label) - 0.02)
    probabilities = list(map(list, scored.probability))
    np.testing.assert_allclose(probabilities, plain(model, test.values[:, :64]), atol=1e-6)
    # The loss is that of every row, and so of every rank's.
    loss = log_loss(train.label, plain(model, train.values[:, :64]))
    assert model.evals_result["train"]["mlogloss"][7:] == pytest.approx([loss], rel=1e-3)


@pytest.mark.xgboost_versions
@pytest.mark.lowest
def test_strings_are_native_categories_and_unseen_ones_are_missing(engine):
    random = np.random.default_rng(0)
    city = random.choice(list("abcdefgh"), 800)
    frame = pd.DataFrame({"city": city, "label": np.where(np.isin(city, list("bdg")), "yes", "no")})
    one_split = {"max_depth": 1, "n_estimators": 1, "max_cat_to_onehot": 1}
    estimator = engine.make(XGBClassifier, balance=False, **one_split)
    model = estimator.fit(engine.table(frame))

    # One split can separate these only if it is categorical.
    assert list(predicted(model, engine.table(frame))) == list(frame.label)
    strangers = engine.spark.createDataFrame([("a",), ("zzz",), (None,)], "city string")
    expected = plain(model, np.array([[0], [np.nan], [np.nan]]))
    np.testing.assert_allclose(predicted(model, strangers, "probability")[:, 1], expected, 1e-6)


@pytest.mark.xgboost_versions
def test_wide_sparse_vectors_stay_sparse_and_predict_like_dense_ones(engine):
    matrix = sparse_random(300, 20_000, 0.001, "lil", np.float32, np.random.default_rng(0))
    matrix[::2, 7] = 1
    matrix = matrix.tocsr()
    vectors = [Vectors.sparse(20_000, row.indices, row.data) for row in matrix]
    rows = [(vector, float(vector[7])) for vector in vectors]
    table = engine.spark.createDataFrame(rows, ["features", "label"]).coalesce(1)
    model = engine.make(XGBRegressor, max_depth=2, max_bin=8, balance=False).fit(table)

    assert model.description.features[0].zero_is_missing
    scores = predicted(model, table)
    np.testing.assert_allclose(scores, plain(model, matrix), atol=1e-6)
    assert np.abs(scores - [label for _, label in rows]).max() < 0.1
    dense = [(Vectors.dense(vector.toArray()),) for vector in vectors[:6]]
    same = predicted(model, engine.spark.createDataFrame(dense, ["features"]))
    np.testing.assert_array_equal(same, scores[:6])


@pytest.mark.xgboost_versions
def test_ranking_keeps_queries_whole_though_a_rank_gets_none(engine, tmp_path):
    frame = plane(800).assign(query=lambda f: [f"q{n % 40}" for n in range(len(f))], weight=2.0)
    frame["label"] = np.digitize(frame.label, [-1, 0, 1, 2])
    table = engine.table(frame).repartition(3).where(F.pmod(F.xxhash64("query"), F.lit(2)) == 0)

    def record_groups(_, matrix):
        np.save(tmp_path / f"{xgb.collective.get_rank()}.npy", matrix.get_group())
        return "nothing", 0.0

    ranker = engine.make(XGBRanker, group="query", weight="weight", custom_metric=record_groups)
    model = ranker.fit(table)

    sizes = np.load(tmp_path / "0.npy")  # of all the ranks' queries
    assert list(sizes) == [20] * table.select("query").distinct().count()
    scores = predicted(model, engine.table(frame))
    np.testing.assert_allclose(scores, plain(model, frame[XY].values), atol=1e-6)
    assert ndcg_score(frame.label.values.reshape(20, 40).T, scores.reshape(20, 40).T) > 0.95


def test_early_stopping_keeps_the_best_round(engine):
    train, held_out = plane(200), plane(200, seed=1)
    estimator = engine.make(
        XGBRegressor, n_estimators=200, early_stopping_rounds=3, eta=0.5, balance=False
    )
    # One rank has no training rows, and the other no validation rows.
    model = estimator.fit(engine.table(train), validation=engine.table(held_out))

    scores = model.evals_result["validation"]["rmse"]
    assert model.best_iteration == np.argmin(scores) == len(scores) - 4
    assert model.get_booster().num_boosted_rounds() == model.best_iteration + 1
    error = np.sqrt(np.mean((predicted(model, engine.table(held_out)) - held_out.label) ** 2))
    assert error == pytest.approx(min(scores), rel=1e-4)


def test_xgboosts_own_early_stopping_callback_cuts_the_model_too(engine):
    values = {"n_estimators": 200, "eta": 0.5, "workers": 1, "eval_metric": ("mae", "rmse")}
    estimator = engine.make(XGBRegressor, callbacks=xgb.callback.EarlyStopping(rounds=3), **values)
    model = estimator.fit(engine.table(plane(200)), validation=engine.table(plane(200, seed=1)))
    best = np.argmin(model.evals_result["validation"]["rmse"])
    assert model.best_iteration == best == model.description.rounds - 1
    assert len(model.evals_result["validation"]["rmse"]) == best + 4


def test_a_metrics_direction_is_guessed_as_xgboost_does():
    names = ("auc_score", "ndcg@5-", "map", "mape", "rmse")
    assert [best_round(name, [0.1, 0.9], None) for name in names] == [1, 1, 1, 0, 0]


@pytest.mark.skipif(xgboost_before(3, 0), reason="needs XGBoost 3.0")
@pytest.mark.xgboost_versions
def test_external_memory_and_spilling_train_as_plain_xgboost(engine):
    class SeesExternalMemory(xgb.callback.TrainingCallback):
        def before_training(self, model):
            assert xgb.ExtMemQuantileDMatrix in map(type, gc.get_objects())
            return model

    frame, held_out = plane(3000), plane(seed=1)
    values = {"external_memory": True, "memory_budget": 1, "callbacks": SeesExternalMemory()}
    estimator = engine.make(XGBRegressor, balance=False, **values)
    model = estimator.fit(engine.table(frame), validation=engine.table(held_out).repartition(2))
    alone = xgb.train({"nthread": 1}, xgb.DMatrix(frame[XY], frame.label), 8)
    error = np.sqrt(np.mean((alone.inplace_predict(held_out[XY]) - held_out.label) ** 2))
    assert model.evals_result["validation"]["rmse"][-1] == pytest.approx(error, rel=0.02)


def test_weights_margins_contributions_and_leaves(engine):
    frame = plane().assign(weight=lambda f: (f.x > 0) * 5.0 + 0.1, prior=lambda f: f.y)
    values = {"weight": "weight", "base_margin": "prior", "workers": 1, "max_bin": 1024}
    model = engine.make(XGBRegressor, contributions_col="shap", leaf_col="leaf", **values).fit(
        table := engine.table(frame)
    )
    matrix = xgb.DMatrix(
        frame[XY].values, frame.label, weight=frame.weight, base_margin=frame.prior
    )
    alone = {"evals": [(matrix, "t")], "evals_result": (log := {}), "verbose_eval": False}
    xgb.train({"max_bin": 1024, "nthread": 1}, matrix, 8, **alone)

    booster = model.get_booster()
    scored = model.transform(table).toPandas()
    np.testing.assert_allclose(scored.prediction, booster.predict(matrix), atol=1e-5)
    assert model.evals_result["train"]["rmse"] == pytest.approx(log["t"]["rmse"], rel=0.03)
    shap = booster.predict(matrix, pred_contribs=True)
    np.testing.assert_allclose(np.stack(scored.shap), shap, atol=1e-4)
    leaves = booster.predict(matrix, pred_leaf=True)
    np.testing.assert_array_equal(np.stack(scored.leaf), leaves)
    gains = booster.get_score(importance_type="gain")
    assert model.feature_importances() == pytest.approx({"x": gains["x"], "y": gains["y"]})


@pytest.mark.parametrize(
    ("estimator", "values"),
    [
        (XGBRegressor, {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}),
        (XGBRegressor, {"label": ["label", "high"]}),
        (XGBClassifier, {"label": ["high", "right"]}),
    ],
)
def test_several_outputs_come_back_as_an_array(engine, estimator, values):
    frame = plane().assign(high=lambda f: f.y > 0, right=lambda f: f.x > 0)
    model = engine.make(estimator, features=XY, workers=1, **values).fit(engine.table(frame))
    expected = plain(model, frame[XY].values)
    assert expected.shape == (600, 2)
    expected = expected > 0.5 if estimator is XGBClassifier else expected
    np.testing.assert_allclose(predicted(model, engine.table(frame)), expected, atol=1e-6)


def test_custom_objective_callback_and_continued_training(engine):
    def squared_error(predictions, matrix):
        return predictions - matrix.get_label() - 1, np.ones_like(predictions)

    class StopAtFive(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return epoch == 4

    table, common = engine.table(plane()), {"base_score": 0.0, "workers": 1}
    first = engine.make(XGBRegressor, obj=squared_error, callbacks=[StopAtFive()], **common).fit(
        table
    )
    shifted = table.withColumn("label", F.col("label") + 1)  # what the custom objective aims at
    continued = engine.make(XGBRegressor, xgb_model=first, n_estimators=3, **common).fit(shifted)
    straight = engine.make(XGBRegressor, **common).fit(shifted)

    assert (first.description.rounds, continued.description.rounds) == (5, 8)
    np.testing.assert_allclose(*(plain(m, plane()[XY]) for m in (continued, straight)), atol=1e-4)


def test_continuing_keeps_the_models_margin_and_missing_value(engine):
    frame = plane().assign(prior=100.0, label=lambda f: f.label + 100)
    table, common = engine.table(frame), {"features": XY, "workers": 1}
    first = engine.make(XGBRegressor, base_margin="prior", missing=-9, **common).fit(table)
    continued = engine.make(XGBRegressor, xgb_model=first, **common).fit(table)
    assert np.abs(predicted(continued, table) - frame.label).mean() < 1
    assert (continued.getBaseMargin(), continued.description.missing) == ("prior", -9)
    with pytest.raises(SettingError, match="trained with -9"):
        engine.make(XGBRegressor, xgb_model=first, missing=0, **common).fit(table)


@pytest.mark.xgboost_versions
def test_continuing_keeps_an_adopted_models_objective_and_categories(engine):
    frame = plane().assign(kind=pd.Categorical(list("bca") * 200, list("cab")))
    frame["label"] = np.exp(frame.x) + (frame.kind == "a") * 5
    rows = frame[["x", "kind"]]
    trained = xgb.XGBRegressor(objective="count:poisson", enable_categorical=True, n_estimators=30)
    base = XGBModel.from_booster(trained.fit(rows, frame.label), categories={"kind": list("cab")})
    table = engine.table(frame.astype({"kind": str}))
    model = engine.make(XGBRegressor, xgb_model=base, n_estimators=2, workers=1).fit(table)
    assert "poisson-nloglik" in model.evals_result["train"]
    errors = [
        np.abs(p - frame.label).mean() for p in (predicted(model, table), trained.predict(rows))
    ]
    assert errors[0] < errors[1]


def test_constraints_take_column_names(engine):
    values = {"monotone_constraints": {"X": -1}}
    model = engine.make(XGBRegressor, workers=1, **values).fit(engine.table(plane()))
    along_x = np.column_stack([np.linspace(-2, 2, 50), np.zeros(50)])
    assert (np.diff(plain(model, along_x)) <= 0).all()
    model = engine.make(XGBRegressor, workers=1, interaction_constraints=[["X"], [1]]).fit(
        engine.table(plane())
    )
    trees = model.get_booster().trees_to_dataframe().query("Feature != 'Leaf'")
    assert set(trees.Feature) == set(XY)
    assert set(trees.groupby("Tree").Feature.nunique()) == {1}


@pytest.mark.xgboost_versions
def test_ranks_connect_to_each_other_on_the_given_ports(engine, tmp_path):
    if engine.workers == 1:
        pytest.skip("one rank opens no communicator")

    def record_ports(_, matrix):
        for port in local_ports(os.getpid(), CONNECTED):
            (tmp_path / str(port)).touch()
        return "nothing", 0.0

    network = sgb.Network(ports="25100-25119")
    estimator = engine.make(XGBRegressor, network=network, custom_metric=record_ports)
    if xgboost_before(3, 3):
        with pytest.raises(sgb.GpuBindError, match="Upgrade"):
            estimator.fit(engine.table(plane()))
    else:
        estimator.fit(engine.table(plane()))
        assert set(map(int, os.listdir(tmp_path))) & set(network.ports)


@pytest.mark.xgboost_versions
@pytest.mark.parametrize(("label", "most_workers"), [(["lower", "upper"], 2), ("lower", 1)])
def test_censored_survival_times_train_as_in_plain_xgboost(engine, label, most_workers):
    frame = plane(200).round(1).assign(lower=lambda f: np.exp(f.label / 2))
    frame["upper"] = frame.lower * np.resize([1, 2, np.inf], 200)
    frame.loc[1::6, "lower"] *= label == "lower"  # censored on the left
    values = {"objective": "survival:aft", "max_depth": 3}
    estimator = engine.make(XGBRegressor, features=XY, label=label, balance=False, **values)
    model = estimator.fit(table := engine.table(frame), workers=min(engine.workers, most_workers))

    upper = frame.lower if label == "lower" else frame.upper
    matrix = xgb.DMatrix(frame[XY].values, label_lower_bound=frame.lower, label_upper_bound=upper)
    alone = xgb.train(values | {"nthread": 1}, matrix, 8)
    np.testing.assert_allclose(predicted(model, table), alone.predict(matrix), rtol=1e-4)


def test_what_needs_all_rows_on_one_rank_is_refused_before_any_job(engine):
    frame = plane().assign(label=lambda f: np.exp(f.label))
    unreadable = engine.table(frame).where(F.raise_error("a job ran").isNull())
    cox = xgb.train({"objective": "survival:cox"}, xgb.DMatrix(frame[XY], frame.label), 1)
    for values in (
        {"objective": " Survival:Cox", "disable_default_eval_metric": True},
        {"xgb_model": cox},
        {"eval_metric": ["rmse", "cox-nloglik"]},
        {"eval_metric": "ams@0.15"},
        {"eval_metric": "ndcg@5-"},
        {"objective": "rank:pairwise"},
    ):
        with pytest.raises(SettingError, match="Pass workers=1"):
            engine.make(XGBRegressor, workers=2, **values).fit(unreadable)
    with pytest.raises(SettingError, match="Pass workers=1"):
        engine.make(XGBRanker, workers=2, group="x", lambdarank_unbiased=True).fit(unreadable)
    alone = engine.make(XGBRegressor, workers=1, objective="survival:cox", eval_metric="mape")
    assert list(alone.fit(engine.table(frame)).evals_result["train"]) == ["mape"]


def test_negative_zero_is_zero_in_labels_and_groups(engine):
    rows = [(float(n % 3 == 2), [-0.0, 0.0, 1.0][n % 3]) for n in range(60)]
    table = engine.spark.createDataFrame(rows, "x double, label double").coalesce(1)
    model = engine.make(XGBClassifier, workers=1).fit(table)
    assert str(model.classes) == "[0.0, 1.0]"
    assert list(predicted(model, table)) == [x for x, _ in rows]

    def largest_query(_, matrix):
        assert set(np.diff(matrix.get_uint_info("group_ptr"))) <= {0, 20, 40}
        return "largest", float(np.diff(matrix.get_uint_info("group_ptr")).max(initial=0))

    ranker = engine.make(XGBRanker, label="x", features="f", group="label", workers=1)
    ranked = ranker.fit(table.withColumn("f", F.lit(1)), custom_metric=largest_query)
    assert ranked.evals_result["train"]["largest"][0] == 40


def test_the_input_is_evaluated_once(engine):
    calls = engine.spark.sparkContext.accumulator(0)

    def counted(row):
        calls.add(1)
        return "ab"[row % 2], "ny"[row % 2]

    rows = engine.spark.sparkContext.range(50, numSlices=2).map(counted)
    table = engine.spark.createDataFrame(rows, "kind string, label string")
    assert engine.make(XGBClassifier, workers=1).fit(table).classes == ["n", "y"]
    assert calls.value == 50


def test_a_label_with_one_value_is_named(engine):
    table = engine.spark.createDataFrame([(1.0, "a"), (2.0, "a")], ["x", "label"]).coalesce(1)
    with pytest.raises(DataError, match="only the value 'a'"):
        engine.make(XGBClassifier, workers=1).fit(table)


def test_an_infinite_value_on_one_rank_is_traced_to_its_column(engine):
    table = engine.spark.createDataFrame([(1.0, 1.0, 1.0), (1.0, 1e300, 1.0)], ["y", "z", "label"])
    with pytest.raises(DataError, match="'z' has values that are infinite, or too large"):
        engine.make(XGBRegressor).fit(table.coalesce(1))
