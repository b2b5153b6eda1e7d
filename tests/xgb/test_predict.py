"""`predict` needs no JVM, and gives what `transform` gives."""

import datetime
import decimal
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost as xgb
from harness import xgboost_before
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from pyspark.sql import types as T
from scipy.sparse import csr_matrix

from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel, XGBRegressor
from spark_gpu_bind.xgboost.features import local_columns, projection
from spark_gpu_bind.xgboost.features.few_rows import MOST_ROWS, FewRows
from spark_gpu_bind.xgboost.features.local_rows import LocalRows, Matcher
from spark_gpu_bind.xgboost.features.local_table import open_table
from spark_gpu_bind.xgboost.features.schema import Feature

from .test_released import RELEASED
from .test_tables import NAMES, row_and_numbers

EVERYTHING = {"contributions_col": "shap", "leaf_col": "leaves"}


def plain(table):
    """A table of either kind as {column: list}, with None for what is missing."""
    if isinstance(table, pa.Table):
        return table.to_pydict()
    cells = {name: [np.asarray(cell).tolist() for cell in table[name]] for name in table}
    return {name: [None if c != c else c for c in column] for name, column in cells.items()}


def transformed(model, table, **values):
    scored = model.transform(table, device="cpu", **values)
    rows, names = scored.collect(), scored.columns[len(table.columns) :]
    return {n: [list(r[n]) if hasattr(r[n], "toArray") else r[n] for r in rows] for n in names}


def assert_same(got, expected):
    assert list(plain(got).items()) == list(expected.items())


def assert_same_for_few_and_many(model, frame, expected, **values):
    """A few rows are encoded by other code."""
    assert len(frame) > MOST_ROWS
    for rows in (1, MOST_ROWS, len(frame)):
        first = {name: column[:rows] for name, column in expected.items()}
        assert_same(model.predict(frame[:rows], **values), first)


@pytest.fixture(scope="module")
def every_type(engine):
    """A classifier that uses each feature, its rows in pandas and Arrow, and what Spark says."""
    rows, numbers = zip(*map(row_and_numbers, range(300)), strict=True)
    matrix = np.array(numbers, dtype=float)
    sums = np.nan_to_num((matrix - np.nanmean(matrix, 0)) / np.nanstd(matrix, 0)).sum(1)
    labels = np.array(["low", "middle", "high"])[np.digitize(sums, [-1.5, 1.5])].tolist()
    rows = [(*row, label) for row, label in zip(rows, labels, strict=True)]
    table = engine.spark.createDataFrame(rows, [*NAMES, "label"]).coalesce(1)
    table = table.withColumn("local", F.col("local").cast("timestamp_ntz"))
    values = {"n_estimators": 20, "colsample_bynode": 0.3, "disable_default_eval_metric": True}
    model = engine.make(XGBClassifier, workers=1, **values).fit(table)
    assert min(model.feature_importances("weight").values()) > 0
    table = table.replace("c", "unseen", "kind").replace("low", "other", "label")
    frame = table.toPandas()
    frame["at"] = frame["at"].dt.tz_localize(engine.spark.conf.get("spark.sql.session.timeZone"))
    return model, frame, table, transformed(model, table, **EVERYTHING)


@pytest.mark.xgboost_versions
def test_every_type_and_output_is_as_in_transform(every_type, tmp_path):
    model, frame, table, expected = every_type
    model.save(tmp_path / "model")
    model = XGBModel.load(tmp_path / "model")
    assert list(expected)[3:5] == ["predictionIndex", "labelIndex"]
    assert_same(model.predict(frame, **EVERYTHING), expected)

    table.sparkSession.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
    table.write.parquet(f"{tmp_path}/rows")
    table.sparkSession.conf.unset("spark.sql.parquet.outputTimestampType")
    arrow = pq.read_table(tmp_path / "rows")
    for rows in (arrow, arrow.to_batches()[0], arrow.to_pandas()):
        assert_same(model.predict(rows, batch_size=77, **EVERYTHING), expected)


