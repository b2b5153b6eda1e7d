"""What goes into a model and what comes out is exact, or is that row's error."""

import dataclasses
import datetime
import decimal
import enum
import random
import zoneinfo
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
import scoring
from generated import SCALARS
from harness import setting_of
from pyspark.sql import functions as F
from pyspark.sql import types as T

import spark_gpu_bind as sgb
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.inference.results import Converter
from spark_gpu_bind.testing import simulated_cluster

BIG, NAN, ZONE = 2**53 + 1, float("nan"), "America/New_York"
NOON, UTC = datetime.datetime(2024, 7, 1, 12), datetime.UTC
MOMENT, PERSON = pa.timestamp("us", "UTC"), pa.struct({"name": pa.string(), "age": pa.int32()})
COUNTS, PRICE = pa.map_(pa.string(), pa.int32()), pa.decimal128(10, 2)
ADA = {"name": "a", "age": 3}


@dataclasses.dataclass
class Plain:
    age: int
    name: str


class Name(enum.Enum):
    A = "a"


class Checked(pydantic.BaseModel):
    name: Name
    age: int


@pytest.fixture(scope="module")
def spark():
    conf = {"spark.sql.session.timeZone": ZONE, "spark.sql.execution.arrow.maxRecordsPerBatch": 7}
    with simulated_cluster(1, master="local[2]", conf=conf) as cluster:
        yield cluster.spark


def udf(model, returns, **options):
    return sgb.predict_udf(lambda _: model, returns, "numpy", device="cpu", **options)


@pytest.mark.parametrize(
    ("result", "kind", "expected"),
    [
        (pd.Series([7, 8]).map({7: "a"}), pa.string(), ["a", None]),
        (pd.Series([8, 8]).map({7: "a"}), pa.string(), [None, None]),
        (["a", NAN, pd.NA, pd.NaT], pa.string(), ["a", None, None, None]),
        (pd.Series([BIG, None], dtype="Int64"), pa.int64(), [BIG, None]),
        (pd.array([BIG, None], dtype="Int64"), pa.int64(), [BIG, None]),
        (pd.Series([1, NAN]), pa.int32(), [1, None]),
        (pd.Series(["a", None], dtype="category"), pa.string(), ["a", None]),
        (pd.DataFrame({"name": ["a", NAN], "age": [3, NAN]}), PERSON, [ADA, dict.fromkeys(ADA)]),
        (pd.DataFrame({"a": pd.array([BIG, None]), "b": [1, 2]}), pa.list_(pa.int64()), [[BIG, 1], [None, 2]]),
        (pd.DataFrame({"a": [BIG, 1], "b": [1.0, 2.0]}), pa.list_(pa.int64()), [[BIG, 1], [1, 2]]),
        (pd.Series([ADA, NAN]), PERSON, [ADA, None]),
        ([BIG, 2.0, True, np.int8(3)], pa.int64(), [BIG, 2, 1, 3]),
        ([2**60, 10**20, decimal.Decimal("0.1")], pa.float64(), [2**60, 10**20, 0.1]),
        ([0.1, np.float32(0.3), 2], PRICE, [decimal.Decimal(n) for n in ("0.1", "0.3", "2")]),
        (np.array([1.5, 2], "f2"), pa.float32(), [1.5, 2]),
        ([np.datetime64(NOON, "ns"), np.datetime64("NaT", "ns")], pa.timestamp("us"), [NOON, None]),
        ([NOON, NOON.replace(tzinfo=UTC), pd.Timestamp(NOON, tz="UTC")], MOMENT, [NOON.replace(hour=n, tzinfo=UTC) for n in (16, 12, 12)]),
        (np.array(["2024-07-01", "NaT"], "M8[D]"), pa.date32(), [NOON.date(), None]),
        (np.array([1, 2], "m8[h]"), pa.duration("us"), [datetime.timedelta(hours=n) for n in (1, 2)]),
        (np.array([1, 2], "m8[10ms]"), pa.duration("us"), [datetime.timedelta(seconds=n) for n in (0.01, 0.02)]),
        ([NOON.replace(2040), None, NOON.replace(9999, 12, 31)], MOMENT, [NOON.replace(2040, 7, 1, 16, tzinfo=UTC), None, NOON.replace(9999, 12, 31, 17, tzinfo=UTC)]),
        (np.array(["a\0b", "c"]), pa.string(), ["a\0b", "c"]),
        (np.ma.array([b"a\0b", b"c"], mask=[0, 1]), pa.binary(), [b"a\0b", None]),
        ([{"k": np.array(1.0)}, [("k", None)], {}], COUNTS, [[("k", 1)], [("k", None)], []]),
        ([Plain(3, "a"), Checked(**ADA), None], PERSON, [ADA, ADA, None]),
        ([[Plain(3, "a")], iter([ADA])], pa.list_(PERSON), [[ADA], [ADA]]),
        (Plain(np.array([3, 3]), ["a", "a"]), PERSON, [ADA, ADA]),
        (pa.array([{"age": 3.0, "name": "a"}] * 2), PERSON, [ADA, ADA]),
    ],
)  # fmt: skip
def test_a_result_arrives_exactly(result, kind, expected):
    column, errors = Converter(CPU, ZONE).answer(result, kind, len(expected))
    assert (column.to_pylist(), column.type, errors) == (expected, kind, {})


