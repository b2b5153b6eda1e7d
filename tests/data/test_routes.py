"""The mapped route must give exactly the rows that Spark would send, and leave nothing behind."""

import contextlib
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from generated import PLANS, assert_routes_agree, delivered, plain, random_table, route_of
from harness import eventually, setting_of
from pyspark import TaskContext
from pyspark.ml.linalg import DenseVector, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types as T

import spark_gpu_bind as sgb
from spark_gpu_bind.data.sources import lanes
from spark_gpu_bind.data.sources.delivery import deliver
from spark_gpu_bind.driver.jobs import own_error_in
from spark_gpu_bind.errors import DataError, RankError
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import faults, simulated_cluster

WIDE = "array_repeat(id + 0d, 500) x"  # 4 kB a row
BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"


@pytest.fixture(scope="module")
def spark():
    """Two executors, so that a rank's blocks also come from the other one."""
    conf = {BATCH_ROWS: 300, "spark.task.maxFailures": 2}
    with simulated_cluster(2, executors=2, task_gpus=2, conf=conf) as cluster:
        yield cluster.spark


def scorer(model=lambda x: x[:, -1], returns="double", **options):
    return sgb.predict_udf(lambda _: model, returns, "numpy", device="cpu", **options)


def wide(spark, rows=3000, partitions=2):
    return spark.range(0, rows, 1, partitions).selectExpr("id", WIDE)


def wrong_rows(scored):
    assert route_of(scored.select("y")) == "mapped"
    return scored.where("not y <=> id").count()


def lanes_of(*pids):
    found = []
    for pid in pids or faults.own_processes():
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "spark-gpu-bind-lane-" in (target := os.readlink(link)):
                        found.append((target, link.stat().st_mode & 0o777, link.stat().st_size))
    return found


def blocks_on_disk(spark):
    return list(Path(spark.conf.get("spark.local.dir")).glob("**/broadcast_???????????????????_*"))


def a_model_takes(kind):
    """NumPy has no null integer, and no number of 30 digits."""
    element = kind.elementType if isinstance(kind, T.ArrayType) else kind
    if element == T.DecimalType(30, 0):
        return False
    return isinstance(element, T.FractionalType | T.StringType | T.BinaryType | T.DateType)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.versions), 1]
    + [
        pytest.param(seed, marks=[pytest.mark.slow, pytest.mark.thorough])
        for seed in range(2, len(PLANS))
    ],
)
@pytest.mark.lowest
def test_both_routes_give_sparks_rows_for_generated_tables_and_plans(spark, seed):
    frame = list(PLANS.values())[seed](random_table(spark, seed))
    taken = [f.name for f in frame.schema if a_model_takes(f.dataType)]
    assert_routes_agree(frame, random.Random(seed).sample(["id", *taken], len(taken) + 1))


def test_rows_of_one_size_are_read_right_whether_or_not_their_layouts_agree(spark):
    frame = spark.range(0, 500, 1, 1).selectExpr(
        "transform(sequence(0, 69), n -> nullif(float(id + n), float(id * 7 % 90))) with_nulls",
        "array_repeat(id, int(id % 4 + 1)) grows",
        "struct(array(id, 2), lpad(id, 5, '0')) moves",
        "array_repeat(id, int(4 - id % 4)) shrinks",
        "array_repeat(id, 0) empty",
        "array_repeat(tinyint(id % 100), int(id % 8 + 1)) padded",
        "array(array(id, 1), array(2, id)) nested",
        "struct(if(id % 3 = 0, null, id), array(id % 2 = 0), decimal(id) * 1000000000000000) inner",
    )
    assert delivered(frame, 1, balance=False) == [[repr(plain(row)) for row in frame.collect()]]


@pytest.mark.lowest
def test_both_routes_give_each_rank_the_same_rows_evenly_and_keep_the_time_zone(spark):
    with setting_of(spark, "spark.sql.session.timeZone", "Asia/Tokyo"):
        frame = spark.range(0, 1001, 1, 3).selectExpr("id % 2 odd", "timestamp_seconds(id) at")
        mapped, arrow = (delivered(frame, direct_read=choice) for choice in (True, False))
        hours = scorer(lambda at, odd: [moment.hour for moment in at], "int")("at", "odd")
        assert {row[0] for row in frame.select(hours).collect()} == {9}
    assert mapped == arrow and "Tokyo" in mapped[0][0]
    assert list(map(len, mapped)) == [501, 500]
    assert 200 < sum(row.startswith("[1,") for row in mapped[0]) < 300


