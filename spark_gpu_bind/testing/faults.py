"""Find a test cluster's own processes, measure them, and kill them at random."""

import contextlib
import os
import random
import signal
from collections import Counter
from pathlib import Path
from typing import Literal

from pyspark.sql import SparkSession

from spark_gpu_bind import processes
from spark_gpu_bind.driver.guard import HOOK
from spark_gpu_bind.executor.pool.front import FRONT_NAME, WORKER_NAME
from spark_gpu_bind.executor.sampling import client as sampler

ProcessRole = Literal["executor", "daemon", "front", "worker", "sampler", "other"]
FaultKind = ProcessRole | Literal["cancel"]
_ROLES_BY_NAME: dict[str, ProcessRole] = {FRONT_NAME: "front", WORKER_NAME: "worker"}


def own_processes() -> dict[int, ProcessRole]:
    """This process's living descendants, each with its role."""
    found = {}
    for pid in processes.all_pids():
        lineage = list(processes.lineage(pid))
        if os.getpid() in lineage[1:] and processes.start_time(pid) is not None:
            found[pid] = _role(pid, lineage[1])
    return found


def _role(pid: int, parent: int) -> ProcessRole:
    words = processes.command_line(pid)
    if "--executor-id" in words:
        return "executor"
    if processes.name(pid) == sampler.NAME:
        return "sampler"
    if HOOK not in words:
        return "other"
    if HOOK not in processes.command_line(parent):
        return "daemon"
    return _ROLES_BY_NAME.get(processes.name(pid), "other")


def footprint() -> dict[str, int]:
    """For each role of the hook, the most descriptors and private memory that one process has."""
    most: Counter[str] = Counter()
    for pid, role in own_processes().items():
        if role in ("daemon", "front", "worker", "sampler"):
            with contextlib.suppress(OSError):
                resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
                memory = (resident - shared) * os.sysconf("SC_PAGE_SIZE") >> 20
                descriptors = len(os.listdir(f"/proc/{pid}/fd"))
                most |= Counter({f"{role}_mib": memory, f"{role}_descriptors": descriptors})
                most[f"{role}s"] += 1
    return dict(sorted(most.items()))


def inject(kind: FaultKind, spark: SparkSession, chance: random.Random) -> bool:
    """Cancel the running jobs, or kill one process of that role. False if there is none."""
    if kind == "cancel":
        spark.sparkContext.cancelAllJobs()
        return True
    victims = sorted(pid for pid, role in own_processes().items() if role == kind)
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(chance.choice(victims), signal.SIGKILL)
        return True
    return False
