"""Two simulated GPUs, each with two tasks at once."""

import ctypes
import importlib
import os
import re
import stat
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from harness import each_task, eventually, executor_folder, gone, workers_inherit
from pyspark import SparkFiles
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.driver.jobs import BackgroundJob
from spark_gpu_bind.errors import CudaError
from spark_gpu_bind.testing import SimulatedMachine, hold_gpu_memory, touch_gpu
from spark_gpu_bind.testing.touch import touch_gpu_in_native_thread

WHERE = "y long, gpu string, pid long"


def where(numbers):
    rows = len(numbers)
    return numbers, [touch_gpu_in_native_thread()] * rows, [os.getpid()] * rows


def shared(model, returns=WHERE, **options):
    return sgb.predict_udf(lambda _: model, returns, "numpy", shared=True, **options)


def rows_of(spark, scorer, count=40, partitions=8):
    table = spark.range(0, count, 1, partitions)
    return table.select("id", scorer("id").alias("s")).select("id", "s.*").collect()


def meet(folder, count):
    """Wait until that many processes have come here."""
    Path(folder, str(os.getpid())).touch()
    assert eventually(lambda: len(os.listdir(folder)) >= count)


def contexts(machine):
    return {entry.pid for entry in machine.ledger() if machine.opened_by(entry.pid)}


@pytest.mark.versions
def test_one_warm_process_for_each_gpu_holds_the_model_and_no_other_has_a_context(
    cluster, tmp_path
):
    spark, machine = cluster.spark, cluster.machine
    (tmp_path / "factor").write_text("3")
    spark.sparkContext.addFile(str(tmp_path / "factor"))
    offset = spark.sparkContext.broadcast(100)
    (arrivals := tmp_path / "arrivals").mkdir()

    def prepare(ids):
        meet(arrivals, 4)
        with pytest.raises(CudaError, match="no GPU is visible"):
            touch_gpu()
        return ids * sgb.cached("factor", lambda: int(Path(SparkFiles.get("factor")).read_text()))

    def load(device):
        with open(tmp_path / "loads", "a") as log:
            print(device.uuid, file=log)
        return lambda numbers: where(numbers + offset.value)

    scorer = sgb.predict_udf(load, WHERE, "numpy", prepare=prepare, shared=True)
    given = F.udf(lambda _: sgb.assignment().device.uuid)
    table = spark.range(0, 40, 1, 8).select(
        "id", given("id").alias("given"), scorer("id").alias("s")
    )
    rows = table.collect() + table.select("*").collect()
    assert [(row.s.y, row.s.gpu) for row in rows] == [(3 * row.id + 100, row.given) for row in rows]
    assert sorted((tmp_path / "loads").read_text().split()) == sorted(machine.uuids)
    assert len(pids := {row.s.pid for row in rows}) == 2 and pids == contexts(machine)
    report = sgb.audit(spark)
    holders = [holder for gpu in report.executors[0].gpus for holder in gpu.holders]
    assert not report.problems and [holder.role for holder in holders] == ["shared model"] * 2
    assert stat.S_IMODE(executor_folder(spark).stat().st_mode) == 0o700


