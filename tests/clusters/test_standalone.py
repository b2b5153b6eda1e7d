"""A master and two workers as separate processes, driven by spark-submit."""

import contextlib
import re
import socket
import subprocess
import sysconfig
from types import SimpleNamespace

import pytest
from harness import ROOT, environment, eventually, run

from spark_gpu_bind.gang.network import free_port
from spark_gpu_bind.testing import SimulatedMachine
from spark_gpu_bind.testing.cluster import QUICK_JVM, scratch_spark_home

pytestmark = pytest.mark.slow

AUDIT_AND_GANG = """
from pyspark.sql import SparkSession
import spark_gpu_bind as sgb

print(sgb.audit(SparkSession.builder.getOrCreate()))
try:
    sgb.run(lambda ctx: None, workers=2)
except sgb.GpuBindError as error:
    print("refused", error)
"""


@contextlib.contextmanager
def standalone(folder, masks, **machine_options):
    machine, home = (
        SimulatedMachine(folder / "gpus", 2, **machine_options),
        scratch_spark_home(folder),
    )
    variables = {
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_DAEMON_JAVA_OPTS": f"{QUICK_JVM} -Dspark.master.rest.enabled=false",
        "SPARK_SUBMIT_OPTS": QUICK_JVM,
        "SPARK_LOCAL_DIRS": str(folder),
        "PATH": f"{sysconfig.get_path('scripts')}:{environment()['PATH']}",
    }
    port, properties = free_port("127.0.0.1", None), ["--properties-file", "conf/standalone.conf"]
    url = f"spark://127.0.0.1:{port}"

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def submit(job):
        options = {
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
            "spark.cores.max": 2,
            "spark.executor.extraJavaOptions": QUICK_JVM,
        }
        flags = [word for key, value in options.items() for word in ("--conf", f"{key}={value}")]
        command = [home / "bin/spark-submit", "--master", url, *properties, *flags, job]
        with contextlib.chdir(ROOT):
            return run(command, machine, **variables).stdout

    with contextlib.ExitStack() as running:

        def start(role, *arguments, **extra):
            command = [home / "bin/spark-class", f"org.apache.spark.deploy.{role}"]
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--webui-port", "0", *arguments],
                env=environment(machine, **variables, **extra),
                cwd=ROOT,
            )
            running.callback(process.wait)
            running.callback(process.terminate)

        start("master.Master", "--port", str(port))
        assert eventually(listening)
        for number, mask in enumerate(masks):
            own = ["--work-dir", folder / f"work{number}", "--cores", "1"]
            start("worker.Worker", *own, *properties, url, CUDA_VISIBLE_DEVICES=mask)
        yield SimpleNamespace(machine=machine, submit=submit)


def test_an_unchanged_job_runs_across_two_workers(tmp_path):
    with standalone(tmp_path, ["0", "1"], exclusive=True) as cluster:
        printed = cluster.submit("examples/unchanged_job.py")
    assert "driver's mask: ''" in printed
    assert set(re.findall(r"(GPU-\S+) ran", printed)) == set(cluster.machine.uuids)


def test_executors_that_discovered_the_same_gpu_are_reported(tmp_path):
    (job := tmp_path / "job.py").write_text(AUDIT_AND_GANG)
    with standalone(tmp_path, ["1", "1"], process_list=False) as cluster:
        printed = cluster.submit(job)
    assert re.search("PROBLEM: GPU 1 .* is shared with executor", printed)
    assert "UNKNOWN: NVML does not list the processes" in printed
    assert "refused Ranks 0 and 1 were both given" in printed
