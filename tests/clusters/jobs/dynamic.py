"""Use the product under dynamic allocation, and print what was seen. Arguments: a folder, the steps.

A standalone worker has two GPUs and a shuffle service, as on EMR, so any idle executor is removed.
That service listens on every interface: run this in a network of its own.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyspark
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.driver import preflight
from spark_gpu_bind.processes import enclosing_jvm, start_time
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.testing import SimulatedMachine, simulated_cluster, touch_gpu
from spark_gpu_bind.testing.cluster import QUICK_JVM, discovery_script, scratch_spark_home
from spark_gpu_bind.xgboost import XGBRegressor

warnings.filterwarnings("error", "Rows go through Arrow")
folder, steps = Path(sys.argv[1]), sys.argv[2:]
MASTER, IDLE_SECONDS = "spark://127.0.0.1:7077", 2
SETTINGS = {
    "spark.shuffle.service.enabled": True,
    "spark.dynamicAllocation.enabled": True,
    "spark.dynamicAllocation.shuffleTracking.enabled": False,
    "spark.dynamicAllocation.executorIdleTimeout": f"{IDLE_SECONDS}s",
    "spark.dynamicAllocation.maxExecutors": 3,
    "spark.task.maxFailures": 1,
}
CLIENT = """
import json, spark_gpu_bind as sgb
from pyspark.sql import SparkSession
spark = SparkSession.builder.remote("sc://127.0.0.1").getOrCreate()
ranks = sgb.run(lambda ctx: [ctx.device.uuid, ctx.rows], spark.range(100), 2, wait_for_slots=300)
try:
    sgb.run(print, workers=4)
except sgb.GpuBindError as error:
    print(json.dumps({"ranks": ranks, "refused": repr(error)}))
