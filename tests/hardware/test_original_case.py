"""xgboost4j's GPU build under spark-rapids, with no setting of this package's.

Both jars are for Spark 3.5.0 to 3.5.5, so put such a PySpark first on PYTHONPATH. Nothing is
compiled, and nothing is downloaded once the jars are in the cache. The rehearsal takes the same
steps on the CPU, with spark-rapids only explaining its plans.
"""

import contextlib
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyspark
import pytest
from clusters.downloads import maven_jars
from harness import eventually, real_cluster
from pyspark.sql import DataFrame

import spark_gpu_bind as sgb
from spark_gpu_bind import processes
from spark_gpu_bind.devices.inventory import context_holders, read_inventory
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.spark.java import without_java_trace
from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel

pytestmark = [
    pytest.mark.skipif(
        not re.fullmatch(r"3\.5\.[0-5]", pyspark.__version__), reason="needs Spark 3.5.0 to 3.5.5"
    ),
    pytest.mark.timeout(560),
]
JARS = ("ml.dmlc:xgboost4j-spark-gpu_2.12:3.4.0", "com.nvidia:rapids-4-spark_2.12:25.04.0")
FEATURES, ROWS, PATIENCE_SECONDS = ["a", "b", "c"], 20_000, 400
REHEARSAL = {
    "spark.rapids.sql.mode": "explainOnly",
    "spark.rapids.skipGpuArchitectureCheck": True,
    "spark.rapids.sql.enabled": False,  # or xgboost4j insists on the GPU
}


def print_executor_logs():
    """The first executor's end tells why it was replaced, and the last one's where it is."""
    logs = sorted(Path(os.environ["SPARK_HOME"]).glob("work/*/*/std*"), key=os.path.getmtime)
    for log in dict.fromkeys([*logs[:2], *logs[-2:]]):
        lines = log.read_text(errors="replace").splitlines()
        told = [line[:300] for line in lines if not re.match(r"\s+at |.* INFO ", line)]
        print(f"--- {log}", *told[-30:], sep="\n")


@contextlib.contextmanager
def telling_everything(spark):
    """The logs go with the cluster, and a job would wait for ever for an executor that fails."""
    watch = threading.Timer(PATIENCE_SECONDS, spark.sparkContext.cancelAllJobs)
    watch.start()
    try:
        yield
    except BaseException as error:
        print(without_java_trace(error)[:3000], f"On the GPUs: {context_holders()}", sep="\n")
        print_executor_logs()
        raise
    finally:
        watch.cancel()


@contextlib.contextmanager
def watching_contexts(uuid):
    """Every process that holds a context on the GPU at some time, and its most memory."""
    seen, done = {}, threading.Event()

    def look():
        for pid, size in context_holders().get(uuid) or ():
            seen[pid] = max(seen.get(pid, 0), size or 0)

    def watch():
        while not done.wait(0.3):
            look()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
    look()


@contextlib.contextmanager
def session(device):
    jars = ":".join(str(jar) for name in JARS for jar in maven_jars(name, without=["*:*"]))
    conf = {
        "spark.plugins": "com.nvidia.spark.SQLPlugin",
        "spark.driver.extraClassPath": jars,
        "spark.executor.extraClassPath": jars,
        "spark.sql.session.timeZone": "UTC",
        "spark.task.maxFailures": 1,
    }
    if device == "cuda":
        cluster = real_cluster(memory_mb=4096, conf=conf)
    else:
        cluster = simulated_cluster(1, memory_mb=2048, conf=conf | REHEARSAL)
    with cluster as started, telling_everything(spark := getattr(started, "spark", started)):
        assert eventually(lambda: driver_internals.task_slots(spark) == 1, 200), "no executor"
        yield spark


def train_and_score_in_the_jvm(spark, rows, device, folder):
    library = spark._jvm.ml.dmlc.xgboost4j.scala.spark
    names = spark.sparkContext._gateway.new_array(spark._jvm.String, len(FEATURES))
    for position, name in enumerate(FEATURES):
        names[position] = name
    estimator = library.XGBoostClassifier().setFeaturesCol(names)
    assert library.GpuXGBoostPlugin().isEnabled(rows._jdf) == (device == "cuda")
    if device == "cpu":  # only its GPU route takes a list of columns
        estimator = library.XGBoostClassifier()
        rows = rows.selectExpr("*", f"array({', '.join(FEATURES)}) features")
    estimator.setDevice(device).setNumWorkers(1).setNumRound(10)
    estimator.setRabitTrackerHostIp("127.0.0.1")
    estimator.fit(rows._jdf).save(str(folder / "model"))
    model = library.XGBoostClassificationModel.load(str(folder / "model"))
    model.nativeBooster().saveModel(str(booster := folder / "booster.json"))
    scored = DataFrame(model.transform(rows._jdf), spark)
    return SimpleNamespace(booster=booster, scores=scores_of(scored))


def scores_of(scored):
    """Each row's label and its chance of being 1, in the order of the ids."""
    rows = sorted(scored.select("id", "label", "probability").collect())
    return np.array([(row.label, row.probability[1]) for row in rows])


def accuracy(scores):
    assert len(scores) == ROWS
    return np.mean(scores[:, 0] == (scores[:, 1] > 0.5))


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=pytest.mark.hardware, id="real"),
        pytest.param("cpu", marks=pytest.mark.thorough, id="rehearsal"),
    ],
)
def test_xgboost4j_and_python_share_a_gpu_that_the_driver_never_opens(device, tmp_path):
    with session(device) as spark:
        card, drivers = read_inventory().cards[0], driver_internals.driver_pids(spark)
        (executor,) = (pid for pid in processes.all_pids() if is_executor_of(drivers[1], pid))
        assert (
            f"CUDA_VISIBLE_DEVICES={card.uuid}\0" in Path(f"/proc/{executor}/environ").read_text()
        )
        assert spark._jvm.System.getenv("CUDA_VISIBLE_DEVICES") == ""
        columns = [f"float(rand({seed})) {name}" for seed, name in enumerate(FEATURES)]
        made = spark.range(0, ROWS, 1, 1).selectExpr("id", *columns)
        made.selectExpr("*", "float(a > b) label").write.parquet(str(tmp_path / "rows"))
        rows = spark.read.parquet(str(tmp_path / "rows"))

        with watching_contexts(card.uuid) as holders:
            jvm = train_and_score_in_the_jvm(spark, rows, device, tmp_path)
        print(f"xgboost4j: accuracy {accuracy(jvm.scores)}, holders {holders} of {card.memory}")
        model = XGBModel.from_booster(jvm.booster, FEATURES, device=device)
        ours = scores_of(model.transform(rows))
        print(f"from_booster: differs by at most {abs(ours - jvm.scores).max()}")
        estimator = XGBClassifier(features=FEATURES, n_estimators=10, device=device, progress=False)
        fitted = scores_of(estimator.fit(rows).transform(rows))
        print(f"fit: accuracy {accuracy(fitted)}", report := sgb.audit(spark), sep="\n")

        assert min(accuracy(jvm.scores), accuracy(fitted)) > 0.97
        np.testing.assert_allclose(ours, jvm.scores, atol=1e-5)
        assert "libxgboost4j" in Path(f"/proc/{drivers[1]}/maps").read_text()  # for the tracker
        assert not holders.keys() & set(drivers) and report.problems == []
        if device == "cuda":
            assert list(holders) == [executor]
            assert 0.4 < holders[executor] / card.memory < 0.6  # the pool, and a little more


def is_executor_of(driver, pid):
    return driver in processes.lineage(pid) and "--executor-id" in processes.command_line(pid)
