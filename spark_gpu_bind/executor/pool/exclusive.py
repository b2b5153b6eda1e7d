"""Turns on a GPU in exclusive-process mode, where only one process can have a context."""

from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.errors import GpuBusyError
from spark_gpu_bind.executor.pool.arrival import Arrival
from spark_gpu_bind.executor.pool.registry import Pool, Role, State, WorkerEntry


def clear_for(arrival: Arrival, pool: Pool, entries: list[WorkerEntry]) -> list[WorkerEntry]:
    """Retire what is idle on the task's exclusive GPUs, and return all that must go first."""
    if not arrival.given.exclusive:
        return []
    task, family = arrival.header.task, arrival.family
    near = [entry for entry in entries if entry.overlaps(family.gpu_set)]
    guests = [entry for entry in near if entry.family.role is Role.GUEST and entry.has_task]
    if any(guest.serves(task) for guest in guests):
        return []  # the resident serves this very task, so it will not go
    others = [entry for entry in near if entry.family.role is Role.USER and not entry.serves(task)]
    if arrival.given.guest:
        others = [entry for entry in others if not entry.is_resident_for(family)]
        guests = [guest for guest in guests if guest.family != family]
    if kept := next(filter(arrival.can_reuse, others), None):
        others = [entry for entry in others if entry != kept]
    for entry in others:
        if entry.state is State.IDLE or (entry.state is State.RESIDENT and not guests):
            pool.retire(entry)
    return others + guests


def busy_error(gpu: Gpu, holder: WorkerEntry, seconds: float) -> GpuBusyError:
    return GpuBusyError(
        f"{gpu} is in exclusive-process mode, and worker {holder.pid} of another task held it for "
        f"{seconds:g} s. Tasks that run together cannot share such a GPU: set the task's GPU "
        "amount to 1, or use default mode or MPS."
    )