def test_a_few_rows_make_the_same_matrix_as_many(every_type):
    """Trees hide small differences."""
    model, frame, _, _ = every_type
    shift = pd.to_timedelta(np.arange(len(frame)) * 0.7, "s")
    frame = frame.assign(at=frame["at"] - shift, local=frame.local + shift).iloc[1 : 1 + MOST_ROWS]
    facts = model.description.features, model.description.inputs, 2.0
    for rows in (frame, pa.Table.from_pandas(frame.assign(vector=frame.vector.map(list)))):
        table, positions = open_table(rows), range(len(NAMES))
        many = LocalRows(table, positions, Matcher(*facts))
        expected = many.encoder.assemble(many.encoder.stage(many.projected(slice(0, MOST_ROWS))))
        np.testing.assert_array_equal(FewRows(*facts).matrix(table, positions), expected)


@given(st.floats(-(2.0**60), 2.0**60, width=32), st.sampled_from([-1, 0, 1]), st.integers(0, 18))
@example(1.0, 1, 18)
@example(2.0**59, 1, 0)
@example(2.0**24, 0, 0)
def test_one_decimal_is_rounded_once_even_near_halfway_between_floats(below, nudge, places):
    above = float(np.nextafter(np.float32(below), np.inf, dtype=np.float32))
    with decimal.localcontext(prec=38):
        step = decimal.Decimal(1).scaleb(-places)
        value = decimal.Decimal((below + above) / 2).quantize(step) + nudge * step
    table = pa.table({"x": pa.array([value], pa.decimal128(38, places))})
    got = FewRows([Feature("x", "number")], 1, np.nan).matrix(open_table(table), [0])
    assert got.tolist() == [local_columns.scalars(table["x"]).tolist()]


def test_whole_numbers_take_the_route_of_a_few_rows_only_if_all_categories_are_such():
    def codes(*categories):
        few = FewRows([Feature("zip", "category", categories=categories)], 1, np.nan)
        return few.matrix(open_table(pd.DataFrame({"zip": [7, -1, 8]})), [0])

    np.testing.assert_array_equal(codes("-1", "7"), [[1], [0], [np.nan]])
    assert codes("-1", "07") is None


