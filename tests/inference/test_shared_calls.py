"""Calls in flight on Spark, and merged partitions. One simulated GPU runs two tasks at once."""

import asyncio
import os
import time
from pathlib import Path

import pytest
from harness import eventually, gone, setting_of
from pyspark import TaskContext
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.driver.jobs import BackgroundJob
from spark_gpu_bind.errors import EngineError
from spark_gpu_bind.testing import simulated_cluster, touch_gpu


@pytest.fixture(scope="module")
def cluster():
    conf = {"spark.task.maxFailures": 2}
    with simulated_cluster(2, addresses=["1"], task_gpus=0.5, conf=conf) as cluster:
        yield cluster


def each_row(model, returns="long", shared=True, **options):
    return sgb.predict_udf(lambda _: model, returns, each_row=True, shared=shared, **options)


async def same(value):
    return value


def column(frame):
    return [row[0] for row in frame.collect()]


@pytest.mark.versions
def test_concurrency_counts_the_calls_of_all_tasks_on_their_own_gpu(cluster):
    flying, full = set(), asyncio.Event()

    async def model(number):
        flying.add(number)
        at_once = len(flying)
        if at_once == 30:  # which neither task has rows for
            await asyncio.sleep(0.3)
            full.set()
        await asyncio.wait_for(full.wait(), 60)
        flying.remove(number)
        return number, at_once, touch_gpu()

    ask = each_row(model, "id long, at_once int, gpu string", concurrency=30)
    rows = column(cluster.spark.range(0, 40, 1, 2).select(ask("id")))
    assert [row.id for row in rows] == list(range(40)) and max(r.at_once for r in rows) == 30
    assert {row.gpu for row in rows} == {cluster.machine.uuids[1]}


def test_a_cancelled_jobs_calls_are_cancelled_in_a_model_that_lives_on(spark, tmp_path):
    async def model(number):
        if number >= 0:
            Path(tmp_path, f"began-{number}").write_text(str(os.getpid()))
            try:
                await asyncio.sleep(600)
            finally:
                Path(tmp_path, f"ended-{number}").touch()
        return os.getpid()

    ask = each_row(model, concurrency=6)
    job = BackgroundJob(spark, spark.range(0, 1000, 1, 2).select(ask("id")).collect)
    assert eventually(lambda: len(os.listdir(tmp_path)) == 6)
    job.cancel()
    assert eventually(lambda: len(list(tmp_path.glob("ended-*"))) >= 6)
    (pid,) = column(spark.range(-1, 0).select(ask("id")))
    began = list(tmp_path.glob("began-*"))
    assert len(began) == len(list(tmp_path.glob("ended-*"))) <= 12  # the other task's may start
    assert {file.read_text() for file in began} == {str(pid)}


@pytest.mark.thorough
def test_a_call_that_cannot_be_cancelled_ends_the_process(spark, tmp_path):
    def model(number):
        if number:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)
        return 7

    ask = each_row(model)
    job = BackgroundJob(spark, spark.range(1, 2).select(ask("id")).collect)
    (pid,) = eventually(lambda: os.listdir(tmp_path))
    job.cancel()
    assert gone(int(pid)) and column(spark.range(1).select(ask("id"))) == [7]


def test_a_dead_engine_fails_its_tasks_in_its_own_words_and_the_retry_gets_a_new_one(
    spark, tmp_path
):
    def load(_):
        (tmp_path / str(os.getpid())).touch()
        is_first = len(os.listdir(tmp_path)) == 1

        async def model(number):
            if number < 0 or (is_first and number == 5):
                raise EngineError("the core has melted")
            await asyncio.sleep(600 * is_first)
            return number

        return model

    ask = sgb.predict_udf(load, "long", each_row=True, shared=True)
    answered = ask.with_column(spark.range(0, 20, 1, 2), "y", "id", error_col="error")
    assert column(answered.select("y")) == list(range(20)) and len(os.listdir(tmp_path)) == 2
    with pytest.raises(Exception, match="EngineError: the core has melted"):
        ask.with_column(spark.range(-1, 0), "y", "id", error_col="error").collect()


def test_a_slow_load_is_no_idle_stage(spark):
    slow = sgb.predict_udf(lambda _: time.sleep(4) or same, "long", each_row=True, shared=True)
    assert column(spark.range(0, 1, 1, 1).select(slow("id"))) == [0]
    report = sgb.audit(spark)
    used = max(report.executors[0].stages, key=lambda used: used.loading_seconds)
    assert used.loading_seconds > 2.5
    is_advised = any(line.startswith(f"Stage {used.stage} held ") for line in report.advice)
    assert not is_advised or used.held_seconds - used.loading_seconds >= 2  # on a slow host


@pytest.fixture(scope="module")
def ask():
    return each_row(same, concurrency=100)  # so a task takes up to 1,600 rows


