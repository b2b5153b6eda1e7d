"""Jobs under spark-submit, on a standalone master whose two workers offer GPUs 1 and 2 of four."""

import contextlib
import json
import socket
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from clusters.downloads import conda_programs
from harness import COMMAND, environment, eventually, gone, last_json, run, thorough

from spark_gpu_bind.gang.network import free_port
from spark_gpu_bind.testing import SimulatedMachine
from spark_gpu_bind.testing.cluster import QUICK_JVM, discovery_script, scratch_spark_home

pytestmark = pytest.mark.slow
NO_DEVICE, BUSY = "error 100", "error 46"
SMALL = {
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.master.rest.enabled": "false",
    "spark.cores.max": 2,
    "spark.scheduler.minRegisteredResourcesRatio": 1,
    "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
    "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": 240,
    "spark.executor.extraJavaOptions": QUICK_JVM,
}
LATE_CONFIGURE = """
import spark_gpu_bind as sgb
from pyspark.sql import SparkSession

spark = sgb.configure(SparkSession.builder, jvm=True).getOrCreate()
tasks = spark._jvm.Touch.tasks(spark._jsc, 2)
pid = spark._jvm.java.lang.management.ManagementFactory.getRuntimeMXBean().getName().split("@")[0]
print('{"driver": "%s", "pid": %s, "tasks": %s}' % (spark._jvm.Touch.onNativeThread(), pid, tasks))
"""
RAPIDS_JOB = """
import json, os, sys
import spark_gpu_bind as sgb
from pyspark.sql import SparkSession

builder = SparkSession.builder
if "configure" in sys.argv:
    builder = sgb.configure(builder.config("spark.gpuBind.rapidsShare", 0.7))
spark = builder.getOrCreate()
seen = {
    "fraction": spark.conf.get("spark.rapids.memory.gpu.allocFraction"),
    "driver": spark._jvm.Touch.onNativeThread(),
    "pid": os.getppid(),
    "tasks": json.loads(spark._jvm.Touch.tasks(spark._jsc, 2)),
}
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    machine, home = SimulatedMachine(folder / "gpus", 4, exclusive=True), scratch_spark_home(folder)
    variables = {
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_DAEMON_JAVA_OPTS": f"{QUICK_JVM} -Dspark.master.rest.enabled=false",
        "SPARK_SUBMIT_OPTS": QUICK_JVM,
        "SPARK_LOCAL_DIRS": str(folder),
        "PYSPARK_PYTHON": sys.executable,
    }
    port = free_port("127.0.0.1", None)
    url = f"spark://127.0.0.1:{port}"

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def submit(flags, *arguments, check=True, java_home=None, **conf):
        """With the file that `spark-gpu-bind conf standalone FLAGS` prints."""
        assert gone(*(entry.pid for entry in machine.ledger()))  # the last job's executors
        (folder / "gpu.conf").write_text(run([*COMMAND, "conf", "standalone", *flags]).stdout)
        command = [
            home / "bin/spark-submit",
            "--master",
            url,
            "--properties-file",
            folder / "gpu.conf",
        ]
        java = {"JAVA_HOME": str(java_home)} if java_home else {}
        conf |= {f"spark.executorEnv.{name}": value for name, value in java.items()}
        for key, value in (SMALL | conf).items():
            command += ["--conf", f"{key}={value}"]
        return run([*command, *arguments], machine, check, **variables, **java)

    with contextlib.ExitStack() as running:

        def start(role, *arguments):
            command = [home / "bin/spark-class", f"org.apache.spark.deploy.{role}"]
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--webui-port", "0", *arguments],
                env=environment(machine, **variables),
            )
            running.callback(process.wait)
            running.callback(process.terminate)

        start("master.Master", "--port", str(port))
        assert eventually(listening)
        for address in "12":
            (own := folder / f"worker{address}").mkdir()
            (own / "worker.conf").write_text(
                "spark.worker.resource.gpu.amount 1\n"
                f"spark.worker.resource.gpu.discoveryScript {discovery_script(own, [address])}\n"
            )
            sizes = ["--cores", "2", "--memory", "4g", "--work-dir", own]
            start("worker.Worker", *sizes, "--properties-file", own / "worker.conf", url)
        yield SimpleNamespace(machine=machine, submit=submit, folder=folder)


def assert_masked(result, machine):
    assert result["driver"] == NO_DEVICE and machine.opened_by(result["pid"]) == set()
    assert {task["task"] for task in result["tasks"]} == set(machine.uuids[1:3])
    for task in result["tasks"]:
        assert machine.opened_by(task["pid"]) == {task["task"]} == {task["native"]}


def test_without_the_settings_the_driver_takes_gpu_0_and_native_threads_fail(standalone, touch_jar):
    result = last_json(standalone.submit([], "--class", "Touch", touch_jar, 2))
    assert result["driver"] == standalone.machine.uuids[0]
    assert [task["native"] for task in result["tasks"]] == [BUSY, BUSY]


@pytest.mark.parametrize("java", [None, thorough(21), 25])
def test_a_java_job_in_client_mode(standalone, touch_jar, java):
    """The driver's agent uses private members of the JDK, which differ between its versions."""
    home = java and (conda_programs(f"openjdk={java}") / "java").resolve().parent.parent
    done = standalone.submit(["--jvm"], "--class", "Touch", touch_jar, 2, java_home=home)
    assert_masked(last_json(done), standalone.machine)


@pytest.mark.thorough
def test_a_java_job_in_cluster_mode(standalone, touch_jar, tmp_path):
    result = tmp_path / "result.json"
    arguments = ["--deploy-mode", "cluster", "--class", "Touch", touch_jar, 2, result]
    standalone.submit(
        ["--jvm"], *arguments, **{"spark.standalone.submit.waitAppCompletion": "true"}
    )
    assert_masked(json.loads(result.read_text()), standalone.machine)


def test_configure_guards_a_jvm_that_spark_submit_has_started(standalone, touch_jar, tmp_path):
    (tmp_path / "job.py").write_text(LATE_CONFIGURE)
    done = standalone.submit([], "--jars", touch_jar, tmp_path / "job.py")
    assert_masked(last_json(done), standalone.machine)


@pytest.mark.parametrize(
    ("call", "fraction"),
    [("nothing", "0.5"), pytest.param("configure", "0.7", marks=pytest.mark.thorough)],
)
def test_libraries_that_only_spark_submit_names_are_seen(
    standalone, touch_jar, tmp_path, call, fraction
):
    """xgboost4j's GPU build is inside a jar of another name. It can share an exclusive GPU."""
    (job := tmp_path / "job.py").write_text(RAPIDS_JOB)
    with zipfile.ZipFile(assembly := tmp_path / "assembly.jar", "w") as jar:
        jar.writestr("ml/dmlc/xgboost4j/scala/spark/GpuXGBoostPlugin.class", "")
    plugin = {"spark.plugins": "com.nvidia.spark.SQLPlugin"}
    result = last_json(
        standalone.submit([], "--jars", f"{touch_jar},{assembly}", job, call, **plugin)
    )
    assert_masked(result, standalone.machine)
    assert result["fraction"] == fraction


def test_a_launcher_that_the_hosts_lack_fails_the_job(standalone, touch_jar):
    absent = {"spark.gpuBind.launcher": "/not/installed"}
    absent["spark.scheduler.maxRegisteredResourcesWaitingTime"] = "1s"  # none will register
    done = standalone.submit(["--jvm"], "--class", "Touch", touch_jar, 2, check=False, **absent)
    assert done.returncode and "Its launcher, /not/installed/bin/java, did not run" in done.stderr