def test_each_row_alone_gets_its_answer_in_any_thread(every_type):
    model, frame, _, expected = every_type

    def alone(n):  # built from a record, a null has no type
        row = pd.DataFrame(frame.iloc[[n]].astype(object).to_dict("records"), index=[f"row {n}"])
        return model.predict(row, **EVERYTHING)

    with ThreadPoolExecutor(4) as pool:
        got = pd.concat(pool.map(alone, range(40)))
    assert got.index[7] == "row 7"
    assert_same(got, {name: values[:40] for name, values in expected.items()})


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f[f.columns[::-1]].rename(columns=str.upper).assign(extra=[{1: object}] * len(f)),
        lambda f: f.assign(kind=pd.Categorical(f.kind, ["unseen", "b", "spare", "a"])),
        lambda f: f.convert_dtypes(),
        lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
        lambda f: f.assign(day=pd.to_datetime(f.day), price=f.price.astype(float)),
        lambda f: f.assign(at=f["at"].dt.tz_convert("Europe/Oslo")),
        lambda f: f.assign(vector=[each.toArray() for each in f.vector]),
        lambda f: f.astype(object).set_axis([7] * len(f)),
        lambda f: f.astype({"big": "category", "flag": "category", "a.x": "Sparse[float]"}),
        lambda f: pa.Table.from_pandas(f.assign(vector=f.vector.map(list))).combine_chunks(),
        lambda f: pa.Table.from_pandas(
            f.assign(vector=f.vector.map(list), kind=f.kind.astype("category"))
        ).to_pandas(types_mapper=pd.ArrowDtype),
        lambda f: f.assign(flag=f.flag.astype(object), local=f.local.astype("datetime64[s]")),
    ],
)
def test_other_forms_of_the_same_values_get_the_same_answers(every_type, change):
    model, frame, _, expected = every_type
    assert_same_for_few_and_many(model, change(frame), expected, **EVERYTHING)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.rename(columns={"price": "prices"}), "'price' is absent. Did you mean"),
        (lambda f: f.assign(PRICE=1), "2 columns are named 'price'"),
        (lambda f: f.assign(kind=1), "'kind' has type bigint.*as a category"),
        (lambda f: f.assign(big="7"), "'big' has type string.*as a number"),
        (lambda f: f.assign(kind=["a", 1] * 150), "'kind' does not hold values of one type"),
        (lambda f: f.assign(price=[decimal.Decimal(1), 2.5] * 150), "'price' does not hold"),
        (lambda f: f.assign(kind=b"a"), "'kind' has type binary"),
        (lambda f: f.assign(at=f.local), "'at' have no time zone.*tz_localize"),
        (lambda f: f.assign(at=[f["at"][0], f.local[0]] * 150), "'at' does not hold.*mixes"),
        (lambda f: f.assign(vector=[f.vector[0], "[1, 2]"] * 150), "'vector' does not hold"),
        (lambda f: f.assign(vector=[Vectors.sparse(3, {})] * 300), "'vector' has rows of length 3"),
        (lambda f: f.assign(big=[[1]] * 300), "'big' has type array<bigint>.*as a number"),
        (lambda f: f.assign(kind=pd.cut(f["a.x"], 2)), "'kind' has type extension<pandas.interval"),
        (lambda f: f.assign(list=1.0), "'list' has type double"),
        (lambda f: f[:0].drop(columns="day"), "'day' is absent"),
        (lambda f: f.assign(day=f.local), "'day' has type timestamp_ntz.*as a date"),
        (lambda f: f.assign(local=f.local.dt.tz_localize("UTC")), "'local' has type timestamp,"),
        (lambda f: f.assign(list=[[1]] * 300), "'list' has rows of length 1 where 2"),
        (lambda f: f.to_numpy(), "not numpy.ndarray"),
        (lambda f: f.iloc[0], r"pd.DataFrame\(\[row\]\)"),
    ],
)
def test_a_table_whose_meaning_has_changed_is_refused(every_type, change, message):
    model, frame, _, _ = every_type
    model.predict(frame)  # what it remembers of a good table must not let a bad one pass
    for rows in (change(frame), change(frame)[:2]):
        with pytest.raises(DataError, match=message):
            model.predict(rows)


def test_what_cannot_be_done_is_refused(every_type):
    model, frame, table, _ = every_type
    with pytest.raises(DataError, match="use transform"):
        model.predict(table)
    with pytest.raises(SettingError, match="runs on the CPU"):
        model.predict(frame, device="cuda")
    with pytest.raises(SettingError, match="share a name"):
        model.predict(frame, leaf_col="prediction")
    with pytest.raises(SettingError, match="batch_size"):
        model.predict(frame, batch_size=0)
    with pytest.raises(DataError, match="'big' has values that are infinite"):
        model.predict(frame.assign(big=1e300), **EVERYTHING)


def test_no_rows_give_the_same_columns(every_type):
    model, frame, _, expected = every_type
    assert_same(model.predict(frame[:0], **EVERYTHING), {name: [] for name in expected})
    arrow = pa.Table.from_pandas(frame.assign(vector=None))
    assert (
        model.predict(arrow[:0], **EVERYTHING).schema == model.predict(arrow, **EVERYTHING).schema
    )


