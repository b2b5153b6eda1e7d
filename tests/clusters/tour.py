"""What jobs/tour.py must see on any cluster."""

import json
import re

from clusters.hosts import SPARK
from harness import ROOT

JOB = ROOT / "tests/clusters/jobs/tour.py"
NO_DEVICE = 100  # from cuInit
# A site's own spark-defaults.conf, which our settings must add to.
SITE = {
    "spark.tour.site": "kept",
    "spark.ui.enabled": "false",
    "spark.driver.memory": "600m",
    "spark.executor.memory": "600m",
    "spark.sql.shuffle.partitions": 2,
    "spark.sql.catalogImplementation": "in-memory",
    "spark.task.maxFailures": 1,
    "spark.scheduler.minRegisteredResourcesRatio": 1,
    "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
    "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
    "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": 600,
}


def site_folder(host, settings):
    """Give the host a SPARK_CONF_DIR, and return it."""
    folder = host.folder / "spark-conf"
    folder.mkdir()
    lines = [f"{key} {value}\n" for key, value in (SITE | settings).items()]
    (folder / "spark-defaults.conf").write_text("".join(lines))
    host.environment["SPARK_CONF_DIR"] = str(folder)
    return folder


def seen_in(output):
    found = re.search(r"^SEEN (.*)", output, re.MULTILINE)
    assert found, output[-8000:]
    return json.loads(found[1])


def check_resuming(host, uri):
    """The job asserts what was stored. Many commits give few files, and large pieces their own."""
    job = [SPARK / "bin/spark-submit", "--master", "local[2]", JOB.with_name("resumed.py"), uri]
    files = seen_in(host.run(*job, PYTHONPATH=ROOT / "tests"))
    assert files["check_a_hundred_commits"] < 20 and files["check_large_pieces"] == 3


def check_binding(seen, uuids):
    """The tasks ran on exactly `uuids`, the driver can use none, and the audit agrees."""
    assert seen["site"] == "kept"
    assert (seen["driver"]["mask"], seen["driver"]["cuInit"]) == ("", NO_DEVICE)
    assert sorted(task["gpu"] for task in seen["tasks"]) == sorted(uuids)
    assert seen["audit"]["problems"] == []
    executors = seen["audit"]["executors"]
    owned = [gpu["uuid"] for executor in executors for gpu in executor["gpus"] if gpu["owned"]]
    assert sorted(owned) == sorted(uuids) and all(executor["hook"] for executor in executors)


def check_jvms(seen):
    """Each executor's JVM sees the one GPU that its task ran on, and the driver's sees none."""
    assert all(task["jvm_mask"] == task["gpu"] for task in seen["tasks"])
    assert seen["driver"]["jvm_mask"] == ""


def printed_settings(host, *arguments):
    """A file with what `conf` prints on the host, after the site's own settings."""
    file = host.folder / "printed.conf"
    command = 'spark-gpu-bind conf "$@" --with-defaults > "$0"'
    host.run("sh", "-c", command, file, *arguments)
    return file


def check_run(seen, uuids):
    assert sorted(rank["gpu"] for rank in seen["ranks"]) == sorted(uuids)
    assert all(rank["ranks"] == list(range(len(uuids))) for rank in seen["ranks"])
    assert sorted(id for rank in seen["ranks"] for id in rank["ids"]) == list(range(300))


def check_fit(seen, model_path):
    assert seen["fit"]["error"] < 0.05 and seen["fit"]["same"]
    assert f"{model_path}/model.json" in seen["fit"]["listed"]
    assert [rank["loaded"] for rank in seen["ranks"]] == [[n] for n in range(len(seen["ranks"]))]
    assert seen["checkpoint"]
