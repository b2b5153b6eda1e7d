"""Find a task its worker: choose its GPUs, wait for its turn on them, and make way there."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from spark_gpu_bind.binding import leases
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.executor.pool import choice, exclusive
from spark_gpu_bind.executor.pool.arrival import Arrival
from spark_gpu_bind.executor.pool.eviction import Evictor
from spark_gpu_bind.executor.pool.registry import Pool, WorkerEntry
from spark_gpu_bind.executor.protocol.header import NO_EVICTION_TAG, TaskHeader
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.settings import Settings

_POLL_SECONDS = 0.005


@dataclass
class Admission:
    pool: Pool
    settings: Settings
    daemon: int
    evictor: Evictor
    spawn: Callable[[Arrival], WorkerEntry]
    pause: Callable[[float], None]  # raises if Spark has hung up

    def admit(self, header: TaskHeader) -> tuple[TaskGpus, WorkerEntry]:
        """Return the task's GPUs and a worker that is claimed for it."""
        if header.is_head_start:
            with self.pool.folder.locked("admission"):
                free = self._free_gpus(header)
                return free, self._worker(self._arrival(header, free))
        given = choice.from_spark(self.pool, header, self.settings)
        if given and not given.exclusive:
            return given, self._worker(self._arrival(header, given))

        deadline = time.monotonic() + self.settings.wait_seconds
        while True:
            with self.pool.folder.locked("admission"):
                blockers = entries = self.pool.living()
                if given := given or choice.by_lease(self.pool, header, self.settings, entries):
                    arrival = self._arrival(header, given)
                    if not (blockers := exclusive.clear_for(arrival, self.pool, entries)):
                        return given, self._worker(arrival)
            # Waiting for another task is a queue, and moves. Ranks of one stage would deadlock.
            if not header.barrier and any(b.has_task and b.task != header.task for b in blockers):
                deadline = time.monotonic() + self.settings.wait_seconds
            elif time.monotonic() > deadline:
                if given is None:
                    raise leases.all_taken_error(self.settings)
                given.close()
                raise exclusive.busy_error(given.gpus[0], blockers[0], self.settings.wait_seconds)
            self.pause(_POLL_SECONDS)

    def _free_gpus(self, header: TaskHeader) -> TaskGpus:
        """None of them, if the task would be refused, or would wait for or end another process."""
        entries = self.pool.living()
        with contextlib.suppress(GpuBindError):
            given = choice.from_spark(self.pool, header, self.settings)
            if given := given or choice.by_lease(self.pool, header, self.settings, entries):
                gpu_set = self.pool.gpu_set(given.gpus)
                daemons = {entry.family.daemon for entry in entries if entry.overlaps(gpu_set)}
                if not given.exclusive or (given.guest and daemons <= {self.daemon}):
                    return given
                given.close()
        return TaskGpus()

    def _arrival(self, header: TaskHeader, given: TaskGpus) -> Arrival:
        return Arrival(header, given, given.family(self.pool, self.daemon))

    def _worker(self, arrival: Arrival) -> WorkerEntry:
        header, entries = arrival.header, self.pool.entries()
        may_evict = arrival.given.gpus and NO_EVICTION_TAG not in header.job_tags
        if may_evict and self.evictor.make_way(arrival, entries):
            entries = self.pool.entries()
        while entry := next(filter(arrival.can_reuse, entries), None):
            if claimed := self.pool.claim(entry, header.task, header.stage):
                return claimed
            entries = self.pool.entries()  # whoever took it may have left another idle
        return self.spawn(arrival)
