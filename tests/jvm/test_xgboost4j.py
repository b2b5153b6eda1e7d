"""Real, unchanged xgboost4j-spark in masked executors. It trains on CPUs: the simulator cannot."""

from pathlib import Path

import pytest
from clusters.downloads import maven_jars
from harness import eventually
from pyspark.sql import DataFrame

from spark_gpu_bind import processes
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import simulated_cluster

pytestmark = pytest.mark.cluster


def test_xgboost4j_trains_and_predicts_across_masked_executors():
    scala = "2.13" if spark_version() >= (4, 0) else "2.12"
    (jar,) = maven_jars(f"ml.dmlc:xgboost4j-spark_{scala}:3.1.1", without=["*:*"])
    conf = {
        "spark.driver.extraClassPath": jar,
        "spark.executor.extraClassPath": jar,
        "spark.executor.cores": 1,
        "spark.executor.memory": "512m",
    }
    options = {"addresses": ["1", "3"], "executor_gpus": 1, "cores": 2, "jvm": True, "conf": conf}
    with simulated_cluster(4, exclusive=True, **options) as cluster:
        spark, machine = cluster.spark, cluster.machine
        assert eventually(lambda: driver_internals.task_slots(spark) == 2, 120)
        rows = spark.range(0, 4000, 1, 2).selectExpr("float(rand(1)) a", "float(rand(2)) b")
        rows = rows.selectExpr("array(a, b) features", "double(a > b) label")
        estimator = spark._jvm.ml.dmlc.xgboost4j.scala.spark.XGBoostClassifier()
        estimator.setNumWorkers(2).setNumRound(20).setRabitTrackerHostIp("127.0.0.1")
        scored = DataFrame(estimator.fit(rows._jdf).transform(rows._jdf), spark)
        assert scored.selectExpr("avg(int(prediction = label))").first()[0] > 0.97

        driver = driver_internals.driver_pids(spark)[1]
        # Spark starts other children at times of its own, such as `getconf`.
        executors = [pid for pid in processes.all_pids() if is_executor_of(driver, pid)]
        assert mask_of_xgboost_process(driver) == ""  # the tracker runs there
        masks = sorted(map(mask_of_xgboost_process, executors))
        assert masks == sorted([machine.uuids[1], machine.uuids[3]])


def is_executor_of(driver, pid):
    is_child = list(processes.lineage(pid))[1:2] == [driver]
    return is_child and "--executor-id" in processes.command_line(pid)


def mask_of_xgboost_process(pid):
    assert "libxgboost4j" in Path(f"/proc/{pid}/maps").read_text()
    pairs = (item.partition("=") for item in Path(f"/proc/{pid}/environ").read_text().split("\0"))
    return {name: value for name, _, value in pairs}["CUDA_VISIBLE_DEVICES"]
