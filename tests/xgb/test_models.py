import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from harness import xgboost_before
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import OneVsRest, OneVsRestModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import SQLTransformer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import (
    CrossValidator,
    ParamGridBuilder,
    TrainValidationSplit,
    TrainValidationSplitModel,
)

from spark_gpu_bind import scoring_counts
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.storage.folder import Folder
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel

from .test_booster import refusal_allowed

FORMAT_1 = Path(__file__).parent / "saved_format_1"


def churn(rows=240):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": random.uniform(20, 70, rows), "plan": random.choice(list("abc"), rows)}
    )
    return frame.assign(label=np.where((frame.age > 45) ^ (frame.plan == "b"), "yes", "no"))


def chances(model, table, **values):
    return [row.probability[1] for row in model.transform(table, **values).collect()]


@pytest.fixture(scope="module")
def table(engine):
    return engine.table(churn())


@pytest.fixture(scope="module")
def model(engine, table):
    return engine.make(XGBClassifier, workers=1).fit(table)


def test_cross_validation_tunes_xgboost_parameters_on_string_labels(engine, table):
    estimator = engine.make(XGBClassifier, workers=1)
    grid = ParamGridBuilder().addGrid(estimator.max_depth, [1, 4]).build()
    evaluator = BinaryClassificationEvaluator(labelCol="labelIndex")
    tuned = CrossValidator(
        estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, seed=1
    ).fit(table)
    assert tuned.avgMetrics[1] > max(0.95, tuned.avgMetrics[0])
    accuracy = MulticlassClassificationEvaluator(
        labelCol="labelIndex", predictionCol="predictionIndex"
    )
    assert accuracy.evaluate(tuned.transform(table)) > 0.95


def test_pipelines_fit_save_and_load(engine, table, tmp_path):
    doubled = SQLTransformer(statement="SELECT age * 2 AS age, plan, label FROM __THIS__")
    Pipeline(stages=[doubled, engine.make(XGBClassifier, workers=1, eta=0.4)]).save(f"{tmp_path}/p")
    pipeline = Pipeline.load(f"{tmp_path}/p")
    assert pipeline.getStages()[1].getOrDefault("learning_rate") == 0.4
    fitted = pipeline.fit(table)
    fitted.save(f"{tmp_path}/m")
    assert chances(PipelineModel.load(f"{tmp_path}/m"), table) == chances(fitted, table)


def test_a_saved_model_is_plain_xgboost_and_json(model, table, tmp_path):
    model.save((tmp_path / "m").as_uri())
    loaded = XGBModel.load(tmp_path / "m")
    assert loaded.saved_booster == model.saved_booster
    assert (loaded.classes, loaded.evals_result) == (["no", "yes"], model.evals_result)
    assert b"cuda" not in (tmp_path / "m/model.ubj").read_bytes()

    plans = json.loads((tmp_path / "m/model.json").read_text())["features"][1]["categories"]
    matrix = np.column_stack([churn().age, churn().plan.map(plans.index)])
    alone = xgb.Booster(model_file=tmp_path / "m/model.ubj").inplace_predict(matrix)
    np.testing.assert_allclose(chances(loaded, table), alone, atol=1e-6)


@pytest.mark.versions
def test_a_model_is_saved_through_any_hadoop_file_system(engine, model, tmp_path):
    mount = "fs.viewfs.mounttable.mounts.link./models"  # a scheme that only Hadoop can reach
    engine.spark.conf.set(mount, tmp_path.as_uri())
    for _ in range(2):
        model.write().overwrite().save("viewfs://mounts/models/m")
    assert XGBModel.load("viewfs://mounts/models/m").saved_booster == model.saved_booster
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.xgboost_versions
def test_a_model_of_format_1_opens_whole(engine):
    loaded = XGBModel.load(FORMAT_1)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    table = engine.spark.createDataFrame(expected["rows"], "age double, plan string")
    if xgboost_before(3, 1):  # it would misread the base score
        with pytest.raises(Exception, match=r"needs XGBoost 3\.1 or newer"):
            chances(loaded, table, device=engine.device)
        return
    assert chances(loaded, table, device=engine.device) == pytest.approx(expected["yes"], abs=1e-6)
    assert loaded.classes == ["no", "yes"]
    assert len(loaded.evals_result["train"]["logloss"]) == 4
    assert list(loaded.feature_importances()) == ["age", "plan"]


