"""Warm workers give memory back. Spark's retries are off, so every task has one try."""

import contextlib
import importlib.util
import os
import re
import sys

import numpy as np
import pytest
from harness import PRINT_GPU, each_rank, each_task, gone, real_cluster, started, workers_inherit
from pyspark import TaskContext
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.data.sources.delivery import no_rows
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.errors import CudaError, RankError
from spark_gpu_bind.executor.pool.worker import end_idle_neighbours
from spark_gpu_bind.gang.driver.launch import launch
from spark_gpu_bind.gang.options import GangOptions
from spark_gpu_bind.processes import start_time
from spark_gpu_bind.testing import (
    SimulatedMachine,
    hold_gpu_memory,
    keep_gpu_busy,
    poison_context,
    simulated_cluster,
    touch_gpu,
)
from spark_gpu_bind.xgboost import XGBRegressor

pytestmark = pytest.mark.slow
OPTIONS = {"task_gpus": 0.5, "conf": {"spark.task.maxFailures": 1}}
SHARING = {"SPARK_GPU_BIND_MEMORY_SHARE": "true"}


@pytest.fixture(scope="module")
def cluster():
    with simulated_cluster(1, **OPTIONS) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def real_spark():
    with real_cluster(**OPTIONS) as spark:
        yield spark


@pytest.fixture(params=["simulator", pytest.param("real", marks=pytest.mark.hardware)])
def card(request):
    """A session, and a function for tasks that takes 60% of its one GPU."""
    real = request.param == "real"
    spark = request.getfixturevalue("real_spark" if real else "spark")
    size = int(0.6 * (read_inventory().cards[0].memory if real else 16 << 30))

    def take_most(*_):
        hold_gpu_memory(size)
        return os.getpid()

    yield spark, take_most
    sgb.run(lambda _: None)  # which leaves the card clean


def in_sql(spark, function):
    return spark.range(0, 1, 1, 1).select(F.udf(function, "long", useArrow=False)("id")).first()[0]


def scorer(take, shared):
    def load(_):
        pid = take()
        return lambda ids: np.full(len(ids), pid)

    return sgb.predict_udf(load, "long", format="numpy", shared=shared)


def scored_by(spark, score):
    return score.with_column(spark.range(0, 1, 1, 1), "pid", "id").first().pid


def test_a_large_idle_worker_makes_way_for_the_other_daemon_and_for_a_gang(card):
    spark, take_most = card
    first = in_sql(spark, take_most)
    assert in_sql(spark, lambda _: os.getpid()) == first  # its own kind of task keeps it
    (second,) = each_task(spark, take_most, 1)
    small = in_sql(spark, lambda _: touch_gpu() and os.getpid())
    assert start_time(first) is None and start_time(second) is None
    each_task(spark, touch_gpu, 1)
    assert start_time(small)
    in_sql(spark, take_most)
    bystander = each_task(spark, os.getpid, 1)[0]
    assert sgb.run(lambda _: (take_most(), start_time(bystander)))[0][1] is None


def test_a_sparing_gang_leaves_small_workers_until_it_asks_for_their_memory(card):
    spark, take_most = card
    large = each_task(spark, take_most, 1)[0]
    options = GangOptions(1, "cuda", 60, 10, sgb.Network(), None, progress=False)

    def gang(work):
        return launch(work, no_rows(spark, 1), options, spare_small_workers=True)[0]

    assert gang(lambda _: start_time(large)) is None
    small = each_task(spark, lambda: touch_gpu() and os.getpid(), 1)[0]
    before, _, after = gang(lambda _: (start_time(small), end_idle_neighbours(), start_time(small)))
    assert before and after is None


