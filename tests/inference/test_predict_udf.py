import os

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import DataError, DeviceMismatchError
from spark_gpu_bind.testing import touch_gpu


def test_the_model_loads_once_for_each_worker_on_its_gpu(cluster, tmp_path):
    def load(device):
        with open(tmp_path / "loads", "a") as log:
            print(os.getpid(), file=log)
        return lambda ids: {"id": ids, "right": [touch_gpu() == device.uuid] * len(ids)}

    score = sgb.predict_udf(load, "id long, right boolean", "numpy")
    rows = cluster.spark.range(0, 400, 1, 200).select("id", score("id").alias("y")).collect()
    assert [(row.id, row.y.id, row.y.right) for row in rows] == [(n, n, True) for n in range(400)]
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads)) <= 4


@pytest.mark.torch
@pytest.mark.lowest
def test_every_kind_of_column_arrives_as_a_tensor(spark):
    def load(device):
        import torch

        def model(number, flat, nested, vector, text):
            parts = [number, flat[:, 1, 0], nested[:, 0, 1], vector[:, 1]]
            lengths = torch.tensor([len(word) for word in text])
            return torch.stack([part.float() for part in [*parts, lengths]], 1)

        return model

    rows = [
        (1, [1.0, 2.0, 3.0, 4.0], [[5, 6]], Vectors.dense(7, 8), "abc"),
        (2, None, [[0, 9]], Vectors.sparse(2, {0: 1.0}), ""),
    ]
    table = spark.createDataFrame(rows, list("abcde")).coalesce(1)
    shapes = [None, (2, 2), None, None, None]
    score = sgb.predict_udf(load, "array<float>", shapes=shapes, device="cpu")
    scored = np.array([row[0] for row in table.select(score(*"abcde")).collect()], float)
    np.testing.assert_array_equal(scored, [[1, 3, 6, 8, 3], [2, np.nan, 9, 0, 0]])


def test_with_column_takes_names_literally(spark, tmp_path):
    spark.range(0, 500, 1, 3).selectExpr("id", "array(id, 2d) `a.b`").write.parquet(f"{tmp_path}/t")
    score = sgb.predict_udf(lambda _: lambda pairs: pairs.prod(1), "double", "numpy")
    scored = score.with_column(spark.read.parquet(f"{tmp_path}/t"), "y", "A.B")
    assert sorted((row.id, row.y) for row in scored.collect()) == [(n, 2 * n) for n in range(500)]


def test_a_batch_size_above_sparks_is_honoured(spark):
    def load(_):
        return lambda ids: np.full(len(ids), len(ids))

    score = sgb.predict_udf(load, "int", "numpy", batch_size=250)
    sizes = [row[0] for row in spark.range(0, 600, 1, 1).select(score("id")).collect()]
    assert sizes == [250] * 500 + [100] * 100


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("rows", DataError, "has 4 rows for a batch of 5"),
        ("model", DeviceMismatchError, "The model is on meta, but the task's data is on cpu"),
        ("result", DeviceMismatchError, "result is on meta, but the task's data is on cpu"),
    ],
)
def test_mismatches_name_both_sides(spark, fault, error, message):
    def load(_):
        import torch

        if fault == "model":
            return torch.nn.Linear(1, 1, device="meta")
        return lambda ids: ids[1:] if fault == "rows" else ids.to("meta")

    score = sgb.predict_udf(load, "long", device="cpu")
    with pytest.raises(Exception, match=f"{error.__name__}: .*{message}"):
        spark.range(0, 5, 1, 1).select(score("id")).collect()


def test_a_model_may_reuse_its_output_buffer(spark):
    def load(_):
        buffer = np.empty(100)
        return lambda ids: np.multiply(ids, 2.0, out=buffer[: len(ids)])

    score = sgb.predict_udf(load, "double", "numpy", batch_size=100)
    scored = spark.range(0, 3000, 1, 1).select(score("id")).collect()
    assert [row[0] for row in scored] == list(range(0, 6000, 2))


@pytest.mark.versions
@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.lowest
def test_ragged_rows_go_in_and_vectors_structs_and_nulls_come_out(spark, mapped):
    def model(tokens):
        sums = [None if row is None else int(row.sum()) + 2**60 for row in tokens]
        return [{"sum": n, "vector": None if n is None else [n - 2**60, 1]} for n in sums]

    table = spark.createDataFrame([([1, 2],), (None,), ([],)], "tokens array<int>").coalesce(1)
    returns = T.StructType().add("sum", "long").add("vector", VectorUDT())
    options = {"format": "numpy", "device": "cpu", "direct_read": mapped}
    score = sgb.predict_udf(lambda _: model, returns, ragged=True, **options)
    assert [tuple(row[0]) for row in table.select(score("tokens")).collect()] == [
        (2**60 + 3, Vectors.dense(3, 1)),
        (None, None),
        (2**60, Vectors.dense(0, 1)),
    ]
    pair = sgb.predict_udf(
        lambda _: lambda n: np.stack([n, -n], 1).squeeze(), VectorUDT(), batch_size=2, **options
    )
    pairs = spark.range(0, 3, 1, 1).select(pair("id"))
    assert [row[0] for row in pairs.collect()] == [Vectors.dense(n, -n) for n in range(3)]

    def as_is(_):
        return lambda tokens: tokens

    def twice(_):
        return lambda tokens: [None if row is None else [row, None] for row in tokens]

    alone = sgb.predict_udf(as_is, VectorUDT(), ragged=True, **options)
    listed = sgb.predict_udf(twice, T.ArrayType(VectorUDT()), ragged=True, **options)
    plain = sgb.predict_udf(as_is, "array<int>", ragged=True, **options)
    assert [tuple(row) for row in table.select(alone("tokens"), listed("tokens")).collect()] == [
        (Vectors.dense(1, 2), [Vectors.dense(1, 2), None]),
        (None, None),
        (Vectors.dense([]), [Vectors.dense([]), None]),
    ]
    assert table.select(plain("tokens")).columns == ["predict(tokens)"]


def test_rows_of_several_lengths_are_refused_with_the_remedy(spark):
    score = sgb.predict_udf(lambda _: len, "int", "numpy", device="cpu")
    with pytest.raises(Exception, match=r"'x' has rows of length 2 where 1 .*ragged=True"):
        spark.range(0, 2, 1, 1).selectExpr("sequence(0, id) x").select(score("x")).collect()


def test_sql_calls_a_registered_function_on_the_tasks_gpu(spark):
    def load(device):
        return lambda a, b: a * b * (touch_gpu() == device.uuid)

    sgb.predict_udf(load, "long", "numpy").register(spark, "times")
    assert spark.sql("select sum(times(id, 3)) from range(0, 10, 1, 4)").first()[0] == 135
