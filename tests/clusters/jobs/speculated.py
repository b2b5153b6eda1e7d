"""Resumable writes with speculation, which needs two hosts. The argument is a shared folder."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import resuming
from harness import eventually
from pyspark.sql import SparkSession

import spark_gpu_bind as sgb

SETTINGS = {
    "spark.speculation": "true",
    "spark.speculation.quantile": 0.5,
    "spark.speculation.multiplier": 1,
    "spark.speculation.efficiency.enabled": "false",
    "spark.sql.execution.arrow.maxRecordsPerBatch": 20,
}
shared, seen = Path(sys.argv[1]), {}
spark = sgb.configure(SparkSession.builder.config(map=SETTINGS)).getOrCreate()
tracker = spark.sparkContext.statusTracker()


def target_at(path):
    return resuming.Target(spark, lambda: spark.read.parquet(str(path)), path=path)


def has_a_copy():
    stages = map(tracker.getStageInfo, tracker.getActiveStageIds())
    return any((s.numTasks, s.numCompletedTasks, s.numActiveTasks) == (2, 1, 2) for s in stages)


def outcome(target, model, summary):
    stored, answers = target.stored(), model.answers()
    assert all(y in answers[n] for n, y in stored.items())
    return {"written": summary.written, "stored": len(stored)}


target, model = target_at(shared / "slow"), resuming.Model(shared)
model.will("wait", 700)
with ThreadPoolExecutor(1) as threads:
    call = threads.submit(target.write, 800, model, commit_seconds=0.1)
    copied = eventually(lambda: model.is_waiting(700) and has_a_copy(), 200)
    model.will_not("wait", 700)
    seen["slow"] = outcome(target, model, call.result()) | {"copied": copied}

target, model = target_at(shared / "stuck"), resuming.Model(shared)
model.will("stall", 700)  # only a copy can end this
seen["stuck"] = outcome(target, model, target.write(800, model))

try:  # each host has a /tmp of its own
    target_at("/tmp/own").write(spark.range(0, 6000, 1, 60), resuming.Model(shared))
    seen["own"] = len(target_at("/tmp/own").stored())
except sgb.GpuBindError as error:
    seen["own"] = str(error)
print("SEEN", json.dumps(seen))