"""


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def all_executors_go():
    until(lambda: driver_internals.executor_count(spark) == 0)


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:1500]


def run():
    def rank(ctx):
        (folder / "running").touch()
        until((folder / "tried").exists)
        ids = [int(id) for batch in ctx.batches(64, "numpy") for id in batch["id"]]
        return {"gpu": touch_gpu(), "ids": ids}

    # Under Spark's default for this setting, a task raises for such a text.
    spark.conf.set("spark.sql.legacy.timeParserPolicy", "LEGACY")
    day = "to_date(concat('2020-01-01 and ', id), 'yyyy-MM-dd')"
    table = spark.range(300).where(f"year({day}) = 2020")
    other = spark.sparkContext.parallelize([], 1).barrier().mapPartitions(list)
    with ThreadPoolExecutor(1) as pool:
        ranks = pool.submit(sgb.run, rank, table, 2, wait_for_slots=300)
        until(lambda: ranks.done() or (folder / "running").exists())
        refusal = error_of(other.collect)
        (folder / "tried").touch()
        return {"ranks": ranks.result(), "other barrier job": refusal}


def holders():
    """One executor is idle with its rows while another still makes its own."""
    (arrivals := folder / "arrivals").mkdir()

    def jvms():
        return {int(name.split()[0]) for name in os.listdir(arrivals)}

    @F.udf("long")
    def slowly(id):
        (arrivals / f"{enclosing_jvm()} {id}").touch()
        until(lambda: len(os.listdir(arrivals)) == 4)
        time.sleep(3 * IDLE_SECONDS * (enclosing_jvm() == max(jvms())))
        return id

    def rank(ctx):
        (other,) = jvms() - {enclosing_jvm()}
        until(lambda: start_time(other) is None)
        return ctx.rows

    table = spark.range(0, 4, 1, 4).select(slowly("id").alias("id"))
    return sgb.run(rank, table, balance=False, wait_for_slots=300)


def fit():
    table = spark.range(400).selectExpr("id % 2 x", "id % 2 label")
    estimator = XGBRegressor(workers=2, device="cpu", n_estimators=20, wait_for_slots=300)
    scored = estimator.fit(table).transform(table)
    return scored.selectExpr("max(abs(prediction - label))").first()[0]


def score():
    def load(_):
        return lambda ids: [os.getpid()] * len(ids)

    scorer, output = sgb.predict_udf(load, "long", "numpy", shared=True), str(folder / "scores")
    spark.conf.set("spark.sql.shuffle.partitions", 1)
    for rows in 10, 20:
        table = spark.range(0, rows, 1, 1)
        sgb.write_resumable(table, lambda t: scorer.with_column(t, "pid", "id"), output, key="id")
        stored = spark.read.parquet(output).orderBy("id").select("id", "pid").collect()
        if rows == 10:
            all_executors_go()
            until(lambda: all(start_time(row.pid) is None for row in stored))  # noqa: B023
    return stored


def refusals():
    preflight.FIRST_EXECUTOR_SECONDS = 3
    seen = [error_of(lambda: sgb.run(print, workers=n, wait_for_slots=1)) for n in (4, 3)]  # noqa: B023
    preflight.FIRST_EXECUTOR_SECONDS = 300
    threading.Timer(3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with contextlib.suppress(KeyboardInterrupt, pyspark.errors.PySparkException):
        sgb.run(print, workers=3)
    targets = (
        spark._jsc.sc().executorAllocationManager().get().numExecutorsTargetPerResourceProfileId()
    )
    until(lambda: targets.apply(0) == 0)
    return seen


def restart():
    def rank(ctx):
        if (saved := ctx.load_checkpoint()) is None:
            ctx.save_checkpoint(ctx.rank)
            if ctx.rank:
                os.kill(enclosing_jvm(), signal.SIGKILL)
            signal.pause()
        return [saved, ctx.rows]

    options = {"checkpoint_dir": folder / "checkpoints", "max_restarts": 1, "wait_for_slots": 300}
    return sgb.run(rank, spark.range(100), 2, **options)


def two_at_once():
    (arrivals := folder / "gangs").mkdir()

    def rank(ctx):
        (arrivals / ctx.device.uuid).touch()
        until(lambda: len(os.listdir(arrivals)) == 2)
        return ctx.device.uuid

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: sgb.run(rank, wait_for_slots=300)[0], range(2)))


def without_the_rule():
    key = "spark.sql.optimizer.excludedRules"
    spark.conf.set(key, "org.apache.spark.sql.catalyst.optimizer.ConvertToLocalRelation")
    refusal = error_of(lambda: sgb.run(print))
    spark.conf.unset(key)
    return refusal


def connect():
    spark._jvm.org.apache.spark.sql.connect.service.SparkConnectService.start(spark._jsc.sc())
    return json.loads(subprocess.check_output([sys.executable, "-c", CLIENT]).splitlines()[-1])


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


machine, home = SimulatedMachine(folder / "gpus", 2), scratch_spark_home(folder)
options = {
    "spark.master.rest.enabled": "false",
    "spark.shuffle.service.enabled": "true",
    "spark.worker.resource.gpu.amount": 2,
    "spark.worker.resource.gpu.discoveryScript": discovery_script(folder, ["0", "1"]),
}
variables = {
    "SPARK_HOME": str(home),
    "SPARK_SCALA_VERSION": "2.12" if pyspark.__version__.startswith("3.") else "2.13",
    "SPARK_DAEMON_JAVA_OPTS": QUICK_JVM + "".join(f" -D{k}={v}" for k, v in options.items()),
    "SPARK_LOCAL_DIRS": str(folder),
}
with contextlib.ExitStack() as running:

    def start(role, *arguments):
        command = [home / "bin/spark-class", f"org.apache.spark.deploy.{role}", *arguments]
        log = running.enter_context(open(folder / role, "w"))
        own = os.environ | machine.environment() | variables
        process = subprocess.Popen(command, env=own, stdout=log, stderr=log)
        running.callback(process.wait)
        running.callback(process.terminate)

    start("master.Master", "--host", "127.0.0.1")
    until(lambda: listening(7077))
    start("worker.Worker", "--cores", "4", "--memory", "4g", "--work-dir", folder / "work", MASTER)
    shape = {"executor_gpus": 1, "task_gpus": 0.5, "master": MASTER, "conf": SETTINGS}
    spark = running.enter_context(simulated_cluster(machine=machine, **shape)).spark
    seen = {"gpus": machine.uuids, "at first": driver_internals.executor_count(spark)}
    for step in steps:
        print("Step", step, time.ctime(), file=sys.stderr)
        seen[step] = globals()[step]()
    all_executors_go()
print(json.dumps(seen))