def tasks(frame):
    return frame._jdf.queryExecution().toRdd().getNumPartitions()


@pytest.mark.versions
def test_small_partitions_share_a_task_and_keep_their_order(spark, ask, tmp_path):
    small = spark.range(0, 640, 1, 64)
    scored = small.select(ask("id"), "id")
    assert tasks(scored) == 2 and column(scored) == list(range(640))
    assert tasks(spark.range(0, 7000, 1, 64).select(ask("id"))) == 6
    assert tasks(spark.range(0, 10**6, 1, 64).select(ask("id"))) == 64
    assert tasks(small.select(each_row(same, merge_partitions=False)("id"))) == 64
    assert tasks(small.repartition(9).select(ask("id"))) == 2

    # Bytes would tell of ten times as many rows.
    wide = spark.range(0, 800, 1, 8).withColumn(
        "pad", F.expr("array_join(transform(sequence(1, 30), n -> uuid()), '')")
    )
    wide.write.parquet(folder := str(tmp_path / "rows"))
    with setting_of(spark, "spark.sql.files.maxPartitionBytes", "1m"):
        files = spark.read.parquet(folder).where("pad != ''")
        assert tasks(files) == 8 and tasks(files.select(ask("id"))) == 2
        assert column(files.select(ask("id"))) == column(files.select("id"))


@pytest.mark.versions
def test_operators_after_merged_partitions_still_get_the_rows_that_they_need(spark, ask):
    keyed = spark.range(0, 200, 1, 8).withColumn("k", F.col("id") % 10).repartition(8, "k")
    scored = keyed.withColumn("y", ask("id"))
    sums = scored.groupBy("k").agg(F.sum("y").alias("y"))
    assert sorted(map(tuple, sums.collect())) == [(k, sum(range(k, 200, 10))) for k in range(10)]
    assert column(scored.orderBy(F.desc("y")).select("y")) == list(range(199, -1, -1))
    with setting_of(spark, "spark.sql.autoBroadcastJoinThreshold", "-1"):
        joined = scored.join(spark.range(5).toDF("k").repartition(8, "k"), "k")
        assert sorted(column(joined.select("y"))) == [n for n in range(200) if n % 10 < 5]


def test_partitions_stay_apart_where_a_result_could_tell(spark, ask):
    small = spark.range(0, 64, 1, 8)
    scored = small.withColumn("y", ask("id"))
    where = F.udf(lambda: TaskContext.get().partitionId(), "long").asNondeterministic()
    for frame in [
        scored.withColumn("n", F.monotonically_increasing_id()),
        scored.withColumn("n", F.rand(1)),
        scored.sample(0.5, 1),
        scored.mapInArrow(lambda batches: batches, scored.schema),
        small.sortWithinPartitions(F.desc("id")).select(ask("id")),
        small.select(ask(where())),
        small.mapInArrow(lambda batches: batches, small.schema).select(ask("id")),
        small.select(F.explode(F.sequence("id", F.lit(10**6))).alias("id")).select(ask("id")),
    ]:
        assert tasks(frame) == 8
    assert tasks(scored.withColumn("z", ask(F.col("y") + 1))) == 2
    assert (
        tasks(
            spark.createDataFrame(spark.sparkContext.parallelize([(1,)] * 8, 8), "id long").select(
                ask("id")
            )
        )
        == 2
    )


def test_a_model_that_is_not_shared_has_calls_in_flight_in_each_worker(spark):
    ask = each_row(same, shared=False, concurrency=8, timeout=60)
    assert column(spark.range(0, 600, 1, 3).select(ask("id"))) == list(range(600))


def test_a_stream_of_files_is_merged_and_scored(spark, ask, tmp_path):
    spark.range(0, 80, 1, 8).write.parquet(folder := str(tmp_path / "rows"))
    scored = spark.readStream.schema("id long").parquet(folder).select(ask("id").alias("y"))
    writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "state"))
    with setting_of(spark, "spark.sql.files.maxPartitionBytes", "1m"):
        writer.trigger(availableNow=True).start(str(tmp_path / "out")).awaitTermination()
    written = spark.read.parquet(str(tmp_path / "out"))
    assert sorted(column(written)) == list(range(80)) and len(written.inputFiles()) == 2


@pytest.mark.slow
def test_large_results_of_small_rows_reach_the_jvm_in_pieces(spark):
    async def draw(number):  # two whole batches would not fit in the JVM's memory
        return f"{1000 // number:4}" * (3 << 18)

    drawn = each_row(draw, "string").with_errors()("id")
    ends = F.concat(F.left(drawn.result, F.lit(4)), F.right(drawn.result, F.lit(4)))
    found = column(spark.range(0, 600, 1, 1).select(F.coalesce(ends, drawn.error)))
    assert "ZeroDivisionError" in found[0]
    assert found[1:] == [f"{1000 // number:4}" * 2 for number in range(1, 600)]