@pytest.mark.parametrize(
    ("good", "bad", "kind"),
    [
        ({"k": 1}, {"k": 1.75}, COUNTS),
        ({"k": 1}, {None: 1}, COUNTS),
        ({"k": 1}, [("k", 1), ("k", 2)], COUNTS),
        (1.0, 1e300, pa.float32()),
        (1.0, BIG, pa.float64()),
        (1, 2**63, pa.int64()),
        (1, "45", pa.int32()),
        ("a", 2.0, pa.string()),
        ("a", "\udc80", pa.string()),
        (1, 0.125, PRICE),
        (ADA, {"name": "a", "age": "45"}, PERSON),
        (ADA, {"name": "a"}, PERSON),
        ([[1]], np.array([[2**31]]), pa.list_(pa.list_(pa.int32()))),
        ([1], [None], pa.list_(pa.field("item", pa.int32(), nullable=False))),
        (NOON, NOON.replace(tzinfo=UTC), pa.timestamp("us")),
        (NOON, pd.Timestamp(1), pa.timestamp("us")),
        (NOON, 12, pa.timestamp("us")),
        (NOON.date(), NOON, pa.date32()),
        (None, datetime.datetime(2024, 3, 10, 2, 30), MOMENT),  # which that zone skips
        (None, datetime.datetime(2040, 3, 11, 2, 30), MOMENT),
    ],
)
def test_a_result_that_does_not_fit_is_its_own_rows_error(good, bad, kind):
    calls = []

    def model(ids):
        calls.append(len(ids))
        return [bad if n == 5 else good for n in ids]

    scorer = scoring.scorer(lambda _: model, returns=kind, report=True)
    scorer.zone = ZONE
    rows = list(scoring.task(scorer, [range(9)]))
    assert [n for n, row in enumerate(rows) if row["error"]] == [5] and calls == [9]
    assert [row["result"] for row in rows] == pa.array(
        [good] * 5 + [None] + [good] * 3, kind
    ).to_pylist()
    with pytest.raises(DataError, match=r"(?s)declared type.*for the row text = 5\."):
        list(
            scoring.task(dataclasses.replace(scorer, bad_rows=type(scorer.bad_rows)()), [range(9)])
        )


def test_one_bad_field_of_a_frame_fails_only_its_row():
    rows = scoring.scored(
        lambda n: {"name": ["a"] * 2, "age": n / 2}, [6, 7], returns=PERSON, report=True
    )
    assert [row["result"] for row in rows] == [ADA, None] and "Field 'age'" in rows[1]["error"]


def test_a_generator_may_reuse_a_buffer():
    def model(ids, buffer=np.empty(1)):  # noqa: B008
        for buffer[0] in ids:
            yield buffer

    assert scoring.scored(model, [1, 2, 3], returns=pa.list_(pa.int32())) == [[1], [2], [3]]


def test_prepare_may_reuse_a_buffer_while_a_bad_row_is_sought():
    def prepare(texts, buffer=np.empty(40, int)):  # noqa: B008
        buffer[: len(texts)] = [int(text) for text in texts]
        return buffer[: len(texts)]

    texts = [*map(str, range(13)), "x", *map(str, range(14, 40))]
    rows = scoring.scored(lambda n: n, texts, prepare=prepare, report=True)
    assert [row["result"] for row in rows] == [None if n == 13 else n for n in range(40)]