@pytest.mark.versions
def test_a_ranks_blocks_are_files_that_go_when_it_ends_or_fails(spark):
    folder = spark.conf.get("spark.local.dir")

    def look(ctx):
        return ctx.rows, len(list(Path(folder).glob("**/broadcast_???????????????????_*")))

    (rows, blocks), _ = sgb.run(look, wide(spark, 12_000), 2, device="cpu", balance=False)
    assert rows == 6000 and blocks == 6
    assert eventually(lambda: not blocks_on_disk(spark))
    with pytest.raises(Exception, match="ZeroDivisionError"):
        sgb.run(lambda ctx: 1 / 0, wide(spark), device="cpu")
    assert eventually(lambda: not blocks_on_disk(spark))


@pytest.mark.versions
def test_a_table_that_lies_on_the_driver_takes_both_ways(spark):
    """Spark's optimizer computes such a table's expressions itself, outside any task."""
    table = spark.sql("from values (1, 1d), (2, 2d), (3, 3d) t(id, x) select id, array(x) x")
    assert sgb.run(lambda ctx: ctx.rows, table.where("id > 0"), 2, device="cpu") in ([1, 2], [2, 1])
    assert wrong_rows(table.withColumn("y", scorer()("x"))) == 0


def test_lost_blocks_are_an_error_and_never_missing_rows(spark):
    rows = deliver(wide(spark, 100), 1, balance=True, mapped=True)
    rows.partitions.collect()  # the shuffle keeps the blocks' names
    rows.release()
    assert eventually(lambda: not blocks_on_disk(spark))
    with pytest.raises(Exception, match="Rows for a rank were lost") as caught:
        rows.partitions.collect()
    assert isinstance(own_error_in(caught.value), RankError)


@pytest.mark.lowest
def test_a_retried_input_task_gives_a_rank_its_rows_once(spark):
    @F.udf("long", useArrow=False)
    def failing_once(number):
        assert number != 5000 or TaskContext.get().attemptNumber()
        return number

    frame = spark.range(0, 6000, 1, 1).select(failing_once("id").alias("id")).selectExpr("id", WIDE)
    ids = sgb.run(
        lambda ctx: next(ctx.batches(9999, "numpy"))["id"].tolist(),
        frame,
        device="cpu",
        balance=False,
    )
    assert ids == [list(range(6000))]


@pytest.mark.versions
def test_rows_lie_in_a_private_lane_that_goes_with_its_task(spark):
    def model(x):
        return [repr(lanes_of(os.getpid()))] * len(x)

    seen = wide(spark, partitions=1).select(scorer(model, "string", batch_size=100)("x"))
    text = seen.collect()[1000][0]
    assert "(deleted)', 384," in text  # no name, and mode 0600
    assert eventually(lambda: not lanes_of())
    assert len(wide(spark, 10**7).select(scorer()("x")).limit(3).collect()) == 3
    assert eventually(lambda: not lanes_of())


@pytest.mark.versions
def test_a_slow_model_fills_the_lane_many_times_over_and_gets_every_row(spark):
    def model(x):
        time.sleep(1 if x[0, 0] == 0 else 0)
        assert sum(size for _, _, size in lanes_of(os.getpid())) < 5 << 20
        return x

    frame = spark.range(0, 1_200_000, 1, 1)
    echo = scorer(lambda x: model(x[:, None])[:, 0], "long")
    with setting_of(spark, BATCH_ROWS, 400_000):
        assert wrong_rows(frame.withColumn("y", echo("id"))) == 0
    assert wrong_rows(frame.withColumn("y", echo("id"))) == 0


@pytest.mark.versions
@pytest.mark.skipif(spark_version() < (4, 0), reason="Spark 3.5 cuts batches only by their rows")
def test_a_model_starts_on_large_rows_before_spark_has_read_a_batch_of_them(spark, tmp_path):
    def photographs(batches):
        ids = pd.concat(batches).id
        for part in (ids[:400], ids[400:]):
            yield pd.DataFrame({"id": part, "x": [b"%100000d" % n for n in part]})
            assert eventually((tmp_path / "called").exists)

    def model(x):
        (tmp_path / "called").touch()
        return list(map(int, x))

    frame = spark.range(0, 500, 1, 1).mapInPandas(photographs, "id long, x binary")
    with setting_of(spark, BATCH_ROWS, 10_000):
        assert wrong_rows(frame.withColumn("y", scorer(model, "long", batch_size=64)("x"))) == 0