def test_values_are_rounded_as_spark_rounds_them(engine):
    random, count = np.random.default_rng(0), 300
    ties = [2**60 + 2**36 + 1, 2**24 + 1, -(2**63), None]
    ticks = (random.normal(size=count) * 10.0 ** random.integers(3, 16, count)).astype(int).tolist()
    times = [datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=n) for n in ticks]
    longs = [*ties, *random.integers(-(2**62), 2**62, count - len(ties)).tolist()]
    exact = [n and decimal.Decimal(n).scaleb(-(i % 7) * (i > 3)) for i, n in enumerate(longs)]
    doubles = random.normal(size=count) * 10.0 ** random.integers(-50, 50, count)
    columns = [
        (T.LongType(), pa.array(longs)),
        (T.DecimalType(38, 9), pa.array(exact, pa.decimal128(38, 9))),
        (T.DoubleType(), pa.array(doubles)),
        (T.DateType(), pa.array([each.date() for each in times])),
        (T.TimestampType(), pa.array(times, pa.timestamp("us", "UTC"))),
        (T.TimestampNTZType(), pa.array(times, pa.timestamp("us"))),
    ]
    schema = T.StructType([T.StructField(f"c{n}", kind) for n, (kind, _) in enumerate(columns)])
    rows = zip(*(values.to_pylist() for _, values in columns), strict=True)
    table = engine.spark.createDataFrame(list(rows), schema).coalesce(1)
    expected = np.array(table.select(*map(projection.as_float, schema)).collect(), np.float32)
    got = [local_columns.scalars(pa.chunked_array([values])) for _, values in columns]
    np.testing.assert_array_equal(np.column_stack(got), expected)


@pytest.mark.parametrize(
    ("estimator", "values"),
    [
        (XGBClassifier, {"label": "flag", "base_margin": "x", "missing": 2}),
        (XGBClassifier, {"label": "odd", "features": ["wide", "zip"], "sparse": True}),
        (XGBClassifier, {"label": ["zero_one", "flag"]}),
        (XGBRegressor, {"label": ["x", "odd"], "base_margin": "pair", "features": "n"}),
    ],
)
def test_other_kinds_of_model_predict_as_they_transform(engine, estimator, values):
    def row(n):
        code, wide = str(n % 4) if n % 5 else None, Vectors.sparse(9, {n % 8: 2.0})
        return n % 7, n / 50, n % 3 == 0, n % 2, n % 2 * 4 + 1, [n / 9, 1.0], code, wide

    rows = list(map(row, range(90)))
    names = ["n", "x", "flag", "zero_one", "odd", "pair", "zip", "wide"]
    table = engine.spark.createDataFrame(rows, names).coalesce(1)
    model = engine.make(estimator, **{"features": ["n", "zip"], "workers": 1} | values).fit(table)
    frame = pd.DataFrame(rows, columns=names).astype({"zip": float})  # as read_csv would give it
    expected = transformed(model, table, **EVERYTHING)
    assert_same_for_few_and_many(model, frame, expected, **EVERYTHING)
    assert_same_for_few_and_many(model, pd.DataFrame(rows, columns=names), expected, **EVERYTHING)
    if margin := values.get("base_margin"):
        for wrong in (None, "0.5", [1.0, 2.0, 3.0]):
            with pytest.raises(DataError, match=f"base_margin column '{margin}'.*in every row"):
                model.predict(frame.assign(**{margin: [wrong] * len(frame)}))
    if "zip" in model.categories:
        with pytest.raises(DataError, match="'zip' has type double"):  # it may have been rounded
            model.predict(frame.assign(zip=2.0**60))


@pytest.fixture(scope="module")
def adopted():
    rows = np.random.default_rng(0).normal(size=(200, 3))
    return xgb.train({"nthread": 1}, xgb.DMatrix(rows, rows @ [1, 2, 3]), 5), rows


@pytest.mark.skipif(xgboost_before(3, 1), reason="it was saved by XGBoost 3.4")
@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("x", "1.5"),
        ("x", np.datetime64(5, "ns")),
        ("x", np.timedelta64(5, "ns")),
        ("x", 2**70),
        ("plan", 1),
        ("plan", True),
        ("plan", b"team"),
    ],
)
def test_one_row_is_checked_like_many(column, value):
    model = XGBModel.load(RELEASED / "binary")
    with pytest.raises(DataError, match=f"Column '{column}'"):
        model.predict(pd.DataFrame({"x": [1.5], "plan": ["team"]} | {column: [value]}))


