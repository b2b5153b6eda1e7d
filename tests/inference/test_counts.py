"""What scorers count is exact: the result in Python and on the SQL page, the work in Prometheus."""

import asyncio
import html
import json
import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import eventually, setting_of, thorough
from pyspark import TaskContext
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.inference.calls import count_tokens
from spark_gpu_bind.testing import simulated_cluster

pytestmark = pytest.mark.versions


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    return tmp_path_factory.mktemp("metrics")


@pytest.fixture(scope="module")
def spark(metrics):
    """With one slot, partitions run in their order, and the one worker stays warm."""
    conf = {"spark.executorEnv.SPARK_GPU_BIND_METRICS_DIR": metrics, "spark.task.maxFailures": 3}
    with simulated_cluster(1, cores=1, conf=conf) as cluster:
        assert sgb.scoring_counts(cluster.spark) == []
        yield cluster.spark


def scorer(model, returns="long", **options):
    name = f"m{uuid.uuid4().hex[:8]}"
    return sgb.predict_udf(lambda _: model, returns, "numpy", name=name, **options)


def counts_of(spark, score):
    return [each for each in sgb.scoring_counts(spark) if each.scorer == score.name]


def on_sql_page(spark, counts):
    """The figures of the scorer's node, as the page has them once its query has ended."""
    store = spark._jsparkSession.sharedState().statusStore()
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty(120_000)
    values = store.executionMetrics(counts.query).mkString("\0").split("\0")
    values = dict(each.split(" -> ", 1) for each in values)
    nodes = store.planGraph(counts.query).allNodes()
    nodes = map(nodes.apply, range(nodes.size()))
    (metrics,) = [node.metrics() for node in nodes if node.name() == f"Scorer {counts.scorer}"]
    metrics = map(metrics.apply, range(metrics.size()))
    return {each.name(): values.get(str(each.accumulatorId())) for each in metrics}


def for_prometheus(spark, metrics, score, figure):
    """The sampler has seen every earlier task once it has written a later one's figures."""

    def value(name, figure):
        text = "".join(path.read_text() for path in metrics.glob("*.prom"))
        found = re.findall(rf'scorer_{figure}_total{{.*scorer="{name}"}} (.*)', text)
        return found and float(found[0])

    later = scorer(lambda ids: ids)
    spark.range(0, 1, 1, 1).select(later("id")).collect()
    assert eventually(lambda: value(later.name, "rows"))
    return value(score.name, figure)


def is_first_time(path):
    return not path.exists() and not path.touch()


