import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from spark_gpu_bind.data.sources.route import shuffle_keys
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel, XGBRegressor

NAMES = ["price", "flag", "big", "a.x", "day", "at", "local", "kind", "list", "vector"]
EPOCH = datetime.datetime(1970, 1, 1)


def row_and_numbers(n):
    kind, at = "abc"[n % 3], EPOCH + datetime.timedelta(hours=n * 7 % 50)
    big, items = (None if n % 5 == 0 else n * 10**12), (None if n % 7 == 0 else [n % 4, n % 9])
    vector = Vectors.sparse(2, {1: n % 6 + 1.0}) if n % 2 else Vectors.dense(n % 3, 0)
    row = (
        *(decimal.Decimal(n % 11) / 4, n % 2 == 0, big, n % 13 / 2),
        *(datetime.date(1970, 1, 1 + n % 20), at.replace(tzinfo=datetime.UTC), str(at)),
        *(kind, items, vector),
    )
    seconds = (at - EPOCH).total_seconds()
    numbers = [n % 11 / 4, n % 2 == 0, big, n % 13 / 2, n % 20, seconds, seconds, n % 3]
    return row, [*numbers, *(items or [None, None]), *vector.toArray()]


@pytest.fixture(scope="module")
def every_type(engine):
    rows, numbers = zip(*map(row_and_numbers, range(300)), strict=True)
    matrix = np.array(numbers, dtype=float)
    labels = np.nan_to_num((matrix - np.nanmean(matrix, 0)) / np.nanstd(matrix, 0)).sum(1)
    rows = [(*row, float(label)) for row, label in zip(rows, labels, strict=True)]
    table = engine.spark.createDataFrame(rows, [*NAMES, "label"]).coalesce(1)
    table = table.withColumn("local", F.col("local").cast("timestamp_ntz")).localCheckpoint()
    model = engine.make(XGBRegressor, workers=1, n_estimators=30, colsample_bynode=0.3).fit(table)
    return table, model, model.get_booster().inplace_predict(matrix)


def scores(model, table, **values):
    return [row[0] for row in model.transform(table, **values).select("prediction").collect()]


@pytest.mark.versions
@pytest.mark.xgboost_versions
def test_every_type_is_encoded_as_documented(every_type):
    table, model, expected = every_type
    assert min(model.feature_importances("weight").values()) > 0
    assert model.feature_names[-4:] == ["list[0]", "list[1]", "vector[0]", "vector[1]"]
    np.testing.assert_allclose(scores(model, table), expected, atol=1e-5)
    assert model.transform(table).columns == [*table.columns, "prediction"]


def test_columns_match_by_name_in_any_order_case_or_batch_size(every_type):
    table, model, expected = every_type
    other = table.select(*(F.col(f"`{n}`").alias(n.upper()) for n in reversed(NAMES)))
    other = other.withColumn("features", F.lit("unrelated"))
    np.testing.assert_allclose(scores(model, other, batch_size=7), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.withColumnRenamed("price", "prices"),
            "'price' is absent. Did you mean 'prices'",
        ),
        (
            lambda t: t.withColumn("kind", F.lit(1)),
            "'kind' has type int.*trained on it as a category",
        ),
        (lambda t: t.withColumn("at", F.col("local")), "'at' has type timestamp_ntz"),
        (lambda t: t.withColumn("day", F.create_map()), "'day' has type map"),
        (lambda t: t.withColumn("prediction", F.lit(1)), "already has a column 'prediction'"),
        (lambda t: t.select("*", F.lit(1).alias("PRICE")), "2 columns are named 'price'"),
    ],
)
def test_a_changed_schema_is_refused_before_any_job(every_type, change, message):
    table, model, _ = every_type
    with pytest.raises(DataError, match=message):
        model.transform(change(table))


def test_an_array_of_another_length_is_named_at_predict(every_type):
    table, model, _ = every_type
    with pytest.raises(Exception, match="'list' has rows of length 1 where 2 is expected"):
        scores(model, table.withColumn("list", F.array(F.lit(1))))


