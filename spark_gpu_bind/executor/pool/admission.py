"""Decide a task's GPUs, and wait until a worker may use them."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from spark_gpu_bind.binding import leases
from spark_gpu_bind.errors import AddressError, GpuBusyError
from spark_gpu_bind.executor import failed_gpus
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.eviction import Arrival, Evictor
from spark_gpu_bind.executor.pool.registry import Pool, Role, State, WorkerEntry
from spark_gpu_bind.executor.pool.shares import share_of_gpu, unknown_share_error
from spark_gpu_bind.executor.protocol.header import NO_EVICTION_TAG, TaskHeader
from spark_gpu_bind.executor.task_gpus import TaskGpus, assigned, lease_candidates, leased
from spark_gpu_bind.settings import Settings

_POLL_SECONDS = 0.005
# In a task's environment, and so in its daemon's: the task will leave its GPUs to their resident.
GUEST_VARIABLE = "_SPARK_GPU_BIND_GUEST"


@dataclass
class Admission:
    folder: ExecutorFolder
    pool: Pool
    settings: Settings
    daemon: str
    spawn: Callable[[TaskGpus, TaskHeader], WorkerEntry]
    evictor: Evictor

    def admit(
        self, header: TaskHeader, pause: Callable[[float], None]
    ) -> tuple[TaskGpus, WorkerEntry]:
        """Return the task's GPUs and a worker that is claimed for it."""
        task, resource = header.task, self.settings.resource_among(header.resources)
        given = None
        if header.resources.get(resource) or not self.settings.lease:
            given = self._assigned(header, resource)
            if not given.exclusive:
                return given, self._worker(given, header)
            given.guest = GUEST_VARIABLE in os.environ

        deadline = time.monotonic() + self.settings.wait_seconds
        while True:
            with self.folder.locked("admission"):
                entries = self.pool.living()
                given = given or self._lease(header, entries)
                blockers = (
                    self._retire_or_list_blockers(given, header, entries) if given else entries
                )
                if given and not blockers:
                    return given, self._worker(given, header)
            # Waiting for another task is a queue, and moves. Ranks of one stage would deadlock.
            if not header.barrier and any(b.has_task and not b.serves(task) for b in blockers):
                deadline = time.monotonic() + self.settings.wait_seconds
            elif time.monotonic() > deadline:
                raise self._busy(given, blockers)
            pause(_POLL_SECONDS)

    def _assigned(self, header: TaskHeader, resource: str) -> TaskGpus:
        addresses = header.resources.get(resource, [])
        try:
            given = assigned(self.folder, addresses, self.settings)
        except AddressError as error:
            lost = failed_gpus.error_for_unlisted(self.folder, addresses, header.task, resource)
            raise lost or error from None
        given.resource = resource
        if self.settings.memory_share and given.gpus and not given.exclusive:
            if (share := share_of_gpu(header, resource, self.settings)) is None:
                raise unknown_share_error()
            given.limit = share if share < 1 else None
        return self._healthy(given, header)

    def _healthy(self, given: TaskGpus, header: TaskHeader) -> TaskGpus:
        if failed := given.failure(self.folder, header.task):
            given.close()
            raise failed
        return given

    def _worker(self, given: TaskGpus, header: TaskHeader) -> WorkerEntry:
        family = given.family(self.pool, self.daemon)

        def reusable(entry: WorkerEntry) -> bool:
            alike = (entry.family, entry.state) == (family, State.IDLE)
            return alike and not header.wants_fresh_worker

        def wanted_among(large: list[WorkerEntry]) -> list[WorkerEntry]:
            if header.has_whole_gpus:
                return []
            if GUEST_VARIABLE in os.environ and (given.guest or not given.exclusive):
                return [entry for entry in large if entry.is_resident_for(family)]
            alone = not given.lease and share_of_gpu(header, given.resource, self.settings) == 1
            return list(filter(reusable, large))[: 1 if alone else None]

        entries = self.pool.entries()
        if given.gpus and NO_EVICTION_TAG not in header.job_tags:
            stage, clean = header.stage, header.wants_clean_gpus
            arrival = Arrival(given.gpus, family.gpu_set, stage, clean, reusable, wanted_among)
            if self.evictor.make_way(arrival, entries):
                entries = self.pool.entries()
        serving = {"task": str(header.task), "stage": str(header.stage)}
        while entry := next(filter(reusable, entries), None):
            if claimed := self.pool.move(entry, State.BUSY, **serving):
                return claimed
            entries = self.pool.entries()  # whoever took it may have left another idle
        return self.spawn(given, header)

    def _lease(self, header: TaskHeader, entries: list[WorkerEntry]) -> TaskGpus | None:
        folder, gpus = self.settings.lease_dir, lease_candidates(self.folder, header.partition)
        if siblings := [entry for entry in entries if entry.serves(header.task)]:
            lease = leases.try_lease(self.pool.gpus(siblings[0]), folder, beside_holder=True)
        else:
            if header.barrier:  # ranks need a GPU each, however other programs load them
                busy = [entry for entry in entries if entry.has_task]
                taken = {gpu for entry in busy for gpu in self.pool.gpus(entry)}
                gpus = [gpu for gpu in gpus if gpu not in taken] or gpus
            lease = leases.try_lease(gpus, folder)
        return self._healthy(leased(lease), header) if lease else None

    def _retire_or_list_blockers(
        self, given: TaskGpus, header: TaskHeader, entries: list[WorkerEntry]
    ) -> list[WorkerEntry]:
        """Retire idle workers on exclusive GPUs, and return all workers that must go first."""
        if not given.exclusive:
            return []
        task, family = header.task, given.family(self.pool, self.daemon)
        near = [entry for entry in entries if entry.overlaps(family.gpu_set)]
        guests = [entry for entry in near if entry.family.role is Role.GUEST and entry.has_task]
        if any(guest.serves(task) for guest in guests):
            return []  # the resident serves this very task, so it will not go
        others = [e for e in near if e.family.role is Role.USER and not e.serves(task)]
        if given.guest:
            others = [entry for entry in others if not entry.is_resident_for(family)]
            guests = [guest for guest in guests if guest.family != family]
        idle = [entry for entry in others if entry.state is State.IDLE]
        reusable = [e for e in idle if e.family == family and not header.wants_fresh_worker][:1]
        unused = [entry for entry in others if entry.state is State.RESIDENT and not guests]
        for entry in idle + unused:
            if entry not in reusable:
                self.pool.retire(entry)
        return [entry for entry in others + guests if entry not in reusable]

    def _busy(self, given: TaskGpus | None, blockers: list[WorkerEntry]) -> GpuBusyError:
        if given is None:
            return leases.all_taken_error(self.settings)
        given.close()
        return GpuBusyError(
            f"{given.gpus[0]} is in exclusive-process mode, and worker {blockers[0].pid} of "
            f"another task held it for {self.settings.wait_seconds:g} s. Tasks that run together "
            "cannot share such a GPU: set the task's GPU amount to 1, or use default mode or MPS."
        )
