"""Who is on which GPU, across the cluster."""

import pickle
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import SparkSession

from spark_gpu_bind import processes, settings
from spark_gpu_bind.auditing import collect, counts
from spark_gpu_bind.auditing.judge import build_report
from spark_gpu_bind.auditing.records import Sighting
from spark_gpu_bind.auditing.report import AuditReport
from spark_gpu_bind.driver.jobs import BackgroundJob, own_error_in
from spark_gpu_bind.errors import AuditError
from spark_gpu_bind.executor.protocol.header import NO_EVICTION_TAG
from spark_gpu_bind.spark import driver_internals

Answer = TypeVar("Answer")
_ROUNDS = 4
_HOLD_SECONDS = 0.4  # long enough that Spark must use every slot, and so every executor and GPU
_TASKS_OVER_CONNECT = 32


def audit(spark: SparkSession, *, check: bool = False, timeout: float = 120.0) -> AuditReport:
    """Find out which processes are on which GPU, on every executor, and whether they belong there.

    The report also tells what each stage did with its GPUs, which left them idle, and what held
    each scoring stage back. It runs short jobs, which need free task slots and create no GPU
    context.

    Args:
        spark: The session, classic or Spark Connect.
        check: Raise if there is a problem, as `AuditReport.check` does.
        timeout: The seconds to wait for those jobs.

    Returns:
        The report.

    Raises:
        AuditError: The jobs did not finish in time, or `check` is set and there is a problem.
        SettingError: `timeout` is not a positive number.
    """
    deadline = time.monotonic() + settings.seconds("timeout", timeout)
    connect = driver_internals.is_connect(spark)
    reports: dict[tuple[str, int], Sighting] = {}
    for attempt in range(1, _ROUNDS + 1):
        slots = _TASKS_OVER_CONNECT if connect else max(driver_internals.task_slots(spark), 1)
        _ask(spark, _claim_slowly, slots * attempt, deadline)
        for seen in _ask(spark, collect.inspect, slots * attempt, deadline):
            reports[seen.pid_space, seen.jvm] = seen
        expected = len(reports) if connect else driver_internals.executor_count(spark)
        if len(reports) >= expected:
            break
    driver = (processes.pid_space(), driver_internals.driver_pids(spark))
    scored = [] if counts.why_uncounted(spark) else counts.scoring_counts(spark)
    result = build_report(list(reports.values()), *driver, max(expected - len(reports), 0), scored)
    if check:
        result.check()
    return result


def _claim_slowly() -> None:
    time.sleep(_HOLD_SECONDS)
    collect.claim_task_gpus()


def _ask(
    spark: SparkSession, question: Callable[[], Answer], tasks: int, deadline: float
) -> list[Answer]:
    def answer(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for _ in batches:
            yield pa.record_batch([pa.array([pickle.dumps(question())])], ["report"])

    stage = spark.range(0, tasks, 1, tasks).mapInArrow(answer, "report binary")
    job = BackgroundJob(spark, stage.collect, [NO_EVICTION_TAG])
    if not job.ends_within(max(deadline - time.monotonic(), 0)):
        raise AuditError(
            "The audit's tasks did not finish in time: it needs free slots, like any job. "
            "Run it between jobs, or raise `timeout`."
        )
    if job.error:
        raise own_error_in(job.error) or job.error
    return [pickle.loads(row.report) for row in job.result or ()]