def test_a_model_from_elsewhere_takes_its_widths_from_the_table(adopted):
    booster, rows = adopted
    expected = booster.inplace_predict(rows).tolist()
    model = XGBModel.from_booster(booster, ["a", "A"])
    for split in (1, 2):
        frame = pd.DataFrame({"A": list(rows[:, split:]), "a": list(rows[:, :split])})
        assert model.predict(frame).prediction.tolist() == expected
    with pytest.raises(DataError, match="'A' is absent"):
        model.predict(frame[["a"]])
    with pytest.raises(DataError, match="takes 3 values, but its columns hold"):
        model.predict(frame.assign(A=frame.a))
    assert pickle.loads(pickle.dumps(model)).predict(frame).prediction.tolist() == expected


def test_a_renamed_column_is_read_and_a_null_array_is_missing(adopted):
    booster, rows = adopted
    model = XGBModel.from_booster(booster, "old")
    blank = booster.inplace_predict(np.full((1, 3), np.nan)).tolist()
    for null in (None, np.nan):
        assert model.predict(pd.DataFrame({"old": [null]})).prediction.tolist() == blank
    got = model.setFeaturesCol("new").predict(pa.table({"new": list(rows), "old": list(-rows)}))
    assert got["prediction"].to_pylist() == booster.inplace_predict(rows).tolist()


def test_numbers_of_any_type_and_layout_reach_the_right_slot(adopted):
    booster, _ = adopted
    model = XGBModel.from_booster(booster, ["a", "b", "c"])
    kinds = st.sampled_from(
        ["float64", "float32", "int8", "Int64", "Float64", "object", "category"]
    )
    rows = st.lists(st.tuples(*[st.integers(-2, 2)] * 3), min_size=1, max_size=5)
    rows = rows | rows.map(lambda few: few * (MOST_ROWS + 1))

    @settings(max_examples=30)
    @given(rows, st.permutations("abc"), st.tuples(kinds, kinds, kinds), st.booleans())
    def check(rows, order, types, arrow):
        frame = pd.DataFrame(rows, columns=list("abc")).astype(dict(zip("abc", types, strict=True)))
        table = pa.Table.from_pandas(frame[order]) if arrow else frame[order]
        expected = booster.inplace_predict(np.array(rows, float)).tolist()
        assert plain(model.predict(table)) == {"prediction": expected}

    check()


def test_an_adopted_model_asks_what_the_zeros_of_sparse_vectors_mean(engine):
    rows = np.random.default_rng(0).normal(size=(60, 3)).clip(0)
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(csr_matrix(rows), (rows == 0) @ [1, 2, 3]), 5)
    vectors = [Vectors.sparse(3, row.indices, row.data) for row in csr_matrix(rows)]
    frame = pd.DataFrame({"v": vectors})
    table = engine.spark.createDataFrame([(v, 1.0) for v in vectors], ["v", "label"]).coalesce(1)
    missing, values = (booster.inplace_predict(m).tolist() for m in (csr_matrix(rows), rows))
    assert missing != values

    unsure = XGBModel.from_booster(booster, "v")
    assert plain(unsure.predict(frame.map(lambda v: Vectors.dense(v.toArray())))) == {
        "prediction": values
    }
    continuing = engine.make(XGBRegressor, xgb_model=unsure, n_estimators=1, workers=1)
    for use in (
        lambda: unsure.predict(frame[:1]),
        lambda: transformed(unsure, table),
        lambda: continuing.fit(table),
    ):
        with pytest.raises(Exception, match=r"'v' has sparse vectors.*Pass sparse=True"):
            use()
    assert continuing.fit(table, sparse=True).description.features[0].zero_is_missing
    for said, expected in [("sparse", missing), ("dense", values), ("zero", missing)]:
        answer = {"missing": 0} if said == "zero" else {"sparse": said == "sparse"}
        model = XGBModel.from_booster(booster, "v", **answer)
        assert plain(model.predict(frame)) == {"prediction": expected}