def test_a_model_knows_and_saves_what_it_was_trained_with(engine, table, tmp_path):
    def nothing(*_):
        return "nothing", 0.0

    estimator = engine.make(XGBClassifier, workers=1, validation=table, custom_metric=nothing)
    tuned = TrainValidationSplit(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.max_depth, [3]).build(),
        evaluator=BinaryClassificationEvaluator(labelCol="labelIndex"),
    ).fit(table)
    with pytest.warns(UserWarning, match="saved without its validation and custom_metric"):
        tuned.save(f"{tmp_path}/m")
    loaded = TrainValidationSplitModel.load(f"{tmp_path}/m")
    for best in (tuned.bestModel, loaded.bestModel):
        assert (best.getOrDefault("max_depth"), best.getNEstimators()) == (3, 8)
        assert (best.getMaxCategories(), best.isSet("max_categories")) == (10_000, False)
        assert (best.getFeaturesCol(), best.getLabelCol()) == (["age", "plan"], "label")
    assert chances(loaded, table) == chances(tuned, table)
    with pytest.raises(SettingError, match="saved without its validation and custom_metric"):
        loaded.getEstimator().fit(table)
    refitted = loaded.getEstimator().fit(table, validation=table, custom_metric=None)
    assert list(refitted.evals_result["validation"]) == ["logloss"]


@pytest.mark.versions
def test_one_vs_rest_fits_at_once_with_weights_and_one_checkpoint_dir(engine, tmp_path):
    rows = [(Vectors.dense(n % 3), float(n % 3), 1.0) for n in range(60)]
    rows += [(Vectors.dense(0), 1.0, 0.0)] * 60  # the majority, if weights were ignored
    table = engine.spark.createDataFrame(rows, ["v", "kind", "w"]).coalesce(1)
    values = {"workers": 1, "checkpoint_dir": tmp_path / "c", "checkpoint_interval": 1}
    classifier = engine.make(XGBClassifier, n_estimators=2, **values)
    columns = {"featuresCol": "v", "labelCol": "kind", "weightCol": "w"}
    at_once = 2 if engine.device == "cpu" else 1
    fitted = OneVsRest(classifier=classifier, parallelism=at_once, **columns).fit(table)
    fitted.save(f"{tmp_path}/m")
    scored = OneVsRestModel.load(f"{tmp_path}/m").transform(table.limit(3))
    assert [row.prediction for row in scored.collect()] == [0, 1, 2]
    assert not list((tmp_path / "c").iterdir())


def test_a_transform_is_counted(model, table):
    rows = len(model.transform(table).collect())
    counts = scoring_counts(table.sparkSession)[-1]
    assert counts.scorer.startswith("xgboost-") and (counts.rows, counts.errors) == (rows, 0)
    assert min(counts.batches, counts.preparing_seconds, counts.model_seconds) > 0


def test_a_model_is_pickled_and_copied_after_a_transform(model, table):
    expected = chances(model, table)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert chances(twin, table) == expected
        assert twin.getNEstimators() == 8


