"""Whose memory is on a GPU: NVML's processes, matched with the executor's workers."""

from collections.abc import Sequence
from typing import NamedTuple

from spark_gpu_bind import processes
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.executor.pool.registry import State, WorkerEntry
from spark_gpu_bind.executor.sampling.records import Memory

_STATES = {
    State.IDLE: "an idle worker",
    State.LEAVING: "a worker that is ending",
    State.RESIDENT: "a shared model",
}


class Holding(NamedTuple):
    pid: int
    size: int | None
    worker: WorkerEntry | None  # the process itself, or an ancestor
    visible: bool  # False if the pid is of another namespace

    @property
    def ends_with_worker(self) -> bool:
        """What a model started does. What a task's own code left running is not ours to end."""
        return bool(self.worker and (self.worker.pid == self.pid or processes.mark(self.pid)))

    def in_words(self, own_pid: int) -> str:
        if self.worker is None:
            name = processes.name(self.pid)
            who = f"{name!r}, not of this executor's workers" if self.visible else "out of sight"
        elif not self.ends_with_worker:
            who = f"{processes.name(self.pid)!r}, which a task started and only you can end"
        elif self.worker.pid == own_pid:
            who = "this task"
        else:
            who = _STATES.get(self.worker.state) or f"the worker of task {self.worker.task}"
        size = "an unknown amount" if self.size is None else f"{self.size >> 20} MiB"
        return f"process {self.pid} ({who}) holds {size}"


def holdings(memory: Memory, workers: Sequence[WorkerEntry]) -> list[Holding]:
    """The largest first."""
    by_pid = {worker.pid: worker for worker in workers}
    found = []
    for pid, size in sorted(memory.holders or (), key=lambda holder: -(holder.memory or 0)):
        worker = next((by_pid[p] for p in processes.lineage(pid) if p in by_pid), None)
        found.append(
            Holding(pid, size, worker, bool(worker) or libcuda.is_loaded_in(pid) is not False)
        )
    return found


def is_complete(memory: Memory, found: Sequence[Holding]) -> bool:
    """False where a worker may hold memory that cannot be traced to it, as in many containers."""
    return bool(memory.holders) and all(each.visible and each.size is not None for each in found)
