import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T
from scoring import scored

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.testing import hold_gpu_memory, touch_gpu

NOT_A_NUMBER = "ValueError: invalid literal for int() with base 10: 'x'"


def parse(texts):
    return [int(text) for text in texts]


@given(st.lists(st.sampled_from([None, "x"]) | st.integers(0, 99).map(str)), st.integers(1, 20))
def test_each_row_gets_its_own_outcome(texts, batch_size):
    rows = scored(parse, texts, batch_size, skip_nulls=True, report=True, max_share=1)
    assert [(row["result"], row["error"]) for row in rows] == [
        (None, NOT_A_NUMBER) if text == "x" else (text and int(text), None) for text in texts
    ]


def test_a_model_that_changes_its_input_gets_it_afresh():
    def model(numbers):
        numbers += 1
        if 3 in numbers:
            raise ValueError("three")
        return numbers

    rows = scored(model, [0, 1, 2, 3], report=True)
    assert [row["result"] for row in rows] == [1, 2, None, 4]


def test_a_row_that_cannot_be_staged_is_a_bad_row():
    values = [[1, 2], [3], [4, 5]]
    rows = scored(lambda pairs: pairs.sum(1), values, shapes=[(2,)], report=True)
    assert [row["result"] for row in rows] == [3, None, 9]
    assert "cannot be read as (2,)" in rows[1]["error"]


def test_a_wrong_result_is_not_a_bad_row():
    with pytest.raises(DataError, match="has 1 rows for a batch of 4"):
        scored(lambda numbers: numbers[:1], [1, 2, 3, 4], report=True)


def test_a_message_is_short_and_valid_text():
    def model(_):
        raise OSError("\udc80" + "long" * 1000)

    assert scored(model, [1], report=True)[0]["error"] == ("OSError: ?" + "long" * 1000)[:500]


def test_without_reports_the_error_shows_the_row():
    with pytest.raises(ValueError, match="invalid literal") as caught:
        scored(parse, ["1"] * 70 + ["begin" + "x" * 9999 + "end"] + ["x"] * 5)
    (note,) = caught.value.__notes__
    assert "the row text = 'beginxxx" in note and "xxxend'" in note and len(note) < 300


def test_a_bad_rows_traceback_does_not_grow_with_the_search():
    def frames(rows):
        with pytest.raises(ValueError, match="invalid literal") as caught:
            scored(lambda texts: [int(text) for text in texts], ["1"] * rows + ["one"])
        return [entry.name for entry in caught.traceback]

    assert frames(1000) == frames(1) and "<lambda>" in frames(1)


def test_a_model_that_raises_stop_iteration_has_its_row_named():
    with pytest.raises(RuntimeError) as caught:
        scored(lambda texts: [next(iter(text)) for text in texts], ["a", "b", "c", "", "e"])
    assert "for the row text = ''" in caught.value.__cause__.__notes__[0]


