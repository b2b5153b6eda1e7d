"""Refuse, within seconds, a gang that Spark would wait on for minutes or for ever."""

import math
import os
import re
import time
from typing import NamedTuple

from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

from spark_gpu_bind import settings
from spark_gpu_bind.driver.jobs import BackgroundJob, own_error_in
from spark_gpu_bind.driver.session_settings import EXECUTOR_ENV, is_in_process
from spark_gpu_bind.errors import NoGpuError, PreflightError
from spark_gpu_bind.jvm import scheduling
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.spark.java import without_java_trace

FIRST_EXECUTOR_SECONDS = 60.0


class CoreShare(NamedTuple):
    """What decides how many of its executor's cores fall to one task. 0 means not set."""

    executor_cores: int
    task_cpus: int
    gpu_slots: int

    def here(self) -> int:
        """On an executor, which by default has all of its host's cores."""
        cores = self.executor_cores or len(os.sched_getaffinity(0))
        tasks = min(cores // self.task_cpus, self.gpu_slots or cores)
        return math.ceil(cores / max(tasks, 1))


class Cluster:
    """What the session's settings say about slots and GPUs."""

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark
        self.connect = driver_internals.is_connect(spark)
        keys = driver_internals.conf_keys(spark)
        self.resource = self._executor_settings(keys).resource_in_conf(keys)
        self.in_process = is_in_process(self._get("spark.master"))
        self.task_gpus = float(self._get(f"spark.task.resource.{self.resource}.amount") or 0)
        self.executor_gpus = int(self._get(f"spark.executor.resource.{self.resource}.amount") or 0)

    def _get(self, key: str) -> str:
        return (self.spark.conf.get(key, None) or "").strip()

    def _executor_settings(self, keys: list[str]) -> settings.Settings:
        """As the hook will read them. Local executors also inherit this process's variables."""
        prefix = (EXECUTOR_ENV + settings.PREFIX).lower()
        ours = [key for key in keys if key.lower().startswith(prefix)]
        given = {key.removeprefix(EXECUTOR_ENV): self._get(key) for key in ours}
        local = not self.connect and self._get("spark.master").startswith("local")
        return settings.load({**os.environ, **given} if local else given)

    def require_task_gpus(self) -> None:
        key = f"spark.task.resource.{self.resource}.amount"
        if self.in_process and self.task_gpus:
            raise PreflightError(
                f"{key} is set, but local[N] cannot schedule GPUs and would wait for ever. Remove "
                "it, or build the session with spark_gpu_bind.configure, which leases GPUs."
            )
        if not (self.in_process or self.task_gpus):
            raise NoGpuError(
                f"device is 'cuda', but Spark gives tasks no GPU. Set {key}, the executor's amount "
                "and a discovery script (`spark-gpu-bind conf` prints them), or pass device='cpu'."
            )

    def core_share(self) -> CoreShare:
        master, task_cpus = self._get("spark.master"), float(self._get("spark.task.cpus") or 1)
        by_default = 1 if master.startswith(("yarn", "k8s")) else 0
        cores = int(self._get("spark.executor.cores") or by_default)
        if threads := re.match(r"local\[(\d+)|local-cluster\[\d+, *(\d+)", master):
            cores = int(threads[1] or cores or threads[2])
        slots = self.task_gpus and int(self.executor_gpus / self.task_gpus)
        if 0 < self.task_gpus < 1:
            slots = self.executor_gpus * int(1 / self.task_gpus)
        return CoreShare(cores, math.ceil(task_cpus), int(slots))

    def allocates_dynamically(self) -> bool:
        key = "spark.dynamicAllocation.enabled"
        # A later builder can change the session's copy, and not what Spark does.
        value = self._get(key) if self.connect else self.spark.sparkContext.getConf().get(key)
        return not self.in_process and str(value).strip().lower() == "true"

    def whole_gpu_cpus(self, whole_gpus: bool) -> int:
        """A rank's cores, if it must ask for more than a task's fraction of a GPU. Otherwise 0."""
        if whole_gpus and not self.in_process and self.executor_gpus and self.task_gpus < 1:
            fair_share = int(self._get("spark.executor.cores") or 0) // self.executor_gpus
            return max(fair_share, int(float(self._get("spark.task.cpus") or 1)), 1)
        if whole_gpus:
            self.require_task_gpus()
        return 0

    def gang_profile(self, workers: int, whole_gpus: bool, wait: float) -> ResourceProfile | None:
        """Check that `workers` ranks can start together. Returns the profile that they need."""
        scheduling.leave_out_failed_gpus(self.spark)
        profile = None
        if cpus := self.whole_gpu_cpus(whole_gpus):
            requests = TaskResourceRequests().cpus(cpus).resource(self.resource, 1)
            profile = ResourceProfileBuilder().require(requests).build
        if self.connect:
            self._probe_slots(workers, profile, wait)
        else:
            self._await_slots(workers, profile, wait)
        return profile

    def _slots(self, profile: ResourceProfile | None) -> int:
        slots = driver_internals.task_slots(self.spark)
        if profile is None:
            return slots
        executors = driver_internals.executor_count(self.spark)
        cores = int(self._get("spark.executor.cores") or 0) * executors
        by_cores = cores // int(profile.taskResources["cpus"].amount) if cores else slots
        left = scheduling.gpus_in_use(self.spark, self.resource)
        return min(by_cores, executors * self.executor_gpus, by_cores if left is None else left)

    def _await_slots(self, workers: int, profile: ResourceProfile | None, wait: float) -> None:
        start = changed = time.monotonic()
        seen = 0
        while (slots := self._slots(profile)) < workers:
            if slots > seen:  # executors are still arriving
                seen, changed = slots, time.monotonic()
            deadline = changed + wait if seen else start + max(wait, FIRST_EXECUTOR_SECONDS)
            if self.in_process or time.monotonic() > deadline:
                raise _too_few_slots(workers, f"the cluster has slots for {slots}")
            time.sleep(0.2)

    def _probe_slots(self, workers: int, profile: ResourceProfile | None, wait: float) -> None:
        """Spark Connect does not tell the number of slots, so try an empty gang."""
        ranks = self.spark.range(0, workers, 1, workers)
        options = {"profile": profile} if profile else {}  # Spark 3.5 has no such argument
        gang = ranks.mapInArrow(lambda batches: batches, "id long", True, **options)
        job = BackgroundJob(self.spark, gang.collect)
        if not job.ends_within(3 * wait):  # this includes starting Python workers
            raise _too_few_slots(workers, f"that many did not start within {3 * wait:g} s")
        if job.error:
            cause = without_java_trace(job.error)
            raise own_error_in(job.error) or _too_few_slots(workers, f"Spark says: {cause}")


def _too_few_slots(workers: int, finding: str) -> PreflightError:
    return PreflightError(
        f"{workers} workers must run at once, but {finding}. Lower `workers`, add executors or "
        "GPUs, or raise `wait_for_slots` if executors are still starting. A GPU that has failed "
        "gives no slot; the driver's log names it."
    )
