"""The Runner of a shared model. It opens no context."""

import contextlib
import functools
import itertools
import queue
import sys
from typing import Any

from pyspark import TaskContext

from spark_gpu_bind import logs
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.executor.decorator import gpus_to_share
from spark_gpu_bind.executor.resident import Resident
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.helpers import HelperError
from spark_gpu_bind.inference.contracts import Runner
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.parcels import Link, Parcel
from spark_gpu_bind.inference.shared import Opening
from spark_gpu_bind.spark.job_files import JobFiles

_SERVER = "spark_gpu_bind.inference.shared.server:serve"
_ATTEMPTS = 5  # a process can end as idle just as a task finds it, or for another task's hung call
log = logs.logger(__name__)


def shared_runner(scorer: Any, on_gpu: bool, may_lease: bool) -> Runner:
    if (given := gpus_to_share(may_lease) if on_gpu else TaskGpus()) is None:
        log.info("The task holds an exclusive GPU by itself, so its own worker loads the model.")
        return LocalRunner(scorer, on_gpu, may_lease)
    return _SharedRunner(scorer, given)


class _SharedRunner:
    width = 2  # so that one batch is staged while the one before is on the device

    def __init__(self, scorer: Any, given: TaskGpus) -> None:
        devices = (Device(gpu.uuid, given.addresses[0], 0, gpu.name) for gpu in given.gpus)
        self.device, self.target, self.most_rows = next(devices, CPU), NumpyFormat(CPU), sys.maxsize
        resident = Resident(given.gpus, given.addresses, _SERVER)
        self._done = contextlib.ExitStack()
        self._done.callback(given.close)
        stage = task.stageId() if (task := TaskContext.get()) else -1
        ticket = self._done.enter_context(resident.visit(stage))
        opening = Opening(scorer, JobFiles.of_this_worker(), ticket)
        self._free: queue.SimpleQueue[_Line] = queue.SimpleQueue()
        for _ in range(self.width):
            self._free.put(line := _Line(resident, opening))
            self._done.callback(line.close)

    def load(self) -> None:
        self.most_rows = min(self.run([]) for _ in range(self.width))  # on each line in turn

    def gather(self, pieces: list[Any]) -> list[Parcel]:
        runs = itertools.groupby(pieces, lambda piece: isinstance(piece, Parcel))
        return [each for packed, run in runs for each in (run if packed else [Parcel.of([*run])])]

    def run(self, gathered: list[Parcel]) -> Any:
        line = self._free.get()
        try:
            return line.ask(self.most_rows, gathered)
        finally:
            self._free.put(line)

    def close(self) -> None:
        self._done.close()


class _Line:
    """One connection, which is made when it is first needed."""

    def __init__(self, resident: Resident, opening: Opening) -> None:
        self._resident, self._opening = resident, opening
        self._link: Link | None = None
        self._closed = False

    def ask(self, most_rows: int, parcels: list[Parcel]) -> Any:
        for _ in range(_ATTEMPTS):
            if link := self._link or self._connect():
                try:
                    link.send((None if self._link else self._opening, most_rows), parcels)
                    self._link = link
                    if isinstance(reply := link.receive()[0], Exception):
                        raise reply
                    return reply
                except EOFError:
                    self._link = None
                    if self._closed or self._resident.cause_of_death(self._entry):
                        break
        if self._closed:
            raise EOFError
        raise ScoringError(
            f"The shared model's process {self._entry.pid}, on {self._resident}, ended during this "
            f"task. Spark's retry starts a new one. {self._resident.cause_of_death(self._entry)}"
        )

    def _connect(self) -> Link | None:
        try:
            self._entry, end = self._resident.connect()
        except HelperError as error:
            raise ScoringError(
                f"The shared model's process did not start: {error}. See the executor's stderr, "
                "and check the host's process and memory limits."
            ) from None
        link = end and Link(end, functools.partial(getattr, self._entry, "alive"))
        with contextlib.suppress(EOFError):
            return link if link and link.receive() and not self._closed else None
        return None

    def close(self) -> None:
        self._closed = True
        if link := self._link:
            link.cut()
