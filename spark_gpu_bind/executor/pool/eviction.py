"""End idle workers and idle residents whose GPU memory a task may need.

Nobody knows what a task will need, so what it cannot reuse may keep only a small part of the card.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from spark_gpu_bind import logs, processes
from spark_gpu_bind.devices import rapids_pool
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.executor.pool import holdings
from spark_gpu_bind.executor.pool.arrival import Arrival
from spark_gpu_bind.executor.pool.registry import Pool, State, WorkerEntry
from spark_gpu_bind.executor.sampling import client as sampler
from spark_gpu_bind.executor.sampling.records import Memory
from spark_gpu_bind.settings import Settings

SMALL_BYTES = 1 << 30  # a context and a little more: this much of each worker is not counted
log = logs.logger(__name__)


@dataclass
class Evictor:
    pool: Pool
    settings: Settings
    _harmless: set[tuple[int, WorkerEntry]] = field(default_factory=set)  # to a stage

    def make_way(self, arrival: Arrival, entries: list[WorkerEntry]) -> bool:
        """Waits for the memory, up to WAIT_SECONDS. False if it returned at once."""
        workers = [entry for entry in entries if entry.overlaps(arrival.family.gpu_set)]
        stage, gpus = arrival.header.stage, arrival.given.gpus
        # One task can run two workers, which must not end each other.
        free = [entry for entry in workers if not entry.has_task]
        idle = [entry for entry in free if entry.stage != stage or entry.state is State.LEAVING]
        if (asked := {(stage, entry) for entry in idle}) <= self._harmless:
            return False
        idle = [entry for entry in idle if entry.alive]
        memories = sampler.memory(self.pool.folder, gpus).values() if idle else ()
        surplus = {e for each in memories for e in self._surplus(each, workers, idle, arrival)}
        if arrival.header.wants_clean_gpus:  # nothing idle stays but its own small worker
            own = [e for e in idle if arrival.can_reuse(e) and e not in surplus][:1]
            surplus |= set(idle) - set(own)
        self._harmless = {pair for pair in asked if pair[1] not in surplus}
        self._end(surplus, memories, stage)
        return True

    def clear(self, gpus: list[Gpu], memories: Collection[Memory]) -> int:
        """For a task that is short of memory, end all that is idle. Returns how many ended."""
        gpu_set = self.pool.gpu_set(gpus)
        near = [entry for entry in self.pool.entries() if entry.overlaps(gpu_set) and entry.alive]
        idle = {entry for entry in near if entry.state in (State.IDLE, State.RESIDENT)}
        return self._end(idle, memories, None)

    def _surplus(
        self, memory: Memory, workers: list[WorkerEntry], idle: list[WorkerEntry], arrival: Arrival
    ) -> list[WorkerEntry]:
        pooled = rapids_pool.held_bytes(memory.total)
        allowed = self.settings.idle_memory * (memory.total - pooled)
        if memory.used - SMALL_BYTES <= allowed:
            return []
        found = holdings.holdings(memory, workers)
        if not holdings.is_complete(memory, found):
            if memory.used - pooled - SMALL_BYTES * len(workers) <= allowed:
                return []
            wanted = arrival.wanted_among(idle, self.settings)
            return [entry for entry in idle if entry not in wanted]
        sizes = Counter(dict.fromkeys(idle, -SMALL_BYTES))
        for each in found:
            if each.worker and each.worker in sizes and each.ends_with_worker:
                sizes[each.worker] += each.size or 0
        large = [entry for entry, size in sizes.most_common() if size > 0]
        wanted = arrival.wanted_among(large, self.settings) if large else []
        others, surplus = [entry for entry in large if entry not in wanted], []
        while sum(sizes[entry] for entry in others) > allowed:
            surplus.append(others.pop(0))
        return surplus

    def _end(self, idle: set[WorkerEntry], memories: Collection[Memory], stage: int | None) -> int:
        held = [each for memory in memories for each in holdings.holdings(memory, list(idle))]
        ending: dict[int, int | None] = {}
        for entry in idle:
            if entry.state is not State.LEAVING and self.pool.retire_if_unused(entry, stage):
                log.info("Process %s ends: a task needs the memory of its GPU.", entry.pid)
                self.pool.folder.count("evictions")
            elif (entry.pid, State.LEAVING) not in {(e.pid, e.state) for e in self.pool.entries()}:
                continue  # a task has it
            ending[entry.pid] = entry.start_time
            for each in held:
                if each.worker == entry and each.ends_with_worker:
                    ending[each.pid] = processes.start_time(each.pid)
        processes.wait_until(
            lambda: not any(born and processes.start_time(p) == born for p, born in ending.items()),
            self.settings.wait_seconds,
        )
        return sum(entry.pid in ending for entry in idle)
