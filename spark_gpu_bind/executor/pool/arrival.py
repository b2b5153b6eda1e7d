"""A task that has its GPUs and is about to start, and which idle processes are of use to it."""

from typing import NamedTuple

from spark_gpu_bind.executor.pool import choice
from spark_gpu_bind.executor.pool.registry import Family, State, WorkerEntry
from spark_gpu_bind.executor.protocol.header import TaskHeader
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.settings import Settings


class Arrival(NamedTuple):
    header: TaskHeader
    given: TaskGpus
    family: Family  # of the worker that it needs

    def can_reuse(self, entry: WorkerEntry) -> bool:
        alike = (entry.family, entry.state) == (self.family, State.IDLE)
        return alike and not self.header.wants_fresh_worker

    def wanted_among(self, large: list[WorkerEntry], settings: Settings) -> list[WorkerEntry]:
        """Of large idle processes, the largest first, those whose memory its stage may want."""
        header, given = self.header, self.given
        if header.has_whole_gpus:
            return []
        if choice.tasks_are_guests() and (given.guest or not given.exclusive):
            return [entry for entry in large if entry.is_resident_for(self.family)]
        alone = not given.lease and choice.share_of_gpu(header, given.resource, settings) == 1
        return list(filter(self.can_reuse, large))[: 1 if alone else None]