@pytest.mark.versions
def test_udfs_below_and_above_a_scorer_keep_the_sessions_batches(spark):
    @F.pandas_udf("long")
    def batch_rows(x: pd.Series) -> pd.Series:
        return pd.Series(len(x), x.index)

    below = wide(spark, 1200).withColumn("below", batch_rows("x")).coalesce(1)
    scored = below.withColumn("y", scorer()(F.concat("x", F.array("below"))))
    above = scored.select("y", batch_rows(F.concat("x", F.array("y"))))
    assert set(map(tuple, above.collect())) == {(300, 300)}


@pytest.mark.versions
@pytest.mark.lowest
def test_arrays_come_back_whole_at_every_width_and_with_nulls_anywhere(spark):
    kinds = ["tinyint", "smallint", "int", "bigint", "float", "double", "decimal(19,0)"]

    def numbers(seed):
        chance = random.Random(seed)
        nulls, length = chance.choice([0, 0, 0, 0.02, 1]), chance.choice([0, 1, 7, 8, 9, 65, 384])
        values = [
            None if chance.random() < nulls else chance.randint(-99, 99) for _ in range(length)
        ]
        return None if chance.random() < 0.1 else values

    def record(seed):
        arrays = [numbers(seed + n) for n in range(len(kinds))]
        return (None if seed % 11 == 0 else (str(seed), *arrays, [arrays[0]]), arrays[1])

    fields = ", ".join(f"a{n}: array<{kind}>" for n, kind in enumerate(kinds))
    for returns, make in [
        ("array<float>", numbers),
        (f"many struct<text: string, {fields}, nested: array<array<int>>>, b array<int>", record),
        (VectorUDT(), lambda seed: None if seed % 7 == 0 else DenseVector(range(seed % 40))),
    ]:
        score = scorer(lambda ids, make=make: [*map(make, ids.tolist())], returns, batch_size=97)
        scored = spark.range(0, 400, 1, 1).select(score("id"))
        assert route_of(scored) == "mapped"
        assert [row[0] for row in scored.collect()] == [*map(make, range(400))]


@pytest.mark.versions
def test_nan_and_null_stay_apart_in_results(spark):
    values = [1.0, float("nan"), None]
    returns = "one double, floats array<float>, doubles array<double>"
    score = scorer(lambda _: (values, [values] * 3, [values] * 3), returns)
    rows = spark.range(0, 3, 1, 1).select(score("id").alias("y")).select("y.*").collect()
    assert repr([*map(tuple, rows)]) == repr([(value, values, values) for value in values])


def test_large_rows_after_small_ones_keep_the_limit_on_a_batch(spark):
    texts = spark.range(0, 3200, 1, 1).selectExpr("repeat('x', if(id < 3000, 1, 500000)) text")
    sizes = scorer(lambda text: [sum(map(len, text))] * len(text), "long")("text")
    assert 60 << 20 < texts.select(F.max(sizes)).first()[0] <= 64 << 20


@pytest.mark.versions
def test_places_stay_right_whatever_the_query_does_around_a_scorer(spark):
    first, second, frame = scorer(), scorer(lambda x: x[:, 0] * 2), wide(spark)
    scored = frame.withColumn("y", first("x"))
    both = frame.select("id", (second("x") - first("x")).alias("y"))
    chained = frame.withColumn("y", second(F.array(first("x"))) / 2)
    shuffled = scored.join(scored.selectExpr("id", "y z").hint("merge"), "id")
    for query in (both, chained, shuffled.selectExpr("id", "2 * y - z y"), scored.limit(2000)):
        assert wrong_rows(query) == 0
    pairs = scored.select("id", "y").rdd
    assert pairs.zip(pairs).filter(lambda pair: {*pair[0], *pair[1]} != {pair[0].id}).count() == 0
    cached = scored.cache()
    assert [cached.where("y = id").count() for _ in range(2)] == [3000, 3000]
    cached.unpersist()