@pytest.mark.hardware
def test_tuning_keeps_small_workers_warm_unless_it_is_short_of_memory(real_spark, tmp_path):
    def tune(table, **values):
        small = each_task(real_spark, lambda: touch_gpu() and os.getpid(), 1)[0]
        estimator = XGBRegressor(n_estimators=2, progress=False, **values)
        models = estimator.fit(table, [{estimator.max_depth: depth} for depth in (2, 3)])
        return len(models), start_time(small) is not None

    def short_of_memory_once(predictions, matrix):
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            allocate("cupy", 1 << 40)
        return predictions - matrix.get_label(), np.ones_like(predictions)

    table = real_spark.range(1000).selectExpr("id", "id label")
    assert tune(table) == (2, True)
    assert tune(table, obj=short_of_memory_once) == (2, False)


def test_a_shared_model_stays_for_its_own_jobs_and_makes_way_for_others(card):
    spark, take_most = card
    own = in_sql(spark, take_most)
    score = scorer(take_most, shared=True)
    model = scored_by(spark, score)
    assert scored_by(spark, score) == model and start_time(own) is None
    each_task(spark, take_most, 1)
    assert start_time(model) is None


def test_a_poisoned_worker_is_not_reused(card):
    spark, _ = card

    def swallow():
        poison_context()
        with pytest.raises(CudaError):
            libcuda.synchronize()
        return os.getpid()

    for poison in (swallow, lambda: poison_context() or os.getpid()):
        poisoned = each_rank(spark, poison, 2)
        later = each_rank(spark, lambda: keep_gpu_busy(0.01) or os.getpid(), 2)
        assert gone(*poisoned) and not set(later) & set(poisoned)
        assert set(each_rank(spark, os.getpid, 2)) == set(later)


def test_running_out_of_memory_names_the_holders_and_ends_the_idle_ones(cluster):
    spark = cluster.spark
    idle = in_sql(spark, lambda _: touch_gpu() and os.getpid())
    code = f"{PRINT_GPU}; from spark_gpu_bind.testing import hold_gpu_memory; hold_gpu_memory(9 << 30); print(); input()"
    with started(code, cluster.machine) as stranger:
        stranger.stdout.readline(), stranger.stdout.readline()
        with pytest.raises(Exception, match="of 16384 MiB in use") as caught:
            each_task(spark, lambda: hold_gpu_memory(9 << 30), 1)
        with pytest.raises((CudaError, RankError), match=f"process {stranger.pid} .* 9736 MiB"):
            sgb.run(lambda _: hold_gpu_memory(9 << 30))
    text = str(caught.value)
    assert f"process {stranger.pid} (" in text and "workers) holds 9736 MiB" in text
    assert f"process {idle} (an idle worker) holds 520 MiB" in text and "(this task)" in text
    assert start_time(idle) is None


def test_on_a_crowded_card_the_executors_own_holders_are_still_named(cluster):
    idle = in_sql(cluster.spark, lambda _: touch_gpu() and os.getpid())
    code = "from spark_gpu_bind.testing.touch import *; hold_gpu_memory(1 << 20); print(); input()"
    with contextlib.ExitStack() as strangers:
        for _ in range(10):
            strangers.enter_context(started(code, cluster.machine)).stdout.readline()
        with pytest.raises(Exception, match="of 16384 MiB in use") as caught:
            each_task(cluster.spark, lambda: hold_gpu_memory(1 << 40), 1)
    (line,) = set(re.findall("MiB in use: .*", str(caught.value)))
    assert f"process {idle} (an idle worker) holds 520 MiB" in line and "(this task)" in line
    assert line.count("workers) holds 521 MiB") == 8 and line.endswith("; 2 more hold the rest.")


def test_the_two_workers_of_one_task_do_not_end_each_other(spark):
    def load(_):
        return sgb.cached("model", lambda: hold_gpu_memory(9 << 30)) and os.getpid()

    frame = spark.range(0, 6, 1, 6).select(F.udf(load, "long", useArrow=False)("id"))
    spark.sparkContext.setLocalProperty("spark.gpuBind.taskGpus", "1")
    try:
        with workers_inherit(spark, SPARK_GPU_BIND_IDLE_SECONDS="20"):
            whole = (
                ResourceProfileBuilder()
                .require(TaskResourceRequests().cpus(1).resource("gpu", 1))
                .build
            )
            pids = frame.rdd.map(lambda row: row[0]).withResources(whole).collect()
    finally:
        spark.sparkContext.setLocalProperty("spark.gpuBind.taskGpus", None)
    assert len(set(pids)) == 1
    sgb.run(lambda _: None)


