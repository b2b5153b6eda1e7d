"""Many mixed tasks on simulated GPUs, while processes are killed, jobs cancelled and cards fail."""

import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pyspark import Broadcast
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from spark_gpu_bind import processes
from spark_gpu_bind.binding.assignment import assignment
from spark_gpu_bind.driver.jobs import BackgroundJob
from spark_gpu_bind.spark.java import without_java_trace
from spark_gpu_bind.testing import faults
from spark_gpu_bind.testing.cluster import SimulatedCluster, simulated_cluster
from spark_gpu_bind.testing.machine import Fault, LedgerEntry
from spark_gpu_bind.testing.touch import poison_context, touch_gpu_in_native_thread

GPUS, STAGE_TASKS, HANG_SECONDS = 8, 100, 300
_FAULTS: tuple[faults.FaultKind, ...] = ("front", "worker", "sampler", "cancel")
_CARD_FAULTS: tuple[Fault, ...] = ("lost", "ecc")
_POISONING_TASKS = 2  # in each stage; they succeed, and leave a broken context
_FAULT_WINDOW_SECONDS = 0.6
_MEMORY_SLACK_MIB, _DESCRIPTOR_SLACK = 16, 4
Row = tuple[int, str, str]  # a checkable number, Spark's address, the GPU used


@dataclass
class Outcome:
    tasks: int = 0
    seconds: int = 0
    faults: dict[str, int] = field(default_factory=dict)
    footprint_early: dict[str, int] = field(default_factory=dict)
    footprint_late: dict[str, int] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)


def _stage(spark: SparkSession, kind: str, shared: Broadcast[list[int]]) -> Callable[[], list[Row]]:
    def work(number: int) -> Row:
        used = touch_gpu_in_native_thread()
        if number < _POISONING_TASKS:
            poison_context()
        return number + shared.value[0], assignment().device.address, used

    if kind == "sql":
        function = F.udf(work, "n long, address string, used string", useArrow=False)
        frame = spark.range(0, STAGE_TASKS, 1, STAGE_TASKS).select(function("id"))
        return lambda: [tuple(row[0]) for row in frame.collect()]

    def work_on_partition(number: int, _: object) -> list[Row]:
        return [work(number)]

    rdd = spark.sparkContext.parallelize([], STAGE_TASKS).mapPartitionsWithIndex(work_on_partition)
    if kind == "whole GPUs":
        requests = TaskResourceRequests().cpus(1).resource("gpu", 1)
        rdd = rdd.withResources(ResourceProfileBuilder().require(requests).build)
    return rdd.collect


def _run_stages(
    cluster: SimulatedCluster, stages: int, seed: int, seen: dict[int, int | None]
) -> Outcome:
    """`seen` collects every process of the cluster, with its start time."""
    outcome, chance, injected = Outcome(), random.Random(seed), Counter[str]()
    spark, uuids = cluster.spark, cluster.machine.uuids
    failing = list(zip(chance.sample(range(GPUS), 2), _CARD_FAULTS, strict=True))
    done, window = 0, _FAULT_WINDOW_SECONDS
    while done < stages and not outcome.violations:
        offset = chance.randrange(10**9)
        shared = spark.sparkContext.broadcast([offset] * chance.choice([1, 100_000]))
        start = time.monotonic()
        job = BackgroundJob(spark, _stage(spark, ("rdd", "sql", "whole GPUs")[done % 3], shared))
        planned = chance.sample(_FAULTS, chance.randrange(3)) if done >= 3 else []
        if done >= max(stages // 2, 3) and not injected["executor"]:
            planned.append("executor")
        if failing and done >= max(stages // (len(failing) + 1), 3):
            job.wait(chance.uniform(0, window))
            cluster.machine.fail(*failing.pop())
            injected["card"] += 1
        for kind in planned:
            if not job.wait(chance.uniform(0, window)):
                injected[kind] += faults.inject(kind, spark, chance)
        if not job.wait(HANG_SECONDS):
            outcome.violations.append(f"Stage {done} hung.")
        elif job.error and not ("cancel" in planned and "cancel" in str(job.error).lower()):
            outcome.violations.append(f"Stage {done} failed: {without_java_trace(job.error)}")
        elif not job.error:
            rows, done = job.result or [], done + 1
            window = min(window, (time.monotonic() - start) / 2)  # or a fast host outruns faults
            if [number for number, _, _ in rows] != list(range(offset, offset + STAGE_TASKS)):
                outcome.violations.append(f"Stage {done} has wrong or lost results.")
            if any(uuids[int(address)] != used for _, address, used in rows):
                outcome.violations.append(f"Stage {done} had a task on the wrong GPU.")
        shared.unpersist()
        seen |= {pid: processes.start_time(pid) for pid in faults.own_processes()}
        outcome.footprint_late = faults.footprint()
        if done <= max(stages // 5, 3):
            early = Counter(outcome.footprint_early) | Counter(outcome.footprint_late)
            outcome.footprint_early = dict(early)
    outcome.tasks, outcome.faults = done * STAGE_TASKS, dict(injected)
    return outcome


def _growth(outcome: Outcome) -> Iterator[str]:
    for name, late in outcome.footprint_late.items():
        early = outcome.footprint_early.get(name, late)
        slack = {"mib": _MEMORY_SLACK_MIB, "descriptors": _DESCRIPTOR_SLACK}
        if late > early + slack.get(name.partition("_")[2], early):
            yield f"{name} grew from {early} to {late}."


def stray_contexts(ledger: list[LedgerEntry], driver: int) -> Iterator[str]:
    """A sentence for each context of the process `driver`, and each second one of any other."""
    opened: dict[int, str | None] = {}
    for entry in ledger:
        if entry.event == "start":  # a process starts CUDA once, so this one reuses the pid
            opened.pop(entry.pid, None)
        elif entry.event == "context":
            if entry.pid == driver:
                yield f"The driver opened {entry.uuid}."
            elif entry.pid in opened:
                yield f"Process {entry.pid} opened {opened[entry.pid]}, and then {entry.uuid}."
            opened[entry.pid] = entry.uuid


def soak(tasks: int, seed: int) -> Outcome:
    start, seen = time.monotonic(), dict[int, int | None]()
    conf = {"spark.task.maxFailures": 20, "spark.log.level": "OFF"}
    with simulated_cluster(GPUS, task_gpus=0.5, conf=conf) as cluster:
        stages = -(-tasks // STAGE_TASKS)
        outcome = _run_stages(cluster, stages, seed, seen)
        outcome.violations += stray_contexts(cluster.machine.ledger(), driver=os.getpid())
    outcome.violations += _growth(outcome)
    deadline = time.monotonic() + 30
    while left := [pid for pid, born in seen.items() if born and processes.start_time(pid) == born]:
        if time.monotonic() > deadline:
            outcome.violations.append(f"Processes were left running: {left}")
            break
        time.sleep(0.1)
    outcome.seconds = round(time.monotonic() - start)
    return outcome
