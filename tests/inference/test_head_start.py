"""What happens between the making of a shared scorer and its first job."""

import os
import sys
from pathlib import Path

from harness import eventually

import spark_gpu_bind as sgb
from spark_gpu_bind.inference.first_imports import first_imports


def with_sqlite(spark):
    """The residents that no task has used, and that have imported it."""
    files = Path(spark.conf.get("spark.local.dir")).glob("**/spark-gpu-bind/*.unclaimed")
    pids = [int(file.name.split("-")[1]) for file in files]
    return [pid for pid in pids if "_sqlite3" in Path(f"/proc/{pid}/maps").read_text()]


def test_imports_after_another_statement_are_not_early():
    def load(_):
        import sqlite3

        os.environ["READ_AT_IMPORT"] = "1"
        import wave

        return sqlite3, wave

    modules = [each.module for each in first_imports(load, "numpy", False)]
    assert "sqlite3" in modules and "wave" not in modules


def test_an_early_process_has_no_context_and_serves_only_a_model_that_begins_alike(cluster):
    def load(_):
        import sqlite3  # noqa: F401

        return lambda ids: [os.getpid()] * len(ids)

    def other(_):
        was_imported = "sqlite3" in sys.modules
        return lambda ids: [was_imported] * len(ids)

    sgb.predict_udf(load, "long", "numpy", shared=True)
    assert (pids := eventually(lambda: with_sqlite(cluster.spark)))
    assert not any(map(cluster.machine.opened_by, pids))
    score = sgb.predict_udf(other, "boolean", "numpy", shared=True)
    assert cluster.spark.range(0, 4, 1, 4).select(score("id")).collect() == [(False,)] * 4


def test_the_first_job_finds_its_imports_made_and_its_load_not_yet_run(spark, tmp_path):
    def load(_):
        import sqlite3  # noqa: F401

        weight = int((tmp_path / "weight").read_text())
        return lambda ids: [f"{os.getpid()} {weight}"] * len(ids)

    (tmp_path / "weight").write_text("1")
    score = sgb.predict_udf(load, "string", "numpy", device="cpu", shared=True)
    assert (pids := eventually(lambda: with_sqlite(spark)))
    (tmp_path / "weight").write_text("2")
    pid, weight = spark.range(1).select(score("id")).first()[0].split()
    assert int(pid) in pids and weight == "2"
