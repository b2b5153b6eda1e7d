"""Which GPUs a task gets, from Spark or by lease, and how much of them."""

import os

from spark_gpu_bind.binding import leases, memory_share
from spark_gpu_bind.errors import AddressError, SettingError
from spark_gpu_bind.executor import failed_gpus
from spark_gpu_bind.executor.pool.registry import Pool, WorkerEntry
from spark_gpu_bind.executor.protocol.header import TaskHeader
from spark_gpu_bind.executor.task_gpus import TaskGpus, assigned, lease_candidates, leased
from spark_gpu_bind.settings import Settings

PROPERTY = "spark.gpuBind.taskGpus"
GUEST_VARIABLE = "_SPARK_GPU_BIND_GUEST"  # jvm/parts/common/Mark.java sets it


def tasks_are_guests() -> bool:
    """Whether this daemon's tasks leave their GPUs to a resident."""
    return GUEST_VARIABLE in os.environ


def from_spark(pool: Pool, header: TaskHeader, settings: Settings) -> TaskGpus | None:
    """None if Spark gave it no GPU, and it is to lease one."""
    resource = settings.resource_among(header.resources)
    addresses = header.resources.get(resource, [])
    if settings.lease and not addresses:
        return None
    try:
        given = assigned(pool.folder, addresses, settings)
    except AddressError as error:
        lost = failed_gpus.error_for_unlisted(pool.folder, addresses, header.task, resource)
        raise lost or error from None
    given.resource = resource
    if given.exclusive:
        given.guest = tasks_are_guests()
    elif settings.memory_share and given.gpus:
        if (share := share_of_gpu(header, resource, settings)) is None:
            raise SettingError(
                "SPARK_GPU_BIND_MEMORY_SHARE is on, and Spark does not tell an RDD task how much "
                "of a GPU it holds. Build the session with configure(), or set spark.executorEnv."
                "SPARK_GPU_BIND_TASK_GPUS to the task's GPU amount."
            )
        given.limit = memory_share.of_card(given.gpus[0], share) if share < 1 else None
    return given.unless_failed(pool.folder, header.task)


def by_lease(
    pool: Pool, header: TaskHeader, settings: Settings, entries: list[WorkerEntry]
) -> TaskGpus | None:
    """None if all are taken."""
    gpus = lease_candidates(pool.folder, header.partition)
    if siblings := [entry for entry in entries if entry.serves(header.task)]:
        lease = leases.try_lease(pool.gpus(siblings[0]), settings.lease_dir, beside_holder=True)
    else:
        if header.barrier:  # ranks need a GPU each, however other programs load them
            taken = {gpu for entry in entries if entry.has_task for gpu in pool.gpus(entry)}
            gpus = [gpu for gpu in gpus if gpu not in taken] or gpus
        lease = leases.try_lease(gpus, settings.lease_dir)
    return leased(lease).unless_failed(pool.folder, header.task) if lease else None


def share_of_gpu(header: TaskHeader, resource: str, settings: Settings) -> float | None:
    """Up to 1. None if nothing says: Spark tells Python only which GPU it is."""
    if header.has_whole_gpus or len(header.resources.get(resource, ())) > 1:
        return 1.0
    # SQL copies the session's settings into each task's properties.
    for name in (PROPERTY, f"spark.task.resource.{resource}.amount"):
        if text := (header.properties.get(name) or "").strip():
            try:
                amount = float(text)
            except ValueError:
                amount = -1
            if not amount >= 0:
                raise SettingError(f"{name} is {text!r}; use a number of GPUs, such as 0.25.")
            return min(amount, 1.0) or None
    return settings.task_gpus or None
