"""Stock Spark: the failures that the hook ends, and `on_gpu` as the way out where it is locked."""

import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from harness import PRINT_GPU, each_rank, each_task, workers_inherit
from pyspark import TaskContext
from pyspark.resource import ResourceInformation
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from scoring import assert_first_result_is_not_held_back

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import NotBoundError, SettingError
from spark_gpu_bind.testing import SimulatedMachine, simulated_cluster, touch_gpu


@pytest.fixture(scope="module")
def cluster():
    conf = {"spark.task.maxFailures": 1, "spark.sql.execution.pythonUDF.arrow.enabled": False}
    with simulated_cluster(4, hook=False, conf=conf) as cluster:
        yield cluster


def address():
    return int(TaskContext.get().resources()["gpu"].addresses[0])


def exclusive_machine(cluster, folder):
    machine = SimulatedMachine(folder, 4, exclusive=True)
    variables = {"SIMULATED_GPU_MACHINE": str(folder), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    return machine, workers_inherit(cluster.spark, **variables)


def test_every_task_drifts_to_gpu_0_and_the_audit_says_so(cluster):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""  # guarded, yet the executors keep their GPUs
    # This also starts the audit's workers now, since stock Spark ends idle ones after a minute.
    assert sgb.audit(cluster.spark).ok
    assert each_rank(cluster.spark, touch_gpu) == [cluster.machine.uuids[0]] * 4
    report = sgb.audit(cluster.spark)
    assert not report.ok and not report.executors[0].hook
    assert [holder.role for holder in report.executors[0].gpus[0].holders] == ["unbound worker"] * 4


def test_on_exclusive_gpus_the_same_job_fails(cluster, tmp_path):
    _, inherited = exclusive_machine(cluster, tmp_path)
    with inherited, pytest.raises(Exception, match="CUDA error 46"):
        each_rank(cluster.spark, touch_gpu)


def test_on_gpu_places_threads_and_pools_that_outlive_a_task(cluster):
    def make_pools():
        requests, answers = queue.Queue(), queue.Queue()

        def serve():
            while True:
                answers.put(requests.get()())

        threading.Thread(target=serve, daemon=True).start()
        return ThreadPoolExecutor(1), ThreadPool(1), requests, answers

    @sgb.on_gpu
    def everywhere(rows):
        yield from rows
        if not hasattr(sys, "pools"):
            sys.pools = make_pools()
        executor, pool, requests, answers = sys.pools
        requests.put(touch_gpu)
        used = {
            touch_gpu(),
            executor.submit(touch_gpu).result(),
            pool.apply(touch_gpu),
            answers.get(),
        }
        used |= {sgb.cached("gpu", touch_gpu), sgb.assignment().device.uuid}
        yield os.getpid(), address(), used

    # Four at once put a worker on each GPU. A lone task then gets the first GPU, in any worker.
    placed = set()
    for tasks in [4, 1, 1] * 20:
        for pid, given, used in each_rank(cluster.spark, lambda: next(everywhere([])), tasks):
            assert used == {cluster.machine.uuids[given]}
            placed.add((pid, given))
        if len(placed) > len(dict(placed)):
            return
    pytest.fail("No worker was reused on another GPU, so nothing was shown.")


def test_on_gpu_masks_children_and_wraps_udfs(cluster):
    @sgb.on_gpu
    def children():
        own_address = dict(os.environ, CUDA_VISIBLE_DEVICES=str(address()))
        used = {
            subprocess.check_output([sys.executable, "-c", PRINT_GPU], env=env, text=True).strip()
            for env in (None, dict(os.environ), own_address)
        }
        return address(), used

    uuids = cluster.machine.uuids
    assert dict(each_rank(cluster.spark, children)) == {n: {uuids[n]} for n in range(4)}
    right = F.udf(sgb.on_gpu(lambda _: touch_gpu() == uuids[address()]), "boolean")
    assert {row[0] for row in cluster.spark.range(0, 16, 1, 16).select(right("id")).collect()} == {
        True
    }


@pytest.mark.parametrize("pool", ["joblib", "forkserver"])
def test_on_gpu_masks_process_pools_that_would_outlive_a_task(cluster, pool):
    @sgb.on_gpu
    def pooled():
        if pool == "joblib":
            import joblib

            return address(), joblib.Parallel(2)([joblib.delayed(touch_gpu)()])[0], os.getpid()
        with multiprocessing.get_context(pool).Pool(1) as processes:
            return address(), processes.apply(touch_gpu), os.getpid()

    results = each_rank(cluster.spark, pooled) + each_rank(cluster.spark, pooled, 2)
    assert all(used == cluster.machine.uuids[given] for given, used, _ in results)
    assert len({pid for _, _, pid in results}) == 6  # none kept its pool for another task


def test_on_gpu_is_not_misled_by_earlier_tasks_and_leaves_later_ones_alone(cluster):
    @sgb.on_gpu
    def bound():
        os.environ.update(dict(os.environ))
        answers = multiprocessing.get_context("fork").Queue()
        multiprocessing.get_context("fork").Process(target=answers.put, args=["forked"]).start()
        return touch_gpu() == cluster_uuids[address()], answers.get(timeout=60)

    def childs_mask():
        return subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES"], text=True).strip()

    cluster_uuids = cluster.machine.uuids
    with workers_inherit(cluster.spark, CUDA_VISIBLE_DEVICES="0,1,2,3"):
        each_rank(cluster.spark, lambda: os.environ.update(CUDA_VISIBLE_DEVICES="3"))
        assert each_rank(cluster.spark, bound) == [(True, "forked")] * 4
        assert each_rank(cluster.spark, childs_mask) == ["0,1,2,3"] * 4


def test_on_gpu_refuses_or_honours_a_mask_that_the_platform_set_for_the_task(cluster):
    def on_masking_platform():
        given = address()
        os.environ["CUDA_VISIBLE_DEVICES"] = str(given)
        TaskContext.get().resources()["gpu"] = ResourceInformation("gpu", ["0"])
        return given, sgb.on_gpu(touch_gpu)()

    with (
        workers_inherit(cluster.spark, FRESH="for a platform"),
        pytest.raises(Exception, match=r"ambiguous.*after this worker started.*'position'"),
    ):
        each_rank(cluster.spark, on_masking_platform)
    with workers_inherit(cluster.spark, SPARK_GPU_BIND_ADDRESSES="position"):
        used = dict(each_rank(cluster.spark, on_masking_platform))
    assert used == dict(enumerate(cluster.machine.uuids))


def test_on_gpu_works_on_exclusive_gpus_with_worker_reuse_on(cluster, tmp_path):
    machine, inherited = exclusive_machine(cluster, tmp_path)
    with inherited:
        results = each_task(cluster.spark, sgb.on_gpu(lambda: (address(), touch_gpu())), 16)
    assert all(used == machine.uuids[given] for given, used in results)


def test_unbound_code_is_told_so(cluster):
    with pytest.raises(NotBoundError, match="outside a Spark task"):
        sgb.on_gpu(print)()
    with pytest.raises(Exception, match="not in a bound task"):
        each_task(cluster.spark, sgb.assignment)
    with pytest.raises(Exception, match="would ignore this task's GPU"):
        each_task(cluster.spark, sgb.bind_process, 1)
    with pytest.raises(SettingError, match="already running"):
        sgb.configure(SparkSession.builder).getOrCreate()


def test_a_small_result_reaches_spark_at_once(cluster, tmp_path):
    assert_first_result_is_not_held_back(cluster.spark, tmp_path)