@pytest.mark.parametrize(
    "options",
    [{}, {"direct_read": False}, {"shared": True, "prepare": lambda ids: ids}],
    ids=["mapped", "Arrow", "shared"],
)
def test_rows_errors_batches_and_times_are_counted(spark, metrics, options):
    def load(_):
        time.sleep(0.2)
        return lambda ids: time.sleep(0.02) or [1 // int(n % 25) for n in ids]

    name = f"m{uuid.uuid4().hex[:8]}"
    options = {"batch_size": 10, "merge_partitions": False, "name": name, **options}
    score = sgb.predict_udf(load, "long", "numpy", **options)
    rows = score.with_column(spark.range(0, 50, 1, 2), "y", "id", error_col="e").collect()
    (counts,) = counts_of(spark, score)
    assert (counts.rows, counts.errors, counts.batches) == (50, 2, 6)
    assert counts.errors == sum(row.e is not None for row in rows)
    assert counts.loading_seconds >= 0.2 and counts.model_seconds >= 0.1
    assert min(counts.reading_seconds, counts.preparing_seconds, counts.writing_seconds) > 0
    assert (counts.prompt_tokens, counts.calls_in_flight) == (0, None)
    page = on_sql_page(spark, counts)
    assert [page["rows scored"], page["rows with an error"]] == ["50", "2"]
    assert page["time in the model"] and page["data sent to Python workers"]
    assert page["prompt tokens"] is None
    assert for_prometheus(spark, metrics, score, "errors") == 2


@pytest.mark.parametrize("shared", [False, True])
def test_tokens_and_calls_in_flight_are_counted(spark, metrics, shared):
    async def model(number):
        await asyncio.sleep(0.01)
        count_tokens(100, int(number))
        return 1 // int(number)

    score = scorer(model, each_row=True, concurrency=4, shared=shared)
    score.with_column(spark.range(0, 40, 1, 2), "y", "id", error_col="e").collect()
    (counts,) = counts_of(spark, score)
    assert (counts.rows, counts.errors) == (40, 1)
    assert (counts.prompt_tokens, counts.answer_tokens) == (4000, 780)
    assert 1 <= counts.calls_in_flight <= counts.calls_to_fill == 4
    assert on_sql_page(spark, counts)["answer tokens"] == "780"
    assert for_prometheus(spark, metrics, score, "prompt_tokens") == 4000


def test_each_call_in_a_task_and_each_query_has_its_own_counts(spark):
    first, second = scorer(lambda ids: ids), scorer(lambda ids: ids, direct_read=False)
    kept = spark.range(0, 40, 1, 4).select(first("id").alias("y")).where("y % 2 = 0")
    frame = kept.select(second("y").alias("z")).where("z < 20").select(first(F.col("z") + 99))
    for _ in range(2):
        frame.coalesce(1).collect()
    assert [frame.rdd.count(), frame.rdd.count()] == [10, 10]
    assert [each.rows for each in counts_of(spark, second)] == [20] * 4
    assert sorted(each.rows for each in counts_of(spark, first)) == [10] * 4 + [40] * 4
    earlier, later, *of_rdd = (each.query for each in counts_of(spark, second))
    assert earlier < later and of_rdd == [None, None]


def test_a_task_that_a_limit_ends_counts_what_it_has_scored(spark):
    score = scorer(lambda ids: time.sleep(60 * int(ids[0] > 0)) or ids, batch_size=4)
    assert spark.range(0, 9, 1, 1).select(score("id").alias("y")).where("y = 1").take(1) == [(1,)]
    assert [each.rows for each in counts_of(spark, score)] == [4]


@pytest.mark.parametrize("ending", ["failed", "killed"])
def test_an_attempt_that_does_not_succeed_counts_only_as_work(spark, metrics, tmp_path, ending):
    """Spark kills the slower of a task and its speculative copy in this way."""

    def model(ids):
        if ids[0] == 30 and is_first_time(tmp_path / "met"):
            if ending == "failed":
                os._exit(1)
            (tmp_path / "task").write_text(str(TaskContext.get().taskAttemptId()))
            time.sleep(60)
        return ids

    score, task = scorer(model, batch_size=5), tmp_path / "task"
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(spark.range(0, 40, 1, 2).select(score("id")).collect)
        if ending == "killed":
            attempt = int(eventually(lambda: task.exists() and task.read_text()))
            # The only slot is taken, so this also shows that asking needs none.
            assert eventually(lambda: [each.rows for each in counts_of(spark, score)] == [20])
            assert spark.sparkContext._jsc.sc().killTaskAttempt(attempt, True, "slower")
        assert len(job.result()) == 40 and (tmp_path / "met").exists()
    (counts,) = counts_of(spark, score)
    assert (counts.rows, counts.batches) == (40, 8)
    assert on_sql_page(spark, counts)["rows scored"] == "40"
    assert for_prometheus(spark, metrics, score, "rows") == 40 + 10


@pytest.mark.parametrize("adaptive", [True, thorough(False)])
def test_a_stage_that_runs_again_counts_again_only_as_work(spark, metrics, tmp_path, adaptive):
    def model(ids):
        (tmp_path / uuid.uuid4().hex).touch()
        if ids[0] == 20 and is_first_time(tmp_path / "lost"):
            for output in Path(os.environ["SPARK_LOCAL_DIRS"]).glob("*/shuffle_*"):
                output.unlink()
        return ids

    score = scorer(model)
    with setting_of(spark, "spark.sql.adaptive.enabled", adaptive):
        scored = spark.range(0, 30, 1, 3).select(score("id").alias("y"))
        assert len(scored.repartition(2, "y").collect()) == 30
    partitions_scored = len(list(tmp_path.iterdir())) - 1
    assert partitions_scored > 3, "no partition was scored again"
    (counts,) = counts_of(spark, score)
    assert (counts.rows, counts.batches) == (30, 3)
    assert on_sql_page(spark, counts)["rows scored"] == "30"
    assert for_prometheus(spark, metrics, score, "rows") == 10 * partitions_scored
    assert not list(Path(spark.conf.get("spark.local.dir")).glob("**/counts-*"))


def test_a_stream_is_counted_batch_by_batch(spark, tmp_path):
    spark.range(0, 10, 1, 2).write.parquet(folder := str(tmp_path / "rows"))
    score = scorer(lambda ids: ids)
    rows = spark.readStream.schema("id long").option("maxFilesPerTrigger", 1).parquet(folder)
    writer = rows.select(score("id")).writeStream.format("noop").trigger(availableNow=True)
    writer.option("checkpointLocation", str(tmp_path / "state")).start().awaitTermination()
    assert [each.rows for each in counts_of(spark, score)] == [5, 5]


def test_a_shuffle_of_scored_rows_is_still_reused(spark):
    score = scorer(lambda ids: ids)
    frame = spark.range(0, 20, 1, 2).select(score("id").alias("y"))
    assert len(frame.union(frame).collect()) == 40
    assert [each.rows for each in counts_of(spark, score)] == [20]


def test_a_task_whose_counts_cannot_be_kept_still_scores(spark):
    def model(ids):
        for file in Path(os.environ["SPARK_LOCAL_DIRS"]).glob("counts-*"):
            file.unlink()
        return ids

    score = scorer(model)
    assert spark.range(0, 2, 1, 1).select(score("id")).collect() == [(0,), (1,)]
    assert counts_of(spark, score) == []


def slowly(column, seconds):
    sleep = f"reflect('java.lang.Thread', 'sleep', {round(seconds * 1000)}L)"
    return F.expr(f"if({sleep} = '', null, {column})")


def held_back_by(case, rows, pause):
    """A scorer, and a query in which that one step pauses for each of 10 rows."""

    def pausing(ids):
        time.sleep(pause)
        return ids

    async def waiting(number):
        await asyncio.sleep(5 * pause)
        return number

    match case:
        case "reading":
            score = scorer(lambda ids: ids)
            return score, rows.select(score(slowly("id", pause)))
        case "preparing":
            score = scorer(lambda ids: ids, prepare=pausing, prepare_processes=1, batch_size=1)
        case "model":
            score = scorer(pausing, batch_size=1)
            return score, rows.select(scorer(lambda ids: ids)(score("id")))  # which only waits
        case "full engine":
            score = scorer(waiting, each_row=True, concurrency=5)
        case "too few calls":
            score = scorer(waiting, each_row=True, concurrency=64, merge_partitions=False)
            rows = rows.repartition(2)
        case "writing":
            score = scorer(lambda ids: [bytes(12 << 20)], "binary", batch_size=1)
            return score, rows.select(score("id").alias("y")).select(slowly("length(y)", pause))
    return score, rows.select(score("id"))


@pytest.mark.parametrize(
    ("case", "cause", "remedy"),
    [
        ("reading", "reading", "Speed up the scan"),
        ("preparing", "preparing", "`prepare_processes`"),
        ("model", "model", "raise `batch_size`"),
        ("too few calls", "too few calls", "larger partitions"),
        thorough("full engine", "model", "raise `concurrency`"),
        thorough("writing", "writing", "smaller results"),
    ],
)
def test_the_audit_says_what_held_a_stage_back(spark, case, cause, remedy):
    for pause in (0.15, 0.6, 2.4, 7):  # on a busy host, another step may truly be the slowest
        score, query = held_back_by(case, spark.range(0, 10, 1, 1), pause)
        query.collect()
        report = sgb.audit(spark)
        if found := [text for text in report.advice if f"{cause}: {score.name} " in text]:
            break
    (advice,), as_json = found, json.loads(json.dumps(report.to_dict()))
    (counts,) = [each for each in as_json["scorers"] if each["scorer"] == score.name]
    assert counts["held_back_by"] == cause and advice in as_json["advice"]
    assert advice.startswith(f"Stage {counts['stage']} was held back by ") and remedy in advice
    assert advice in str(report) and html.escape(advice) in report.to_html()
    assert f"{score.name} " in str(report) and f"<td>{cause}</td>" in report.to_html()


def test_a_name_is_plain_text(spark, monkeypatch):
    def größe(_):
        return abs

    assert sgb.predict_udf(größe, "long").name == "gr__e"
    assert sgb.llm_udf("some/<b>").name == "_b_"
    for name in ("<b>", "two words", "", "x" * 65, 7):
        with pytest.raises(SettingError, match="use 1 to 64 of"):
            sgb.predict_udf(größe, "long", name=name)
    monkeypatch.setenv("SPARK_GPU_BIND_PLANNER_RULES", "false")
    with pytest.raises(SettingError, match="not counted while SPARK_GPU_BIND_PLANNER_RULES"):
        sgb.scoring_counts(spark)