def test_a_reader_that_expects_places_takes_nothing_else_for_rows():
    with pytest.raises(DataError, match="come between the rows' sender and the scorer"):
        next(lanes.with_rows([[pa.array([bytes(12)])]]))


def test_a_retry_reads_its_own_lane(spark):
    def model(x):
        task = TaskContext.get()
        if x[0, 0] > task.partitionId() * 750 + 300 and not task.attemptNumber():
            assert task.partitionId() != 1
        return x[:, 0]

    scored = wide(spark, partitions=4).withColumn("y", scorer(model, batch_size=100)("x"))
    assert scored.where("y = id").count() == 3000
    assert eventually(lambda: not lanes_of())


@pytest.mark.versions
def test_a_filter_on_the_result_scores_each_row_once_and_others_reach_the_scan(spark, tmp_path):
    spark.range(0, 800, 1, 2).selectExpr("id", "id % 2 odd", "id v").write.parquet(f"{tmp_path}/t")
    table, calls = spark.read.parquet(f"{tmp_path}/t"), tmp_path / "calls"

    def counting(ids):
        with calls.open("a") as file:
            file.write("." * len(ids))
        return ids

    score = scorer(counting, "long")
    spark.udf.register("score", score)
    table.createOrReplaceTempView("t")
    for scored in (
        table.withColumn("s", score("id")),
        table.withColumn("x", F.col("id") * 1).withColumn("s", score("x")),
        score.with_column(table, "s", "id", direct_read=False),
        table.join(spark.range(800), "id").withColumn("s", score("v")),
        spark.sql("select *, score(id) s from t"),
    ):
        calls.write_text("")
        chosen = scored.where("s > 0 and s < 799 and odd = 1")
        assert sorted((row.id, row.s) for row in chosen.collect()) == [
            (n, n) for n in range(1, 799, 2)
        ]
        assert len(calls.read_text()) == 400
        assert "EqualTo(odd,1)" in chosen._jdf.queryExecution().executedPlan().toString()
    assert table.select(F.sum(score("id"))).first()[0] == 799 * 400


def test_a_large_model_and_later_jars_keep_the_route_and_other_udfs_are_left_alone(spark, tmp_path):
    weights = np.ones(1 << 18)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/note").touch()
    spark.sql(f"add jar '{shutil.make_archive(tmp_path / 'other', 'zip', tmp_path / 'in')}'")
    assert wrong_rows(wide(spark).withColumn("y", scorer(lambda x: x[:, 0] * weights[9])("x"))) == 0

    @F.pandas_udf("long")
    def predict(ids: pd.Series) -> pd.Series:
        return ids

    assert route_of(spark.range(9).select(predict("id"))) == "Arrow"


def test_without_the_java_the_arrow_route_serves_with_one_warning(spark):
    other = spark.newSession()
    other.conf.set("spark.sql.catalog.spark_gpu_bind", "not.Loadable")
    scorer(direct_read=False).with_column(wide(other), "y", "x")  # which chose that route itself
    with pytest.warns(UserWarning, match="Rows go through Arrow.*not.Loadable") as caught:
        scored = scorer().with_column(wide(other), "y", "x")
        assert sum(map(len, delivered(other.range(10)))) == 10
    assert sum("through Arrow" in str(warning.message) for warning in caught) == 1
    assert route_of(scored) == "Arrow" and scored.where("y = id").count() == 3000
    with pytest.warns(UserWarning, match="does not carry column 'm', a map"):
        assert delivered(spark.range(1).selectExpr("map(id, 2) m"), 1) == [["[[[0, 2]]]"]]


def test_lanes_go_when_a_job_is_cancelled_or_its_executor_is_killed(spark):
    stuck = wide(spark, partitions=1).select(scorer(lambda x: time.sleep(300), batch_size=9)("x"))

    def attempt():
        with contextlib.suppress(Exception):
            stuck.collect()

    for kill in (False, True):
        job = threading.Thread(target=attempt)
        job.start()
        assert eventually(lambda: len(lanes_of()) >= 2)  # the JVM's, and the worker's
        if kill:
            executors = [pid for pid, role in faults.own_processes().items() if role == "executor"]
            os.kill(next(filter(lanes_of, executors)), signal.SIGKILL)
        spark.sparkContext.cancelAllJobs()
        job.join()
        assert eventually(lambda: not lanes_of())
    assert not list(Path("/dev/shm").glob("spark-gpu-bind-lane-*"))