def test_bad_rows_nulls_and_ragged_rows_from_sql_and_a_stream(spark, tmp_path):
    def model(numbers):
        return [60 // int(n) for n in numbers]

    scorer = shared(model, "int", prepare=lambda texts: list(map(int, texts)), skip_nulls=True)
    scorer.with_errors().register(spark, "divide")
    values = "select /*+ coalesce(1) */ * from values ('2'), ('x'), (null), ('0'), ('3') as t(text)"
    rows = [row[0] for row in spark.sql(f"select divide(text) from ({values})").collect()]
    assert [row.result for row in rows] == [30, None, None, None, 20]
    kinds = [row.error and row.error.split(":")[0] for row in rows]
    assert kinds == [None, "ValueError", None, "ZeroDivisionError", None]
    (tmp_path / "lines").write_text("5\n0\n")
    stream = scorer.with_column(spark.readStream.text(str(tmp_path)), "n", "value", error_col="e")
    query = stream.writeStream.format("memory").queryName("divided").trigger(availableNow=True)
    query.start().awaitTermination()
    assert [row.n for row in spark.table("divided").collect()] == [12, None]
    with pytest.raises(Exception, match=r"(?s)ZeroDivisionError.*for the row value = '0'"):
        scorer.with_column(spark.read.text(str(tmp_path)), "n", "value").collect()
    total = shared(lambda rows: [row.sum() for row in rows], "long", ragged=True)
    ragged = spark.range(0, 4, 1, 1).select(total(F.sequence(F.lit(0), "id")))
    assert [row[0] for row in ragged.collect()] == [0, 1, 3, 6]


def test_small_batches_go_together_and_a_bad_row_stays_its_own_tasks(spark, tmp_path):
    def model(ids):
        with open(tmp_path / "calls", "a") as log:
            print(len({id // 40 for id in ids}), len(ids), file=log)
        time.sleep(0.05)  # so that the other task's batch arrives
        ids += 1
        if (ids % 20 == 8).any():
            raise ValueError("seven")
        return ids

    scorer = shared(model, "long", batch_size=32)
    rows = scorer.with_column(spark.range(0, 320, 1, 8), "y", "id", error_col="error").collect()
    assert [row.y for row in rows] == [None if n % 20 == 7 else n + 1 for n in range(320)]
    tasks, sizes = np.loadtxt(tmp_path / "calls", int).T
    assert tasks.max() == 2 and sizes.max() == 32


def test_a_batch_that_does_not_fit_is_halved_once_for_all_tasks(spark, tmp_path):
    def model(ids):
        touch_gpu()
        with open(tmp_path / "sizes", "a") as log:
            print(len(ids), file=log)
        if len(ids) > 16:  # a simulated card has 16 GiB
            hold_gpu_memory(len(ids) << 30)
        return where(ids)

    rows = rows_of(spark, shared(model, batch_size=40), 800, 20)
    assert [row.y for row in rows] == list(range(800))
    assert (np.loadtxt(tmp_path / "sizes") > 16).sum() <= 2 * 4  # tasks that began together


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda _: 1 / 0, r"(?s)ScoringError: The shared model failed.*ZeroDivisionError"),
        (lambda _: lambda ids: ids[:1], "DataError: .* has 1 rows for a batch of 5"),
        (lambda _: lambda ids: os._exit(3), r"on GPU \d .* ended during this task.* status was 3"),
        (lambda _: lambda ids: ctypes.string_at(0), r"(?s)Segmentation fault.*in string_at"),
    ],
)
def test_failures_reach_the_task_with_their_cause(spark, load, message):
    scorer = sgb.predict_udf(load, "long", "numpy", shared=True, max_error_share=1)
    with pytest.raises(Exception, match=message):
        scorer.with_column(spark.range(0, 5, 1, 1), "y", "id", error_col="error").collect()


def test_a_limit_leaves_the_process_warm_and_a_call_that_never_returns_does_not(spark, tmp_path):
    def model(ids):
        if ids[0] < 0:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(3600)
        return where(ids)

    scorer = shared(model, batch_size=100)
    first = spark.range(0, 10**7, 1, 1).select(scorer("id").pid).first()[0]
    assert first in {row.pid for row in rows_of(spark, scorer)}
    job = BackgroundJob(spark, spark.range(-1, 0, 1, 1).select(scorer("id")).collect)
    (stuck,) = eventually(lambda: os.listdir(tmp_path))
    job.cancel()
    assert gone(int(stuck))


def test_the_process_ends_when_idle(spark):
    with workers_inherit(spark, SPARK_GPU_BIND_IDLE_SECONDS="1"):
        (row,) = rows_of(spark, shared(where), 1, 1)
        assert gone(row.pid)


def test_tasks_share_an_exclusive_gpu_and_other_work_gets_it_back(spark, tmp_path):
    machine = SimulatedMachine(tmp_path / "gpus", 2, exclusive=True)
    (arrivals := tmp_path / "arrivals").mkdir()
    scorer = shared(where, prepare=lambda ids: meet(arrivals, 4) or ids)
    with workers_inherit(spark, **machine.environment()):
        touching = spark.range(0, 4, 1, 4).select(F.udf(lambda _: touch_gpu())("id"))
        touching.collect()  # leaves warm workers with contexts
        pids = {row.pid for row in rows_of(spark, scorer) + rows_of(spark, scorer)}
        assert len(pids) == 2
        then_plain = spark.range(0, 8, 1, 4).select(
            F.udf(lambda y: -int(y), "long")(scorer("id").y)
        )
        assert [row[0] for row in then_plain.collect()] == list(range(0, -8, -1))
        assert set(each_task(spark, touch_gpu, 8)) == set(machine.uuids) and gone(*pids)
        assert len(rows_of(spark, scorer)) == 40


def test_warm_processes_import_what_a_later_job_ships(cluster, tmp_path):
    def scores(*modules):
        def add(numbers):
            return numbers + sum(importlib.import_module(name).VALUE for name in modules)

        scorer = sgb.predict_udf(lambda _: add, "long", "numpy", prepare=add, shared=True)
        return {
            row[0] for row in cluster.spark.range(0, 8, 1, 8).select(scorer(F.lit(0))).collect()
        }

    assert scores() == {0}
    (tmp_path / "late_file.py").write_text("VALUE = 1")
    cluster.spark.sparkContext.addPyFile(str(tmp_path / "late_file.py"))
    assert scores("late_file") == {2}
    with zipfile.ZipFile(tmp_path / "late.zip", "w") as archive:
        archive.writestr("late_archive.py", "VALUE = 10")
    cluster.spark.sparkContext.addPyFile(str(tmp_path / "late.zip"))
    assert scores("late_file", "late_archive") == {22}


def test_a_lost_gpu_ends_the_process(cluster):
    """Last of this cluster's, since the card stays lost."""
    machine = cluster.machine

    def model(_):
        machine.fail(machine.uuids.index(touch_gpu()))
        raise ValueError(f"process {os.getpid()} says nothing of CUDA")

    with pytest.raises(Exception, match=r"CudaError: .*GPU-.* can do no more work") as caught:
        rows_of(cluster.spark, shared(model), 1, 1)
    assert gone(int(re.search(r"process (\d+) says", str(caught.value))[1]))