def test_memory_comes_back_where_nvml_lists_no_process(spark, tmp_path):
    with workers_inherit(spark, **SimulatedMachine(tmp_path, 1, process_list=False).environment()):
        large = in_sql(spark, lambda _: hold_gpu_memory(9 << 30) and os.getpid())
        each_task(spark, lambda: hold_gpu_memory(9 << 30), 1)
        assert start_time(large) is None
        sgb.run(lambda _: None)


def test_holders_are_named_and_ended_on_a_card_that_shares_the_hosts_memory(spark, tmp_path):
    whole_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    with workers_inherit(spark, **SimulatedMachine(tmp_path, 1, unified_memory=True).environment()):
        idle = in_sql(spark, lambda _: touch_gpu() and os.getpid())
        with pytest.raises(Exception, match=f"of {whole_host} MiB in use") as caught:
            each_task(spark, lambda: hold_gpu_memory(17 << 30), 1)
        assert f"process {idle} (an idle worker) holds 520 MiB" in str(caught.value)
        assert start_time(idle) is None


def limits(*_):
    return os.environ.get("CUPY_GPU_MEMORY_LIMIT"), os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")


def test_a_share_follows_the_tasks_amount_and_spares_gangs_and_shared_models(spark):
    half_less_a_context = ("46.09%", "0.4609")
    assert each_task(spark, limits, 1) == [(None, None)]
    with workers_inherit(spark, **SHARING):
        assert each_task(spark, limits, 1) == [half_less_a_context]
        assert not each_task(spark, lambda: {"cupy", "torch"} & sys.modules.keys(), 1)[0]
        assert sgb.run(limits) == [(None, None)]
        assert scored_by(spark, scorer(lambda: int(limits() == (None, None)), shared=True)) == 1
    with workers_inherit(spark, **SHARING, SPARK_GPU_BIND_TASK_GPUS=" "):
        assert in_sql(spark, lambda _: int(limits() == half_less_a_context)) == 1


def allocate(library, size):
    module = importlib.import_module(library)
    if library == "jax":
        return module.numpy.zeros((size >> 20, 1 << 20), "uint8").block_until_ready()
    return module.empty(
        size, dtype=module.uint8, **{"device": "cuda"} if library == "torch" else {}
    )


@pytest.mark.hardware
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_the_greedy_task_fails_and_its_neighbour_does_not(real_spark, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    total = read_inventory().cards[0].memory

    def task():
        share = 0.7 if TaskContext.get().partitionId() == 0 else 0.4
        try:
            sgb.cached("kept", lambda: allocate(library, int(total * share)))
        except Exception as error:
            return "out of memory" if is_out_of_memory(error) else repr(error)
        return "fits"

    with workers_inherit(real_spark, **SHARING):
        assert each_rank(real_spark, task, 2) == ["out of memory", "fits"]
        sgb.run(lambda _: None)


@pytest.mark.hardware
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_librarys_error_names_who_holds_the_memory(real_spark, library):
    idle = in_sql(real_spark, lambda _: touch_gpu() and os.getpid())
    with pytest.raises(Exception, match=rf"process {idle} \(an idle worker\) holds \d+ MiB"):
        each_task(real_spark, lambda: allocate(library, 1 << 40), 1)


@pytest.mark.hardware
def test_a_swallowed_device_side_assert_costs_the_next_task_no_retry(real_spark):
    def pick(position):
        import torch

        with contextlib.suppress(RuntimeError):
            return torch.arange(4, device="cuda")[torch.tensor([position], device="cuda")].item()

    assert each_rank(real_spark, lambda: pick(99), 2) == [None, None]
    assert each_rank(real_spark, lambda: pick(3), 2) == [3, 3]