@pytest.mark.xgboost_versions
def test_the_booster_has_names_and_the_model_gives_the_codes(engine):
    frame = churn().rename(columns={"age": "age[<]"})
    table = engine.table(frame).selectExpr("*", "array(1.0, 2.0) pair")
    model = engine.make(XGBClassifier, workers=1).fit(table)
    booster = model.get_booster()
    assert booster.feature_names == ["age(_)", "plan", "pair(0)", "pair(1)"]
    assert set(booster.get_score()) == {"age(_)", "plan"}
    plans = pd.Categorical(frame.plan, model.categories["plan"])
    rows = pd.DataFrame(dict(zip(booster.feature_names, [churn().age, plans, 1, 2], strict=True)))
    expected = chances(model, table)
    np.testing.assert_allclose(booster.inplace_predict(rows), expected, atol=1e-6)
    some = rows[plans != "a"].assign(plan=lambda f: f.plan.astype(str).astype("category"))
    with refusal_allowed():
        got = booster.inplace_predict(some)
        np.testing.assert_allclose(got, np.take(expected, some.index), atol=1e-6)
    unnamed = xgb.DMatrix(rows.assign(plan=plans.codes).values)
    np.testing.assert_allclose(booster.predict(unnamed), expected, atol=1e-6)
    with pytest.raises(ValueError, match="feature_names mismatch"):
        booster.inplace_predict(rows[rows.columns[::-1]])


@pytest.mark.versions
def test_a_path_means_the_same_with_and_without_spark(model, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the JVM stays where it was
    uri = (tmp_path / "a b%").as_uri()
    for given, folder in {"run-08:00:00": "run-08:00:00", uri: "a b%"}.items():
        model.save(given)
        assert (tmp_path / folder / "model.ubj").read_bytes() == model.saved_booster
        assert Folder(given, None, ["model.ubj"]).read(dict) == {"model.ubj": model.saved_booster}
    # Spark does not decode a URI, and a pipeline's stages must lie with the rest of it.
    PipelineModel([model]).save(uri := (tmp_path / "c d").as_uri())
    assert PipelineModel.load(uri).stages[0].saved_booster == model.saved_booster


@pytest.mark.xgboost_versions
def test_a_scikit_learn_model_with_categories_is_adopted(engine, table):
    frame = churn().astype({"plan": pd.CategoricalDtype(list("cab"))})
    rows = frame[["age", "plan"]]
    trained = xgb.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)
    trained.fit(rows, frame.label == "yes")
    stores_categories = hasattr(trained.get_booster(), "get_categories")
    categories = None if stores_categories else {"plan": list("cab")}
    model = XGBModel.from_booster(
        trained, categories=categories, classes=["no", "yes"], device=engine.device
    )
    np.testing.assert_allclose(chances(model, table), trained.predict_proba(rows)[:, 1], atol=1e-6)
    with pytest.raises(DataError, match="in that order"):
        XGBModel.from_booster(trained, ["PLAN", "age"])
    if stores_categories:
        with pytest.raises(DataError, match="knows the categories of 'plan'"):
            XGBModel.from_booster(trained, categories={"plan": list("abc")})
    with pytest.raises(SettingError, match="2 distinct classes"):
        XGBModel.from_booster(trained, classes=[1, 2, 3])


@pytest.mark.parametrize(
    ("kind", "objective"),
    [(xgb.XGBRegressor, "binary:logistic"), (xgb.XGBClassifier, "reg:logistic")],
)
def test_a_scikit_learn_models_class_says_what_it_predicts(kind, objective):
    rows = churn()[["age"]]
    trained = kind(objective=objective, n_estimators=3, n_jobs=1).fit(rows, rows.age > 45)
    scored = XGBModel.from_booster(trained).predict(rows)
    np.testing.assert_allclose(scored.prediction, trained.predict(rows), atol=1e-6)


def test_an_xgboost_spark_model_is_adopted(engine, table):
    from xgboost.spark import SparkXGBClassifier

    numbers = table.repartition(2).selectExpr("age", "ascii(plan) plan", "int(label = 'yes') label")
    vectors = VectorAssembler(inputCols=["age", "plan"], outputCol="vector").transform(numbers)
    theirs = SparkXGBClassifier(features_col="vector", n_estimators=5, verbose=False).fit(vectors)
    ours = XGBModel.from_booster(theirs, device=engine.device)
    np.testing.assert_allclose(chances(ours, vectors), chances(theirs, vectors), atol=1e-6)
