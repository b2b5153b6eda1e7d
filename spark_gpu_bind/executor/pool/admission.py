"""Decide a task's GPUs, and wait until a worker may use them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from spark_gpu_bind.binding import leases
from spark_gpu_bind.errors import AddressError, GpuBusyError
from spark_gpu_bind.executor import failed_gpus
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.registry import GUEST, IDLE, MODEL, Pool, WorkerEntry
from spark_gpu_bind.executor.pool.room import Need, Room
from spark_gpu_bind.executor.pool.shares import share_of_gpu, unknown_share_error
from spark_gpu_bind.executor.protocol.header import ONLOOKER_TAG, TaskHeader
from spark_gpu_bind.executor.task_gpus import TaskGpus, assigned, lease_candidates, leased
from spark_gpu_bind.settings import Settings

_POLL_SECONDS = 0.005


@dataclass
class Admission:
    folder: ExecutorFolder
    pool: Pool
    settings: Settings
    daemon: str
    spawn: Callable[[TaskGpus, TaskHeader], WorkerEntry]
    room: Room

    def admit(
        self,
        header: TaskHeader,
        pause: Callable[[float], None],
        calls_shared_model: Callable[[], bool],
    ) -> tuple[TaskGpus, WorkerEntry]:
        """Return the task's GPUs and a worker that is claimed for it."""
        task, resource = str(header.task), self.settings.resource_among(header.resources)
        given = None
        if header.resources.get(resource) or not self.settings.lease:
            given = self._assigned(header, resource)
            if not given.exclusive:
                return given, self._worker(given, header, calls_shared_model)
            given.guest = calls_shared_model()

        deadline = time.monotonic() + self.settings.wait_seconds
        while True:
            with self.folder.locked("admission"):
                entries = self.pool.living()
                given = given or self._lease(header, entries)
                blockers = (
                    self._retire_or_list_blockers(given, header, entries) if given else entries
                )
                if given and not blockers:
                    return given, self._worker(given, header, calls_shared_model)
            # Waiting for another task is a queue, and moves. Ranks of one stage would deadlock.
            if not header.barrier and any(b.has_task and b.state != task for b in blockers):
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

    def _worker(
        self, given: TaskGpus, header: TaskHeader, calls_shared_model: Callable[[], bool]
    ) -> WorkerEntry:
        gpu_set, family = self.pool.gpu_set(given.gpus), given.family(self.daemon)

        def reusable(entry: WorkerEntry) -> bool:
            alike = (entry.gpu_set, entry.daemon, entry.state) == (gpu_set, family, IDLE)
            return alike and not header.wants_fresh_worker

        def wanted_among(large: list[WorkerEntry]) -> list[WorkerEntry]:
            if header.has_whole_gpus:
                return []
            if calls_shared_model():
                return [entry for entry in large if entry.is_model_for(gpu_set, self.daemon)]
            alone = not given.lease and share_of_gpu(header, given.resource, self.settings) == 1
            return list(filter(reusable, large))[: 1 if alone else None]

        entries = self.pool.entries()
        if given.gpus and ONLOOKER_TAG not in header.job_tags:
            clean = header.wants_clean_gpus
            need = Need(given.gpus, gpu_set, header.stage, clean, reusable, wanted_among)
            if self.room.make(need, entries):
                entries = self.pool.entries()
        while entry := next(filter(reusable, entries), None):
            if claimed := self.pool.move(entry, str(header.task), str(header.stage)):
                return claimed
            entries = self.pool.entries()  # whoever took it may have left another idle
        return self.spawn(given, header)

    def _lease(self, header: TaskHeader, entries: list[WorkerEntry]) -> TaskGpus | None:
        folder, gpus = self.settings.lease_dir, lease_candidates(self.folder, header.partition)
        if siblings := [entry for entry in entries if entry.state == str(header.task)]:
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
        task, gpu_set = str(header.task), self.pool.gpu_set(given.gpus)
        near = [entry for entry in entries if entry.overlaps(gpu_set)]
        guests = [entry for entry in near if entry.is_guest and entry.has_task]
        if any(guest.state == task for guest in guests):
            return []  # the shared model serves this very task, so it will not go
        others = [entry for entry in near if not entry.is_guest and entry.state != task]
        if given.guest:
            others = [entry for entry in others if not entry.is_model_for(gpu_set, self.daemon)]
            guests = [g for g in guests if (g.gpu_set, g.daemon) != (gpu_set, self.daemon + GUEST)]
        idle = [entry for entry in others if entry.state == IDLE]
        reusable = [e for e in idle if (e.gpu_set, e.daemon) == (gpu_set, self.daemon)][:1]
        if header.wants_fresh_worker or given.guest:
            reusable = []
        unused_models = [entry for entry in others if entry.state == MODEL and not guests]
        for entry in idle + unused_models:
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
