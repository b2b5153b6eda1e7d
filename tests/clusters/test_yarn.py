"""Real HDFS and YARN, with the files in conf/ as they are shipped."""

import re

import pytest
from clusters import environments, tour
from clusters.hadoop import HDFS, start_hadoop
from clusters.hosts import SPARK, SYSTEM_PATH, Host, flags
from harness import ROOT

from spark_gpu_bind.driver.shipping import package_archive
from spark_gpu_bind.testing.cluster import discovery_script

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

ONE_EXECUTOR_WITH_BOTH = {
    "spark.executor.instances": 1,
    "spark.executor.cores": 2,
    "spark.executor.resource.gpu.amount": 2,
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Two GPUs that YARN does not isolate. Containers find nothing of ours on PATH."""
    with Host(tmp_path_factory.mktemp("yarn"), "node", gpus=2) as host:
        site = {
            "spark.tour.gpus": 2,
            "spark.yarn.jars": f"local:{SPARK}/jars/*",
            "spark.yarn.am.waitTime": "300s",
            "spark.yarn.report.interval": "300ms",
            "spark.yarn.scheduler.heartbeat.interval-ms": 300,
        }
        tour.site_folder(host, site)
        start_hadoop(host, SYSTEM_PATH)
        yield host


@pytest.fixture(scope="module")
def archive(node):
    return f"{environments.packed(node.shared)}#environment"


def submit(node, *arguments, **variables):
    """What the job saw, from its output or from the application master's."""
    before = set(node.folder.glob("containers/*/*"))
    try:
        output = node.run(SPARK / "bin/spark-submit", *arguments, cwd=ROOT, **variables)
    finally:
        containers = sorted(set(node.folder.glob("containers/*/*")) - before)
        logs = [path.read_text() for folder in containers for path in folder.glob("std*")]
        print(*(log[-4000:] for log in logs), sep="\n-----\n")
    return tour.seen_in("\n".join([output, *logs]))


def shipped(name):
    return ["--load-spark-defaults", "--properties-file", f"conf/{name}.conf"]


def check_everything(node, seen, model):
    tour.check_binding(seen, node.machine.uuids)
    tour.check_run(seen, node.machine.uuids)
    tour.check_fit(seen, model)
    for task in seen["tasks"]:
        assert task["gpu"] == node.machine.uuids[int(task["address"])]
        assert re.search(r"/container_[^/]*/(\./)?environment/", task["python"])


def with_site_settings(node):
    """The way for any Spark: a copy of the site's file, with ours after it."""
    site, ours = node.folder / "spark-conf/spark-defaults.conf", ROOT / "conf/yarn.conf"
    (both := node.folder / "both.conf").write_text(site.read_text() + ours.read_text())
    return both


def test_client_mode_with_a_packed_environment(node, archive):
    both = with_site_settings(node)
    seen = submit(
        node,
        *["--properties-file", both, "--archives", archive, *flags(ONE_EXECUTOR_WITH_BOTH)],
        *["--files", "README.md"],  # which must not displace the discovery script
        *[tour.JOB, f"{HDFS}/models/client", "run", "fit"],
        PYSPARK_PYTHON="./environment/bin/python",
    )
    check_everything(node, seen, f"{HDFS}/models/client")
    assert {task["jvm_mask"] for task in seen["tasks"]} == {",".join(node.machine.uuids)}


def test_dynamic_allocation_starts_with_no_executor(node, archive):
    dynamic = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.maxExecutors": 2,
        "spark.dynamicAllocation.executorIdleTimeout": "1s",
        "spark.dynamicAllocation.shuffleTracking.timeout": "1s",
        "spark.executor.instances": 0,
    }
    arguments = ["--properties-file", with_site_settings(node), "--archives", archive]
    job = [*flags(dynamic), tour.JOB.with_name("elastic.py")]
    seen = submit(node, *arguments, *job, PYSPARK_PYTHON="./environment/bin/python")
    assert seen["executors"] == [0, 0] and seen["error"] < 0.01
    assert [rows for _, rows in seen["ranks"]] == [50, 50]
    assert len({jvm for jvm, _ in seen["ranks"]}) == 2


@pytest.mark.thorough
def test_cluster_mode_with_a_packed_environment(node, archive):
    packed = {
        "spark.pyspark.python": "./environment/bin/python",
        "spark.yarn.appMasterEnv.PATH": "{{PWD}}/environment/bin:/usr/local/bin:/usr/bin:/bin",
        "spark.pyspark.driver.python": "./environment/bin/spark-gpu-bind-python",
    }
    seen = submit(
        node,
        *[*shipped("yarn-cluster"), "--archives", archive, *flags(ONE_EXECUTOR_WITH_BOTH | packed)],
        *[tour.JOB, "/models/cluster", "run", "fit"],  # HDFS is the default file system
    )
    check_everything(node, seen, f"{HDFS}/models/cluster")
    assert seen["driver"]["jvm_mask"] == ""


def test_two_executors_on_one_node_lease_different_gpus_for_their_jvms(node, archive):
    options = ["yarn", "--deploy-mode", "cluster", "--archive", archive]
    settings = ["--properties-file", tour.printed_settings(node, *options)]
    seen = submit(node, *settings, "--num-executors", 2, tour.JOB, "-", "run")
    assert len(seen["audit"]["executors"]) == 2
    tour.check_binding(seen, node.machine.uuids)
    tour.check_jvms(seen)
    tour.check_run(seen, node.machine.uuids)


@pytest.mark.thorough
def test_cluster_mode_ships_the_package_to_nodes_that_lack_it(node):
    python = environments.without_the_package(node.shared / "bare") / "bin/python"
    (zipped := node.shared / "driver.zip").write_bytes(package_archive().read_bytes())
    script = discovery_script(node.shared, ["1"])
    bare = {
        "spark.executor.instances": 1,
        "spark.tour.gpus": 1,
        "spark.pyspark.python": python,
        "spark.pyspark.driver.python": python,
        "spark.executor.resource.gpu.discoveryScript": script,
    }
    arguments = [*shipped("yarn-cluster"), "--py-files", zipped, *flags(bare)]
    seen = submit(node, *arguments, tour.JOB, "-", "ship")
    tour.check_binding(seen, node.machine.uuids[1:])


@pytest.mark.thorough
def test_client_mode_ships_the_launcher_too(node):
    python = environments.without_the_package(node.shared / "bare-too") / "bin/python"
    script = discovery_script(node.shared, ["0", "1"])
    bare = {"spark.executor.instances": 2, "spark.executor.resource.gpu.discoveryScript": script}
    arguments = [*shipped("yarn"), *flags(bare), tour.JOB, "-", "ship", "jvm"]
    seen = submit(node, *arguments, PYSPARK_PYTHON=python)
    tour.check_binding(seen, node.machine.uuids)
    tour.check_jvms(seen)


@pytest.mark.thorough
def test_executors_of_other_profiles_are_masked_or_refused(node, archive):
    dynamic = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.dynamicAllocation.executorIdleTimeout": "5s",
        "spark.scheduler.minRegisteredResourcesRatio": 0,
    }
    arguments = [*shipped("yarn"), "--archives", archive, *flags(dynamic)]
    job = tour.JOB.with_name("profiles.py")
    seen = submit(node, *arguments, job, PYSPARK_PYTHON="./environment/bin/python")
    assert seen["masks"] in [[uuid] for uuid in node.machine.uuids]
    assert "asks for another number of GPUs" in seen["refusal"]


def test_a_resumable_write_to_hdfs(node):
    tour.check_resuming(node, f"{HDFS}/scores")