@pytest.mark.parametrize("labels", [[1, 2], [0, 1, 5], [False, True], [2**60, 2**60 + 1]])
def test_predictions_come_back_in_the_labels_own_values(engine, labels):
    rows = [(float(n % len(labels)), labels[n % len(labels)]) for n in range(60)]
    table = engine.spark.createDataFrame(rows, ["x", "label"]).coalesce(1)
    scored = engine.make(XGBClassifier, workers=1).fit(table).transform(table).collect()
    assert [row.prediction for row in scored] == [label for _, label in rows]
    assert all(row.predictionIndex == row.labelIndex == row.x for row in scored)


def test_a_column_name_is_never_read_as_sql(engine):
    rows = np.array([[0.0], [1.0]] * 10)
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(rows, rows), 2)
    model = XGBModel.from_booster(booster, "x", device=engine.device)
    table = engine.spark.createDataFrame(rows.tolist()).coalesce(1)
    for name in ["${spark.app.name}", "a`) --", "null", "current_date", "1e5"]:
        got = scores(model.setFeaturesCol(name), table.toDF(name))
        np.testing.assert_allclose(got, booster.inplace_predict(rows), atol=1e-6)


def test_a_vector_assembled_in_another_order_is_refused(engine, tmp_path):
    def assembled(*names):
        table = engine.spark.range(9).selectExpr("id a", "-id b", "id label")
        return VectorAssembler(inputCols=list(names), outputCol="features").transform(table)

    engine.make(XGBRegressor, workers=1, batch_size=np.int64(5)).fit(assembled("a", "b")).save(
        tmp_path
    )
    model = XGBModel.load(tmp_path)
    assert len(scores(model, assembled("a", "b"))) == 9
    with pytest.raises(DataError, match=r"another order.*as before: a, b"):
        model.transform(assembled("b", "a"))


@pytest.mark.xgboost_versions
def test_a_string_indexer_column_is_categorical(engine):
    table = engine.table(pd.DataFrame({"text": list("abcdef") * 30, "label": [0, 1] * 90}))
    indexer = StringIndexer(inputCol="text", outputCol="code", stringOrderType="alphabetAsc")
    indexed = indexer.fit(table).transform(table)
    values = {"features": "code", "max_depth": 1, "n_estimators": 1, "missing": 0, "workers": 1}
    values["max_cat_to_onehot"] = 1  # one split must part several categories
    model = engine.make(XGBClassifier, **values).fit(indexed)
    assert model.get_booster().feature_types == ["c"]
    assert scores(model, indexed) == [0, 1] * 90
    with pytest.raises(DataError, match="indexed with other labels"):
        model.transform(indexer.setStringOrderType("alphabetDesc").fit(table).transform(table))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"max_dept": 3}, SettingError, "Did you mean 'max_depth'"),
        ({"num_workers": 2}, SettingError, "Use workers"),
        ({"device": "cuda:1"}, SettingError, "Spark chooses"),
        ({"workers": 0}, SettingError, "at least 1"),
        ({"early_stopping_rounds": 3}, SettingError, "needs `validation`"),
        ({"tree_method": "exact"}, SettingError, "use one of: hist"),
        ({"features": ["id", "label"]}, DataError, "is also the label"),
        ({"features": "id", "sparse": True}, SettingError, "is for vectors"),
        ({"features": "blob"}, DataError, "'blob' has type binary"),
        ({"features": "id", "label": "lable"}, DataError, "Did you mean 'label'"),
    ],
)
def test_bad_arguments_are_refused_on_the_driver(engine, values, error, message):
    table = engine.spark.range(4).selectExpr("id", "raise_error('ran') + 1d label", "x'00' blob")
    with pytest.raises(error, match=message):
        engine.make(XGBRegressor, **values).fit(table)


def test_shuffle_keys_reach_the_partitions_that_they_are_meant_for(engine):
    keys = engine.spark.createDataFrame([(key,) for key in shuffle_keys(13)], "key int")
    placed = keys.repartition(13, "key").select(F.spark_partition_id(), "key").collect()
    assert [key for _, key in sorted(placed)] == shuffle_keys(13)
    assert len({partition for partition, _ in placed}) == 13