def test_no_row_is_blamed_for_what_only_a_batch_raises():
    with pytest.raises(ZeroDivisionError) as caught:
        scored(lambda numbers: numbers * (1 // (len(numbers) - 4)), [1, 2, 3, 4])
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize(
    ("good", "most_bad", "share"), [(0, 10, None), (30, 30, None), (18, 2, 0.1), (5, 0, 0)]
)
def test_too_many_errors_fail_the_task(good, most_bad, share):
    texts = ["x"] * most_bad + ["1"] * good
    assert len(scored(parse, texts, 4, report=True, max_share=share)) == len(texts)
    with pytest.raises(DataError, match=rf"{most_bad + 1} of .*max_error_share.*text = 'x'"):
        scored(parse, [*texts, "x"], 4, report=True, max_share=share)


def test_a_model_that_fails_on_every_row_is_stopped_early():
    with pytest.raises(DataError, match="1000 of a partition's 1000 rows failed"):
        scored(parse, ["x"] * 100_000, 100, report=True)


@pytest.mark.parametrize("share", [5, -0.1, "0.1", True, float("nan")])
def test_a_share_is_from_0_to_1(share):
    with pytest.raises(SettingError, match=r"max_error_share is .* from 0 to 1"):
        sgb.predict_udf(print, "int", max_error_share=share)


@pytest.mark.versions
@pytest.mark.parametrize("mapped", [True, False])
def test_error_col_holds_the_message_and_the_model_stays_loaded(spark, tmp_path, mapped):
    def model(texts):
        return [{"big": n + 2**60, "vector": [n, 1]} for n in parse(texts)]

    def load(_):
        with open(tmp_path / "loads", "a") as log:
            print(os.getpid(), file=log)
        return model

    returns = T.StructType().add("big", "long").add("vector", VectorUDT())
    table = spark.createDataFrame([("1",), ("x",), (None,), ("4",)], ["text"]).coalesce(1)
    scorer = sgb.predict_udf(load, returns, "numpy", skip_nulls=True, direct_read=mapped)
    assert scorer.with_column(table, "y", "text", error_col="a.b").collect() == [
        ("1", (2**60 + 1, Vectors.dense(1, 1)), None),
        ("x", None, NOT_A_NUMBER),
        (None, None, None),
        ("4", (2**60 + 4, Vectors.dense(4, 1)), None),
    ]
    assert len((tmp_path / "loads").read_text().split()) == 1


@pytest.mark.versions
def test_a_filter_on_errors_scores_each_row_once(spark, tmp_path):
    def model(ids):
        with open(tmp_path / "seen", "a") as log:
            print(*ids, file=log)
        return ids

    scorer = sgb.predict_udf(lambda _: model, "long", "numpy")
    table = scorer.with_column(spark.range(0, 9, 1, 1), "y", "id", error_col="error")
    assert table.where("error is null").collect() == [(n, n, None) for n in range(9)]
    assert (tmp_path / "seen").read_text().split() == list("012345678")


def test_errors_reach_sql_and_a_stream(spark, tmp_path):
    scorer = sgb.predict_udf(lambda _: parse, "int", "numpy")
    scorer.with_errors().register(spark, "number")
    assert spark.sql("select number('x').error, number('7').result").first() == (NOT_A_NUMBER, 7)
    (tmp_path / "lines").write_text("1\nx\n")
    stream = scorer.with_column(spark.readStream.text(str(tmp_path)), "n", "value", error_col="e")
    query = stream.writeStream.format("memory").queryName("parsed").trigger(availableNow=True)
    query.start().awaitTermination()
    assert spark.table("parsed").collect() == [("1", 1, None), ("x", None, NOT_A_NUMBER)]
    with pytest.raises(Exception, match="raises this for the row value = 'x'"):
        scorer.with_column(spark.read.text(str(tmp_path)), "n", "value").collect()


@pytest.mark.parametrize("name", ["ID", "y", 5])
def test_error_col_replaces_nothing(spark, name):
    with pytest.raises(DataError, match="a name that no other column has"):
        sgb.predict_udf(print, "int").with_column(spark.range(1), "y", "id", error_col=name)


def test_a_model_that_does_not_load_fails_the_job(spark):
    scorer = sgb.predict_udf(lambda _: 1 / 0, "int", "numpy", max_error_share=1)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        scorer.with_column(spark.range(1), "y", "id", error_col="error").collect()


def needing_gib(gib_for_each_row, sizes):
    """A simulated card has 16 GiB."""

    def model(ids):
        touch_gpu()
        with open(sizes, "a") as log:
            print(len(ids), file=log)
        if (gib := len(ids) * gib_for_each_row) > 16:  # more than the card, whoever shares it
            hold_gpu_memory(gib << 30)
        return np.negative(ids)

    return sgb.predict_udf(lambda _: model, "long", "numpy", batch_size=40)


def test_one_row_that_does_not_fit_fails_the_job(spark, tmp_path):
    scorer = needing_gib(17, tmp_path / "sizes")
    with pytest.raises(Exception, match=r"GpuMemoryError: .* even one row: id = 0\. Run fewer"):
        scorer.with_column(spark.range(0, 4, 1, 1), "y", "id", error_col="error").collect()


def test_a_batch_that_does_not_fit_is_halved_once_for_all_tasks(spark, tmp_path):
    table = spark.range(0, 1600, 1, 20)
    rows = needing_gib(1, tmp_path / "sizes").with_column(table, "y", "id").collect()
    assert rows == [(n, -n) for n in range(1600)]
    sizes = (tmp_path / "sizes").read_text().split()
    assert sizes.count("10") == 160 and 1 <= sizes.count("40") == sizes.count("20") <= 4


def test_a_lost_gpu_is_not_a_bad_row(cluster):
    """Last, since the card stays lost."""
    machine = cluster.machine

    def model(_):
        machine.fail(machine.uuids.index(touch_gpu()))
        raise ValueError("nothing here says CUDA")

    scorer = sgb.predict_udf(lambda _: model, "int", "numpy", max_error_share=1)
    with pytest.raises(Exception, match=r"CudaError: .*GPU-.* can do no more work.*error 999"):
        scorer.with_column(cluster.spark.range(0, 1, 1, 1), "y", "id", error_col="e").collect()
