"""The mapped route where it meets S3, Delta, speculation and a container's small /dev/shm."""

import json

import pytest
from clusters.downloads import delta_jars
from clusters.hosts import SPARK, Host, flags
from clusters.s3 import start_s3
from harness import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]
MASTER, DEPLOY = "spark://127.0.0.1:7077", "org.apache.spark.deploy"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    delta = "".join(f":{jar}" for jar in delta_jars())
    with Host(tmp_path_factory.mktemp("routes"), "node") as host:
        host.run("mount", "-o", "remount,size=64m", "/dev/shm")
        host.environment |= {"SPARK_SCALA_VERSION": "2.13", "SPARK_DAEMON_MEMORY": "256m"}
        spark_class = SPARK / "bin/spark-class"
        host.start("master", spark_class, f"{DEPLOY}.master.Master", "--host", "127.0.0.1")
        settings = start_s3(host)
        host.wait_for("master", "I have been elected leader")
        for address in ("127.0.0.1", "127.0.0.2"):  # Spark speculates only on another host
            own = ["--cores", 1, "--work-dir", host.folder / address, MASTER]
            host.start(
                address, spark_class, f"{DEPLOY}.worker.Worker", *own, SPARK_LOCAL_IP=address
            )
        for side in ("driver", "executor"):
            settings[f"spark.{side}.extraClassPath"] += delta
        settings |= {
            "spark.master": MASTER,
            "spark.ui.enabled": "false",
            "spark.speculation": "true",
            "spark.speculation.quantile": 0.7,
            "spark.speculation.multiplier": 2,
            "spark.sql.shuffle.partitions": 2,
            "spark.databricks.delta.snapshotPartitions": 2,
            "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
            "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        }
        job, report = ROOT / "tests/clusters/jobs/routes.py", host.shared / "seen.json"
        host.run(SPARK / "bin/spark-submit", *flags(settings), job, report)
        return json.loads(report.read_text())


def test_both_routes_agree_with_spark_on_a_delta_table_with_deletes_on_s3(seen):
    assert seen["rows"] == 960 and seen["vectors"] > 0


def test_a_speculative_twin_scores_its_own_rows_in_lanes_outside_a_small_shm(seen):
    assert (seen["right"], seen["attempt"]) == (100_000, 1)
    assert len(seen["lanes"]) >= 4 and all("/blockmgr-" in lane for lane in seen["lanes"])
