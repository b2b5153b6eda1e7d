"""Four simulated exclusive-process GPUs under the hook. test_without_hook.py is the control."""

import os
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from generated import assert_routes_agree, random_table
from harness import (
    LISTENING,
    PRINT_GPU,
    each_rank,
    each_task,
    eventually,
    executor_folder,
    gone,
    local_ports,
    started,
    workers_inherit,
)
from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.testing import simulated_cluster, touch_gpu, touch_gpu_in_native_thread
from spark_gpu_bind.testing.cluster import discovery_script


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    others = discovery_script(tmp_path_factory.mktemp("other"), list("abcd"), "other")
    conf = {
        "spark.worker.resource.other.discoveryScript": others,
        **{f"spark.{owner}.resource.other.amount": 4 for owner in ("worker", "executor")},
        "spark.task.resource.other.amount": 1,
        "spark.task.maxFailures": 1,
        "spark.executorEnv.SPARK_GPU_BIND_LOG": "debug",
        "spark.python.worker.faulthandler.enabled": True,
        "spark.executor.pyspark.memory": "16g",
        "spark.sql.execution.pythonUDF.arrow.enabled": False,
    }
    with simulated_cluster(4, exclusive=True, conf=conf) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def spark(cluster):
    return cluster.spark


def on_own_gpu():
    return touch_gpu() == sgb.assignment().device.uuid


def output_of(command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options).stdout.strip()


@pytest.mark.versions
@pytest.mark.lowest
def test_forty_tasks_use_four_workers_each_on_its_own_gpu(cluster):
    def place():
        return os.getpid(), sgb.assignment().device.address, touch_gpu()

    placed = set(each_rank(cluster.spark, place) + each_task(cluster.spark, place, 40))
    ignoring_input = cluster.spark.sparkContext.range(99, numSlices=8).mapPartitions(
        lambda _: [place()]
    )
    placed |= set(ignoring_input.collect())
    uuids = cluster.machine.uuids
    assert sorted((address, used) for _, address, used in placed) == list(
        zip("0123", uuids, strict=True)
    )
    assert all(cluster.machine.opened_by(pid) == {used} for pid, _, used in placed)
    assert os.getpid() not in {entry.pid for entry in cluster.machine.ledger()}


def test_the_executors_log_says_what_each_address_means(cluster):
    each_rank(cluster.spark, os.getpid)
    (log,) = Path(os.environ["SPARK_HOME"]).glob("work/*/0/stderr")
    lines = [
        f"Address '{n}' means GPU {n} ({uuid})" for n, uuid in enumerate(cluster.machine.uuids)
    ]
    assert eventually(lambda: all(line in log.read_text() for line in lines))


def test_threads_pools_and_native_threads_are_bound(cluster):
    def everywhere():
        found = []
        thread = threading.Thread(target=lambda: found.append(touch_gpu()))
        thread.start()
        thread.join()
        with ThreadPoolExecutor(1) as pool:
            found += [pool.submit(touch_gpu).result(), touch_gpu_in_native_thread()]
        return set(found)

    assert sorted(map(list, each_rank(cluster.spark, everywhere))) == sorted(
        [u] for u in cluster.machine.uuids
    )


@pytest.mark.versions
def test_code_that_starts_cuda_while_it_is_unpickled_is_bound(cluster):
    class Eager:
        def __reduce__(self):
            return touch_gpu, ()

    used = Eager()
    assert set(each_rank(cluster.spark, lambda: used)) == set(cluster.machine.uuids)


@pytest.mark.versions
def test_existing_code_that_uses_its_address_lands_right(cluster):
    def set_device():
        address = TaskContext.get().resources()["gpu"].addresses[0]
        assert sorted(TaskContext.get().resources()) == ["gpu", "other"]
        os.environ["CUDA_VISIBLE_DEVICES"] = address
        return address, touch_gpu(int(address))

    with workers_inherit(cluster.spark, FRESH="workers"):  # CUDA has not started in these
        assert set(each_rank(cluster.spark, set_device)) == {
            ("0", u) for u in cluster.machine.uuids
        }


def test_children_are_bound_and_binding_starts_no_cuda(cluster):
    def child():
        environment = dict(os.environ, CUDA_VISIBLE_DEVICES="0")
        return libcuda.started(), output_of([sys.executable, "-c", PRINT_GPU], env=environment)

    with workers_inherit(cluster.spark, FRESH="for children"):
        assert set(each_rank(cluster.spark, child)) == {(False, u) for u in cluster.machine.uuids}


