"""What happens between the making of a shared scorer and its first job."""

import os
import sys
from pathlib import Path

from harness import eventually, executor_folder

import spark_gpu_bind as sgb
from spark_gpu_bind.inference.first_imports import first_imports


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

    def early():
        files = executor_folder(cluster.spark).glob("*.unclaimed")
        pids = [int(file.name.split("-")[1]) for file in files]
        return [pid for pid in pids if "_sqlite3" in Path(f"/proc/{pid}/maps").read_text()]

    sgb.predict_udf(load, "long", "numpy", shared=True)
    local = Path(cluster.spark.conf.get("spark.local.dir"))
    assert eventually(lambda: any(local.glob("**/*.unclaimed")))
    assert (pids := eventually(early)) and not any(map(cluster.machine.opened_by, pids))
    score = sgb.predict_udf(other, "boolean", "numpy", shared=True)
    assert cluster.spark.range(0, 4, 1, 4).select(score("id")).collect() == [(False,)] * 4
