"""The sampler's loop: look at the executor's GPUs, and answer questions in between."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterable

from spark_gpu_bind import links, logs, processes, settings
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.executor import counts, failed_gpus, identity
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.loading import is_loading
from spark_gpu_bind.executor.sampling.cards import Cards
from spark_gpu_bind.executor.sampling.holds import Holds
from spark_gpu_bind.executor.sampling.metrics import GpuFigures, MetricsFile
from spark_gpu_bind.executor.sampling.records import Findings, Question, Sample
from spark_gpu_bind.executor.sampling.usage import UsageTotals
from spark_gpu_bind.links import Link

PERIOD_SECONDS, HEALTH_SECONDS = 0.5, 10.0
SHARE_OF_A_CORE = 0.005  # where a look costs more, as with a slow NVML, the period grows
_LONGEST_PERIOD_SECONDS = 10.0
log = logs.logger(__name__)


def serve(listener: socket.socket, jvm: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    jvm_start, sampler, due = processes.start_time(jvm), _Sampler(jvm), 0.0
    # Spark removes the folder when the session stops, which on local[N] the JVM outlives.
    with contextlib.closing(sampler), contextlib.suppress(FileNotFoundError):
        while processes.start_time(jvm) == jvm_start and sampler.folder.path.exists():
            if time.monotonic() >= due:
                before = time.process_time()
                sampler.look()
                affordable = (time.process_time() - before) / SHARE_OF_A_CORE
                period = min(max(affordable, PERIOD_SECONDS), _LONGEST_PERIOD_SECONDS)
                due = time.monotonic() + period
            sampler.attend(links.accept(listener, min(max(due - time.monotonic(), 0), 1)))


class _Sampler:
    def __init__(self, jvm: int) -> None:
        self.folder, self._settings = executor_folder(), settings.load()
        self._holds = Holds(self.folder)
        self._cards, self._totals = Cards(), UsageTotals(since=time.time())
        self._watched: set[str] = set()
        self._checked = 0.0
        self._scorers: dict[str, counts.Figures] = {}
        self._metrics = None
        if self._settings.metrics_dir:
            owner = identity.application_id(jvm), identity.executor_id(jvm)
            self._metrics = MetricsFile(self._settings.metrics_dir, *owner)

    def look(self) -> None:
        holds = self._holds.look(now := time.time())
        self._watched |= {hold.uuid for hold in holds} | set(self.folder.claimed_uuids())
        samples = {uuid: self._cards.sample(uuid) for uuid in self._watched}
        loading = {uuid for uuid in self._watched if is_loading(self.folder, uuid)}
        self._totals.add(now, holds, samples, loading)
        if now - self._checked > HEALTH_SECONDS:
            self._checked = now
            self._check_health(self._watched)
            if self._metrics:
                self._metrics.remove_abandoned()
        if self._metrics:
            self._publish(self._metrics, samples, [uuid for _, uuid in self._holds.running])

    def attend(self, client: Link[Findings, Question] | None) -> None:
        if client:
            # Whoever only checks that the sampler lives asks nothing.
            with client, contextlib.suppress(EOFError, TimeoutError):
                client.send(self._answer(client.receive(seconds=1)), seconds=1)

    def close(self) -> None:
        if self._metrics:
            self._metrics.remove()

    def _answer(self, question: Question) -> Findings:
        match question.topic:
            case "memory":
                found = {uuid: self._cards.memory(uuid) for uuid in question.uuids}
                return Findings({uuid: memory for uuid, memory in found.items() if memory})
            case "health":
                self._check_health(question.uuids)
                return Findings({})
            case "usage":
                self.look()
                return Findings({}, self._totals.usage())

    def _gpus(self, uuids: Iterable[str]) -> list[Gpu]:
        wanted = set(uuids)
        return [gpu for gpu in self.folder.inventory.gpus if gpu.uuid in wanted] if wanted else []

    def _check_health(self, uuids: Iterable[str]) -> None:
        for gpu in self._gpus(uuids):
            if failure := self._cards.failure(gpu.uuid, gpu.index, self._settings.health_check):
                failed_gpus.mark(self.folder, gpu, failure)

    def _publish(self, file: MetricsFile, samples: dict[str, Sample], held: list[str]) -> None:
        stages = self._totals.stages()
        figures = [
            GpuFigures(
                gpu,
                failed_gpus.failure_of(self.folder, gpu) is not None,
                held.count(gpu.uuid),
                self._totals.held_seconds[gpu.uuid],
                samples[gpu.uuid],
                [used for used in stages if used.uuid == gpu.uuid],
            )
            for gpu in self._gpus(samples)
        ]
        counts.add_finished(self.folder, self._scorers)
        try:
            file.write(figures, self.folder.counts(), self._scorers)
        except OSError as error:
            log.warning("Process %d cannot write its metrics: %s", os.getpid(), error)