def test_system_imported_by_name_on_the_driver_is_translated(cluster):
    from posix import system

    def child():
        return system('CUDA_VISIBLE_DEVICES=0 printenv CUDA_VISIBLE_DEVICES | grep -q "^GPU-"')

    assert each_task(cluster.spark, child) == [0] * 4


def test_a_library_that_counts_the_mask_gets_its_tasks_index(cluster):
    def card():
        read = "int(os.environ['CUDA_VISIBLE_DEVICES'])"
        return eval(read, {"__name__": "deepspeed.accelerator", "os": os}), touch_gpu()

    assert sorted(each_rank(cluster.spark, card)) == list(enumerate(cluster.machine.uuids))


def test_cached_values_load_once_for_each_gpu(spark):
    def use():
        return sgb.cached("model", lambda device: (device.uuid, time.time()))

    assert len(set(each_rank(spark, use) + each_task(spark, use, 20))) == 4


@pytest.mark.versions
def test_broadcasts_accumulators_py_files_and_barriers_work(spark, tmp_path):
    context = spark.sparkContext
    (tmp_path / "shipped.py").write_text("from spark_gpu_bind.testing import *\nGPU = touch_gpu()")
    context.addPyFile(str(tmp_path / "shipped.py"))
    total = context.accumulator(0)
    first, second = context.broadcast([1] * 1000), context.broadcast({"k": 2})
    for shared, expected in [(first, 1000), (second, 1), (first, 1000)]:
        assert each_task(spark, lambda b=shared: total.add(1) or len(b.value), 9) == [expected] * 9
    assert total.value == 27

    def gather():
        return len(set(BarrierTaskContext.get().allGather(__import__("shipped").GPU)))

    assert each_rank(spark, gather) == [4] * 4


def test_the_memory_limit_holds(spark):
    assert set(each_task(spark, lambda: __import__("resource").getrlimit(9)[0])) == {4 << 30}


@pytest.mark.versions
@pytest.mark.lowest
def test_every_kind_of_udf_is_bound_and_evicts_the_rdd_workers(spark):
    import pandas as pd

    rdd_workers = each_rank(spark, lambda: touch_gpu() and os.getpid())
    table = spark.range(0, 8, 1, 4)

    @F.udtf(returnType="right boolean")
    class Explode:
        def eval(self, _):
            yield (on_own_gpu(),)

    @F.pandas_udf("boolean")
    def series(ids: pd.Series) -> pd.Series:
        return ids.map(lambda _: on_own_gpu())

    def frames(parts):
        return (pd.DataFrame({"right": [on_own_gpu()] * len(part)}) for part in parts)

    def grouped(part):
        return next(frames([part]))

    spark.udtf.register("explode_on_gpu", Explode)
    table.createOrReplaceTempView("ids")
    queries = [
        table.select(F.udf(lambda _: on_own_gpu(), "boolean")("id")),
        table.select(F.udf(lambda _: on_own_gpu(), "boolean", useArrow=True)("id")),
        table.select(series("id")),
        table.mapInPandas(frames, "right boolean", barrier=True),
        table.groupBy("id").applyInPandas(grouped, "right boolean"),
        spark.sql("SELECT right FROM ids, LATERAL explode_on_gpu(id)"),
    ]
    for query in queries:
        assert [row[0] for row in query.collect()] == [True] * 8
    assert gone(*rdd_workers)


@pytest.mark.versions
def test_a_python_data_source_reads_on_its_gpu(spark):
    datasource = pytest.importorskip("pyspark.sql.datasource")

    class Reader(datasource.DataSourceReader):
        def partitions(self):
            return [datasource.InputPartition(n) for n in range(4)]

        def read(self, partition):
            yield (on_own_gpu(),)

    class Placement(datasource.DataSource):
        def schema(self):
            return "right boolean"

        def reader(self, schema):
            return Reader()

    spark.dataSource.register(Placement)
    assert [row[0] for row in spark.read.format("Placement").load().collect()] == [True] * 4


@pytest.mark.versions
@pytest.mark.thorough
def test_the_java_parts_fit_this_spark(spark, tmp_path):
    """CI runs this file alone on the Sparks in between, and tests/data on the other two."""
    random_table(spark, 7, rows=300).write.parquet(path := str(tmp_path / "table"))
    floats = F.array(*[F.col("id").cast("float")] * 9)
    table = spark.read.parquet(path).withColumn("x", floats)
    assert_routes_agree(table, ["id", "x"])
    echo = sgb.predict_udf(lambda _: lambda x: x, "array<float>", "numpy", device="cpu")
    scored = table.select("id", echo("x"))
    assert dict(scored.collect()) == {id: [id] * 9 for id in range(300)}
    plan = scored._jdf.queryExecution().executedPlan().toString()
    assert "scorer_result" in plan and "PackColumns" in plan