@pytest.mark.parametrize(
    "prepare",
    [
        lambda n: np.ma.masked_where(n % 3 == 0, n + BIG),
        lambda n: pd.Series(n + BIG, dtype="Int64").mask(n % 3 == 0),
        lambda n: pa.array(n + BIG, mask=n % 3 == 0),
    ],
)
def test_nulls_from_prepare_reach_the_model(prepare):
    rows = scoring.scored(lambda n: n, range(20), prepare=prepare)
    assert rows == [None if n % 3 == 0 else n + BIG for n in range(20)]


@pytest.mark.torch
@pytest.mark.parametrize(("format", "seen"), [("torch", "torch.bfloat16"), ("numpy", "float32")])
def test_bfloat16_goes_in_and_tensors_in_a_map_come_out(format, seen):
    import torch

    def prepare(numbers):
        import torch

        values = torch.tensor(numbers, dtype=torch.bfloat16)
        return values, list(values[:, None])

    def model(whole, rows):
        assert str(whole.dtype) == str(rows[0].dtype) == seen
        return [{"k": torch.as_tensor(a + b[0])} for a, b in zip(whole, rows, strict=True)]

    rows = scoring.scored(model, range(20), prepare=prepare, format=format, returns=COUNTS)
    assert rows == [[("k", 2 * n)] for n in range(20)]


def test_nested_rows_of_any_lengths_are_ragged():
    def model(rows):
        assert (rows[0].shape, rows[1].shape, rows[3][1].shape) == ((2, 2), (1, 3), (2,))
        return rows

    values = [[[1, 2], [3, 4]], [[5, 6, BIG]], None, [[7], [8, 9], None], []]
    nested = pa.list_(pa.list_(pa.int64()))
    assert scoring.scored(model, values, ragged=True, returns=nested) == values


@pytest.mark.parametrize(
    "values",
    [
        pa.array([b"a", b"\xff"]).view(pa.string()),
        pa.array([0, 3_000_000], pa.int32()).view(pa.date32()),
    ],
)
def test_an_input_that_python_cannot_hold_is_its_rows_error(values):
    rows = scoring.scored(lambda rows: [1] * len(rows), values, report=True)
    assert [(row["result"], bool(row["error"])) for row in rows] == [(1, False), (None, True)]


def test_a_decimal_that_a_double_would_cut_is_its_rows_error():
    values = pa.array([decimal.Decimal(n) for n in (7, BIG)], pa.decimal128(20))
    rows = scoring.scored(lambda n: n, values, report=True)
    assert rows[0]["result"] == 7 and "Cast it to bigint" in rows[1]["error"]


@pytest.mark.versions
@pytest.mark.parametrize("mapped", [True, False])
def test_large_integers_nans_and_null_structs_pass_exactly(spark, mapped):
    table = spark.range(0, 20, 1, 1).selectExpr(
        f"nullif(id, 9) + {BIG} n",
        "if(id = 3, double('nan'), 1d) x",
        f"if(id = 4, null, struct(nullif(id, 5) + {BIG} m)) s",
    )
    same = udf(
        lambda n, x, s: [
            None if r["m"] is None else {"n": a, "m": r["m"]} for a, r in zip(n, s, strict=True)
        ],
        "n long, m long",
        skip_nulls=True,
        direct_read=mapped,
    )
    expected = [None if n in (4, 5, 9) else (n + BIG, n + BIG) for n in range(20)]
    assert [row[0] for row in table.select(same("n", "x", "s")).collect()] == expected
    rows = (
        udf(lambda n: n, "long", direct_read=mapped)
        .with_column(table, "y", "n", error_col="e")
        .collect()
    )
    assert [(row.y, bool(row.e)) for row in rows] == [(row.n, row.n is None) for row in rows]


def random_time(chance):
    return datetime.datetime(1990, 1, 1, 4) + datetime.timedelta(
        chance.randint(0, 15000), chance.randint(0, 60000), chance.randint(0, 10**6)
    )


LEAVES = SCALARS | {
    T.TimestampType(): random_time,
    T.TimestampNTZType(): random_time,
    T.DayTimeIntervalType(): lambda chance: datetime.timedelta(
        microseconds=chance.randint(-(10**12), 10**12)
    ),
}


