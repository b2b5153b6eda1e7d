"""Other ways that Spark starts Python workers. local[N] starts fastest, so GPUs are leased."""

import logging
import os
import sys
import venv
from pathlib import Path

import pyspark
import pytest
from harness import PRINT_GPU, each_rank, each_task, gone, started, workers_inherit
from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.driver.guard import HOOK_SETTING
from spark_gpu_bind.spark.python_roles import is_stock_worker_with_earlier_tasks
from spark_gpu_bind.spark.task_start import forbid_reuse
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import SimulatedMachine, touch_gpu, touch_gpu_in_native_thread
from spark_gpu_bind.testing.cluster import simulated_cluster

CHAINED_DAEMON = """
import os, pyspark.daemon
stock = pyspark.daemon.worker
def worker(*arguments):
    os.environ["MARK"] = "daemon"
    return stock(*arguments)
pyspark.daemon.worker = worker
pyspark.daemon.manager()
"""
CUSTOM_WORKER = """
import os, runpy, pyspark.worker
def main(infile, outfile):
    os.environ["MARK"] = "worker"
    pyspark.worker.main(infile, outfile)
if __name__ == "__main__":
    os.environ["MARK"] = "worker"
    runpy.run_module("pyspark.worker", run_name="__main__")
"""
STDERR_TO_FILE = """
import os
os.dup2(os.open(os.path.dirname(__file__) + "/stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
"""
FUTURE_SPARK = "import pyspark; pyspark.__version__ = '9.0.0'"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One JVM, in which each test starts a session of its own."""
    modules = tmp_path_factory.mktemp("modules")
    (modules / "other_daemon.py").write_text(CHAINED_DAEMON)
    (modules / "pyspark_custom_worker.py").write_text(CUSTOM_WORKER)
    (modules / "eager.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    (modules / "future_spark.py").write_text(FUTURE_SPARK)
    conf = {"spark.executorEnv.PYTHONPATH": modules}
    with simulated_cluster(4, master="local[4]", hook=False, conf=conf) as cluster:
        cluster.spark.stop()
        yield cluster.machine


@pytest.fixture
def session(host):
    sessions = []

    def start(conf=None, **options):
        builder = sgb.configure(SparkSession.builder.config(map=conf or {}), **options)
        sessions.append(builder.master("local[4]").getOrCreate())
        return sessions[-1]

    yield start
    for spark in sessions:
        spark.stop()


def observe():
    addresses = TaskContext.get().resources()["gpu"].addresses
    return touch_gpu_in_native_thread(), addresses, os.environ.get("MARK"), os.getpid()


def assert_spread(spark, host, mark=None):
    results = each_rank(spark, observe)
    assert sorted(result[:3] for result in results) == sorted((u, ["0"], mark) for u in host.uuids)
    return [result[3] for result in results]


@pytest.mark.versions
def test_local_mode_leases_gpus_even_with_amounts_that_would_hang(session, host):
    amounts = {f"spark.{owner}.resource.gpu.amount": 1 for owner in ("task", "executor")}
    spark = session(amounts | {"spark.app.name": "kept"})
    assert spark.sparkContext.appName == "kept"
    assert_spread(spark, host)
    assert set(each_task(spark, touch_gpu, 16)) == set(host.uuids)

    with started(
        f"import spark_gpu_bind as s; s.bind_process(); {PRINT_GPU}; input()", host
    ) as other:
        taken = other.stdout.readline().strip()
        assert set(each_rank(spark, touch_gpu, 3)) == set(host.uuids) - {taken}


def test_local_tasks_queue_for_exclusive_gpus_and_never_hang(session, host, tmp_path):
    machine = SimulatedMachine(tmp_path, 2, exclusive=True)
    spark = session({"spark.executorEnv.SPARK_GPU_BIND_WAIT_SECONDS": "2"})
    with workers_inherit(spark, SIMULATED_GPU_MACHINE=str(tmp_path)):
        assert set(each_task(spark, touch_gpu, 8)) == set(machine.uuids)
        with pytest.raises(Exception, match="was leased to others"):
            each_rank(spark, touch_gpu, 3)


@pytest.mark.parametrize("setting", ["spark.python.worker.reuse", "spark.python.use.daemon"])
@pytest.mark.versions
def test_single_use_workers_are_bound(session, host, setting):
    assert gone(*assert_spread(session({setting: "false"}), host))


@pytest.mark.versions
def test_the_debug_log_follows_tasks_and_workers(session, host, tmp_path):
    def work(_):
        logging.getLogger("job").warning("the job's own line")
        return TaskContext.get().taskAttemptId(), os.getpid(), touch_gpu()

    conf = {"spark.sql.pyspark.worker.logging.enabled": "true"}
    conf["spark.executorEnv.SPARK_GPU_BIND_LOG"] = "Debug"
    conf["spark.executorEnv.SPARK_GPU_BIND_IDLE_SECONDS"] = "0.5"
    spark = session(conf)
    with workers_inherit(spark, PYTHONPATH=str(tmp_path)):
        (tmp_path / "sitecustomize.py").write_text(STDERR_TO_FILE)
        placed = F.udf(work, "task long, pid long, gpu string", useArrow=False)
        task, pid, gpu = spark.range(0, 1, 1, 1).select(placed("id")).collect()[0][0]
        with pytest.raises(Exception, match="ZeroDivisionError"):
            each_task(spark, lambda: 1 / 0, 1)
    assert gone(pid)
    log = (tmp_path / "stderr").read_text()
    assert f"Task {task} goes to worker {pid}, on GPU {host.uuids.index(gpu)} ({gpu})" in log
    assert f"Worker {pid} ends: it was idle" in log and "ends: its task failed" in log
    if spark_version() >= (4, 1):
        assert [row.msg for row in spark.tvf.python_worker_logs().collect()] == [
            "the job's own line"
        ]


@pytest.mark.versions
def test_encrypted_broadcasts_follow_tasks_across_workers(session):
    names = ("spark.io.encryption.enabled", "spark.python.unix.domain.socket.enabled")
    spark = session(dict.fromkeys(names, "true"))
    shared = [spark.sparkContext.broadcast(list(range(size))) for size in (50_000, 3)]
    assert each_task(spark, lambda: [len(b.value) for b in shared], 12) == [[50_000, 3]] * 12
    small = shared[1]
    assert each_task(spark, lambda: small.value, 12) == [[0, 1, 2]] * 12


@pytest.mark.versions
def test_a_stock_worker_knows_that_it_is_reused_and_can_end_itself(host):
    def task():
        if reused := is_stock_worker_with_earlier_tasks():
            forbid_reuse()
        return reused, os.getpid()

    stock = SparkSession.builder.master("local[1]").config(HOOK_SETTING, "pyspark.daemon")
    with stock.getOrCreate() as spark:
        reused, pids = zip(*each_task(spark, task, 3), strict=True)
    assert reused == (False, True, False) and pids[0] == pids[1] != pids[2]


def test_a_preloaded_module_that_starts_cuda_is_refused(session):
    spark = session({"spark.executorEnv.SPARK_GPU_BIND_PRELOAD": "json, eager"})
    with pytest.raises(Exception, match="CUDA would start in the Python daemon"):
        each_task(spark, touch_gpu, 1)


@pytest.mark.versions
def test_another_daemon_module_is_chained(session, host):
    assert_spread(session({"spark.python.daemon.module": "other_daemon"}), host, "daemon")


@pytest.mark.skipif(spark_version() < (4, 0), reason="Spark 3.5's daemon has a fixed worker")
@pytest.mark.parametrize("daemon", ["true", "false"])
@pytest.mark.versions
def test_a_custom_worker_module_runs_bound(session, host, daemon):
    conf = {
        "spark.python.worker.module": "pyspark_custom_worker",
        "spark.python.use.daemon": daemon,
    }
    assert_spread(session(conf), host, "worker")


@pytest.mark.skipif(spark_version() < (4, 0), reason="it must look like the newest Spark")
def test_an_unknown_spark_is_refused_or_bound_without_parsing(session, host):
    conf = {"spark.executorEnv.SPARK_GPU_BIND_PRELOAD": "future_spark"}
    spark = session(conf)
    with pytest.raises(Exception, match=r"does not know Spark 9\.0.*worker\.reuse=false"):
        each_task(spark, touch_gpu, 1)
    spark.stop()
    assert_spread(session(conf | {"spark.python.worker.reuse": "false"}), host)


def test_the_hook_is_shipped_to_executors_that_lack_it(host, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare")
    monkeypatch.setenv("PYSPARK_PYTHON", str(tmp_path / "bare/bin/python"))
    monkeypatch.chdir(tmp_path)
    from spark_gpu_bind.testing.cluster import discovery_script

    conf = {
        "spark.worker.resource.gpu.discoveryScript": str(discovery_script(tmp_path, ["2"])),
        **{f"spark.{owner}.resource.gpu.amount": 1 for owner in ("worker", "executor", "task")},
    }
    builder = SparkSession.builder.master("local-cluster[1,1,1024]").config(map=conf)
    with sgb.configure(builder, ship=True).getOrCreate() as spark:
        ((used, home, python),) = each_task(
            spark, lambda: (touch_gpu(), sgb.__file__, sys.prefix), 1
        )
    assert used == host.uuids[2]
    assert "spark_gpu_bind.zip" in home and Path(python) == tmp_path / "bare"
    assert pyspark.SparkContext._active_spark_context is None


EXTERNAL_WORKERS = "spark.sql.execution.udf.unified.execution.enabled"
NEWEST_WAYS = pytest.mark.skipif(spark_version() < (4, 3), reason="new in Spark 4.3")


def gpu_of_each_row(spark, ran):
    def note(frames):
        ran.touch()
        for frame in frames:
            yield frame.assign(used=touch_gpu_in_native_thread(), own=sgb.assignment().device.uuid)

    return spark.range(0, 4, 1, 4).mapInPandas(note, "id long, used string, own string", True)


@NEWEST_WAYS
def test_pipelined_udfs_are_bound_and_scorers_and_ranks_get_their_rows(session, host, tmp_path):
    conf = {"spark.sql.execution.arrow.maxRecordsPerBatch": 100}
    spark = session(conf | {"spark.python.udf.pipelined.enabled": "true"})
    is_pipelined = F.udf(lambda _: os.environ.get("SPARK_PIPELINED_UDF"))
    assert spark.range(1).select(is_pipelined("id")).first()[0] == "1"
    rows = gpu_of_each_row(spark, tmp_path / "ran").collect()
    assert all(row.used == row.own for row in rows) and len({row.used for row in rows}) > 1

    table = spark.range(0, 20_000, 1, 2)
    for direct_read in (True, False):
        score = sgb.predict_udf(
            lambda _: lambda ids: ids * 2, "long", format="numpy", direct_read=direct_read
        )
        scored = score.with_column(table, "twice", "id")
        assert len(scored.limit(3).collect()) == 3  # it leaves the reading thread behind
        assert scored.where("twice = 2 * id").count() == 20_000
    ranks = sgb.run(lambda ctx: (ctx.rows, touch_gpu() == ctx.device.uuid), table, workers=2)
    assert ranks == [(10_000, True)] * 2


def test_external_udf_workers_are_refused():
    with pytest.raises(sgb.GpuBindError, match=r"unified.* without the hook.* Remove the setting"):
        sgb.configure(SparkSession.builder.config(EXTERNAL_WORKERS, " True"), guard=False)


@NEWEST_WAYS
def test_where_configure_does_not_see_the_setting_spark_starts_no_external_worker(host, tmp_path):
    """They name pyspark.worker themselves. Once Spark can start one, the hook must learn to."""
    conf = {HOOK_SETTING: "spark_gpu_bind.daemon", EXTERNAL_WORKERS: "true"}
    with (
        SparkSession.builder.config(map=conf).master("local[4]").getOrCreate() as spark,
        pytest.raises(Exception, match=r"NoClassDefFoundError|No UDF dispatcher factory"),
    ):
        gpu_of_each_row(spark, tmp_path / "ran").collect()
    assert not (tmp_path / "ran").exists()