def test_two_workers_of_one_task_get_an_explanation_if_both_need_the_gpu(spark):
    def chain(first):
        def rows(batches):
            first()
            for _ in range(200):  # so that this worker still runs when the second starts
                yield __import__("pyarrow").record_batch({"text": ["x" * 1000] * 100})
            yield from (batch for batch in batches if False)

        table = spark.range(0, 1, 1, 1).mapInArrow(rows, "text string")
        return table.rdd.mapPartitions(lambda texts: [on_own_gpu(), len(list(texts))]).collect()

    with pytest.raises(Exception, match="One task can run two Python workers"):
        chain(touch_gpu)
    with workers_inherit(spark, FRESH="for one user"):
        assert chain(str) == [True, 20_000]


@pytest.mark.versions
def test_a_task_abandoned_by_limit_gives_up_its_gpu(spark, tmp_path):
    def endless(_):
        import pyarrow as pa

        (tmp_path / str(os.getpid())).write_text(touch_gpu())
        yield from [pa.record_batch({"id": list(range(20_000))})] * 2
        time.sleep(600)

    assert len(spark.range(0, 1, 1, 1).mapInArrow(endless, "id long").limit(1).collect()) == 1
    assert each_rank(spark, on_own_gpu) == [True] * 4
    assert gone(*map(int, os.listdir(tmp_path)))


@pytest.mark.versions
def test_cancelling_kills_a_worker_that_is_stuck_in_native_code(spark, tmp_path):
    def stuck():
        import ctypes

        touch_gpu()
        (tmp_path / str(os.getpid())).touch()
        ctypes.PyDLL(None).sleep(600)  # holds the GIL

    def cancel():
        while len(os.listdir(tmp_path)) < 4:
            time.sleep(0.05)
        spark.sparkContext.cancelAllJobs()

    threading.Thread(target=cancel, daemon=True).start()
    with pytest.raises(Exception, match="cancel"):
        each_task(spark, stuck)
    assert gone(*map(int, os.listdir(tmp_path)))
    assert each_rank(spark, on_own_gpu) == [True] * 4


@pytest.mark.versions
def test_errors_and_crash_traces_reach_the_driver(spark):
    def crash_here():
        __import__("ctypes").string_at(0)

    with pytest.raises(Exception, match="ZeroDivisionError"):
        each_task(spark, lambda: 1 / 0, 1)
    with pytest.raises(Exception, match=r"(?s)Segmentation fault.*in crash_here"):
        each_task(spark, crash_here, 1)


def test_a_killed_idle_worker_costs_no_task(spark):
    victims = each_rank(spark, os.getpid)
    for pid in victims:
        os.kill(pid, 9)
    assert each_rank(spark, on_own_gpu) == [True] * 4


def test_a_gpu_held_by_someone_else_fails_only_its_own_tasks(cluster):
    def attempt():
        try:
            return touch_gpu()
        except sgb.GpuBindError as error:
            return error.code

    with workers_inherit(cluster.spark, FRESH="beside a stranger"):
        each_rank(cluster.spark, os.getpid)  # retires the workers that hold contexts
        with started(PRINT_GPU + "; input()", cluster.machine) as stranger:
            assert stranger.stdout.readline().strip() == cluster.machine.uuids[0]
            assert set(each_rank(cluster.spark, attempt)) == {46, *cluster.machine.uuids[1:]}


@pytest.mark.versions
def test_the_pool_is_private_and_the_daemon_demands_its_secret(spark):
    assert stat.S_IMODE(executor_folder(spark).stat().st_mode) == 0o700

    ((port,),) = each_task(spark, lambda: local_ports(os.getppid(), LISTENING), 1)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"\0\0\0\5wrong")
        assert connection.makefile("rb").read()[4:] == b"\0\0\0\3err"


def test_no_process_outlives_its_daemon_or_its_executor(spark):
    def family():
        import signal

        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        daemon = os.getppid()
        executor = list(sgb.processes.lineage(daemon))[1]
        return os.getpid(), subprocess.Popen(["sleep", "600"]).pid, daemon, executor

    for victim in (2, 3):
        with workers_inherit(spark, FRESH=f"victim {victim}"):
            (pids,) = each_task(spark, family, 1)
        os.kill(pids[victim], 9)
        assert gone(*pids[:3])