def random_kind(chance, depth=0):
    pick = chance.random() if depth < 3 else 1
    if pick < 0.2:
        return T.ArrayType(random_kind(chance, depth + 1))
    if pick < 0.3:
        return T.MapType(T.StringType(), random_kind(chance, depth + 1))
    if pick < 0.45:
        return T.StructType([T.StructField(f, random_kind(chance, depth + 1)) for f in "pq"])
    return chance.choice(list(LEAVES))


def random_value(chance, kind):
    if chance.random() < 0.15:
        return None
    if isinstance(kind, T.ArrayType):
        return [random_value(chance, kind.elementType) for _ in range(chance.randint(0, 3))]
    if isinstance(kind, T.MapType):
        return {key: random_value(chance, kind.valueType) for key in "ab"[: chance.randint(0, 2)]}
    if isinstance(kind, T.StructType):
        return {field.name: random_value(chance, field.dataType) for field in kind}
    return LEAVES[kind](chance)


@pytest.mark.versions
@pytest.mark.parametrize("seed", range(6))
def test_generated_values_come_out_as_from_a_pandas_udf_and_go_in_unchanged(spark, seed):
    chance = random.Random(seed)
    kind = T.StructType([T.StructField(f"v{n}", random_kind(chance)) for n in range(12)])
    values = [{f.name: random_value(chance, f.dataType) for f in kind} for _ in range(30)]

    @F.pandas_udf(kind)
    def stock(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        for ids in batches:
            frame = pd.DataFrame([values[n] for n in ids], dtype=object)
            yield frame.astype({f.name: "M8[ns]" for f in kind if f.dataType == T.TimestampType()})

    ours = udf(lambda ids: [values[n] for n in ids], kind, batch_size=11)
    echo = udf(lambda rows: rows, kind, direct_read=seed % 2 == 0)
    table = spark.range(0, 30, 1, 1).select(stock("id").alias("stock"), ours("id").alias("ours"))
    rows = table.withColumn("echo", echo("stock")).collect()
    for row in rows:
        for ours, echoed, wanted in zip(row.ours, row.echo, row.stock, strict=True):
            assert repr(ours) == repr(echoed) == repr(wanted)


@pytest.mark.versions
def test_a_naive_time_is_read_in_the_zone_that_the_session_has_when_it_runs(spark):
    noon = udf(lambda ids: [NOON] * len(ids), "timestamp")("id").cast("long")
    for zone in (ZONE, "Asia/Tokyo"):
        with setting_of(spark, "spark.sql.session.timeZone", zone):
            assert (
                spark.range(1).select(noon).first()[0]
                == NOON.replace(tzinfo=zoneinfo.ZoneInfo(zone)).timestamp()
            )


@pytest.mark.parametrize("shared", [False, True])
def test_a_scorer_keeps_the_version_that_it_had_when_first_used(spark, shared):
    weights, offset = [1], spark.sparkContext.broadcast(100)

    def load(_):
        return lambda ids: ids * weights[0] + offset.value

    score = sgb.predict_udf(
        load, "long", "numpy", device="cpu", shared=shared, prepare=lambda n: n * weights[0]
    )
    score("id")
    weights[0] = 2
    spark.range(1).select(F.udf(str)("id")).collect()  # Spark then forgets the broadcast
    assert spark.range(0, 8, 1, 8).select(score("id")).collect() == [(100 + n,) for n in range(8)]


@pytest.mark.parametrize("shared", [False, True])
def test_each_scorer_has_its_own_cached_values(spark, shared):
    def scorer(version):
        def add(numbers):
            return numbers + sgb.cached("tokenizer", lambda: version)

        return udf(add, "long", prepare=add, shared=shared)

    for version in (1, 2):
        assert set(spark.range(0, 4, 1, 4).select(scorer(version)(F.lit(0))).collect()) == {
            (2 * version,)
        }


@pytest.mark.versions
def test_an_accumulator_counts_every_row_or_is_refused(spark):
    seen = spark.sparkContext.accumulator(0)

    def model(ids):
        seen.add(len(ids))
        return ids

    table, score = spark.range(0, 1000, 1, 10), udf(model, "long")
    for jobs in (1, 2):
        table.select(score("id")).collect()
        assert seen.value == 1000 * jobs
    for refused in (udf(model, "long", shared=True), udf(abs, "long", prepare=model)):
        with pytest.raises(SettingError, match="accumulator cannot count"):
            refused("id")
