"""Binding without a front, for a process that serves a single task."""

import os
import time

from pyspark import TaskContext

from spark_gpu_bind import logs, settings
from spark_gpu_bind.binding import leases
from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.errors import ProtocolError, SettingError
from spark_gpu_bind.executor import platform_mask, task_gpus, timeline
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.worker import bind
from spark_gpu_bind.spark import daemon_internals, task_start, worker_internals
from spark_gpu_bind.spark.version import spark_version

log = logs.logger(__name__)


def hide_gpus_until_bound() -> None:
    """If binding is ever skipped, the task then sees no GPU instead of the wrong one."""
    os.environ.update(hiding_variables())


def gpus_for(
    context: TaskContext, options: settings.Settings, may_lease: bool
) -> task_gpus.TaskGpus:
    folder, addresses = executor_folder(), task_gpus.addresses_of(context, options)
    if masked := platform_mask.gpus_masked_for_task(folder, addresses, options):
        given = task_gpus.TaskGpus(masked, addresses, masked_by_platform=True)
    elif addresses or not may_lease:
        given = task_gpus.assigned(folder, addresses, options)
    else:
        candidates = task_gpus.lease_candidates(folder, context.partitionId())
        given = task_gpus.leased(leases.lease(candidates, options))
    given.resource = options.resource_among(context.resources())
    given.unless_failed(folder, context.taskAttemptId())
    log.debug("Task %d binds its own worker to %s.", context.taskAttemptId(), given)
    if given.gpus:
        ids = (context.stageId(), context.partitionId(), context.taskAttemptId(), os.getpid())
        uuids = [gpu.uuid for gpu in given.gpus]
        timeline.append(folder, timeline.TaskRecord(*ids, uuids, round(time.time(), 4)))
    return given


def bind_task(context: TaskContext) -> None:
    options = settings.load()
    bound = bind(gpus_for(context, options, options.lease), options)
    task_gpus.show_addresses(context, options, bound)


def bind_task_on_unknown_spark(context: TaskContext) -> None:
    if daemon_internals.workers_are_reused():
        major, minor = spark_version()
        raise ProtocolError(
            f"This spark-gpu-bind does not know Spark {major}.{minor}, so it cannot route tasks to "
            "reused workers. Upgrade it, or set spark.python.worker.reuse=false, which is safe "
            "and slower."
        )
    bind_task(context)


def run_worker() -> None:
    hide_gpus_until_bound()
    task_start.at_next_task_start(bind_task)
    try:
        chained = settings.load().chain_worker
    except SettingError:
        chained = ""  # bind_task reports it as the task's error
    worker_internals.run_without_daemon(chained)
