"""Sessions that turn on a plugin with spark-rapids' name, and say nothing else."""

import json
import os

import pytest
from harness import each_task, eventually, started, workers_inherit
from pyspark.sql import functions as F

from spark_gpu_bind.devices.rapids_pool import POOL_VARIABLE, SHARE_SETTING
from spark_gpu_bind.driver import rapids
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.processes import start_time
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.testing import SimulatedMachine, hold_gpu_memory, simulated_cluster, touch_gpu

pytestmark = pytest.mark.slow
FRACTION = "spark.rapids.memory.gpu.allocFraction"
HOLD_GPU_1 = """
from spark_gpu_bind.testing import hold_gpu_memory, touch_gpu
touch_gpu(1)
print(hold_gpu_memory(7 << 30))
input()
"""


def with_rapids(jar, conf=(), **options):
    paths = {"spark.driver.extraClassPath": jar, "spark.executor.extraClassPath": jar}
    conf = paths | {"spark.plugins": rapids.PLUGIN, "spark.task.maxFailures": 1} | dict(conf)
    return simulated_cluster(conf=conf, **options)


class TestOnACluster:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, touch_jar, tmp_path_factory):
        """Discovery prints a UUID. NVML lists no process, as in many containers."""
        machine = SimulatedMachine(tmp_path_factory.mktemp("gpus"), 2, process_list=False)
        options = {"machine": machine, "addresses": machine.uuids[1:], "task_gpus": 0.5}
        with with_rapids(touch_jar, **options) as cluster:
            assert eventually(lambda: driver_internals.task_slots(cluster.spark) == 2, 120)
            yield cluster

    def test_the_jvm_is_masked_and_its_address_is_a_number(self, cluster):
        spark, own = cluster.spark, cluster.machine.uuids[1]
        assert spark.sparkContext.getConf().get(FRACTION) == "0.5"
        assert each_task(spark, touch_gpu, 1) == [own]
        (task,) = json.loads(spark._jvm.Touch.tasks(spark._jsc, 1))
        assert (task["address"], task["task"], task["native"]) == ("0", own, own)
        assert spark._jvm.Touch.onNativeThread() == "error 100"

    def test_the_pool_does_not_count_against_idle_workers(self, cluster):
        spark = cluster.spark
        with started(HOLD_GPU_1, cluster.machine) as holder:
            assert holder.stdout.readline()
            pid = F.udf(lambda _: touch_gpu() and os.getpid(), "long", useArrow=False)
            idle = spark.range(0, 1, 1, 1).select(pid("id")).first()[0]
            each_task(spark, touch_gpu, 1)
            assert start_time(idle)

    def test_tasks_divide_what_the_pool_leaves(self, spark):
        with workers_inherit(spark, SPARK_GPU_BIND_MEMORY_SHARE="true"):
            limits = each_task(spark, lambda: os.environ["CUPY_GPU_MEMORY_LIMIT"], 1)
        assert limits == ["21.09%"]  # a quarter, less a context

    def test_running_out_of_memory_names_the_pool(self, spark):
        with pytest.raises(
            Exception, match=f"keeps about 50% of the card .* lower {SHARE_SETTING}"
        ):
            each_task(spark, lambda: hold_gpu_memory(17 << 30), 1)
        unplanned = workers_inherit(spark, **{POOL_VARIABLE: ""})
        with unplanned, pytest.raises(Exception, match="its pool takes all of the card"):
            each_task(spark, lambda: hold_gpu_memory(17 << 30), 1)

    def test_its_python_support_cannot_be_turned_on_later(self, spark):
        with pytest.raises(SettingError, match="Python GPU support"):
            spark.conf.set(rapids.PYTHON_SUPPORT, True)
        spark.conf.set(rapids.PYTHON_SUPPORT, False)
        assert spark.conf.get(rapids.PYTHON_SUPPORT) == "false"

    @pytest.fixture
    def spark(self, cluster):
        return cluster.spark


def test_on_local_an_exclusive_gpu_is_refused_at_the_start(touch_jar):
    refusal = pytest.raises(SettingError, match="exclusive-process mode")
    with refusal, with_rapids(touch_jar, master="local[2]", exclusive=True):
        pass


@pytest.mark.thorough
def test_on_a_cluster_an_exclusive_gpu_fails_every_job(touch_jar):
    with with_rapids(touch_jar, gpus=1, exclusive=True) as cluster:  # noqa: SIM117
        with pytest.raises(Exception, match="exclusive-process mode, so spark-rapids"):
            cluster.spark.range(4).count()


@pytest.mark.thorough
def test_unmasked_on_request_an_exclusive_gpu_is_explained(touch_jar):
    with with_rapids(touch_jar, gpus=1, exclusive=True, jvm=False) as cluster:
        spark = cluster.spark
        assert eventually(lambda: driver_internals.task_slots(spark) == 1, 120)
        assert spark.sparkContext.getConf().get("spark.plugins.defaultList") is None
        with started(
            "from spark_gpu_bind.testing.touch import *; print(touch_gpu()); input()",
            cluster.machine,
        ) as holder:
            assert holder.stdout.readline()
            with pytest.raises(Exception, match="exclusive-process mode, so spark-rapids"):
                each_task(spark, touch_gpu, 1)
