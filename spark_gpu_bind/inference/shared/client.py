"""The Runner of a shared model. It opens no context."""

import contextlib
import itertools
import queue
import sys
import threading
from collections.abc import Callable

from pyspark import TaskContext

from spark_gpu_bind import logs
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.executor.decorator import gpus_to_share
from spark_gpu_bind.executor.early_imports import Import
from spark_gpu_bind.executor.resident import Resident
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.helpers import HelperError
from spark_gpu_bind.inference.arguments import Arguments, Packed
from spark_gpu_bind.inference.contracts import Answer, Runner, Scorer
from spark_gpu_bind.inference.counters import EngineWork
from spark_gpu_bind.inference.early_task import SERVER
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.preparation import taken
from spark_gpu_bind.inference.shared import Opening, Reply, Request, ToServer
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.spark.job_files import JobFiles

_ATTEMPTS = 5  # a process can end as idle just as a task finds it, or for another task's hung call
_Replied = tuple[Reply, list[Parcel[Answer]]]
log = logs.logger(__name__)


def shared_runner(
    scorer: Scorer, on_gpu: bool, may_lease: bool, imports: tuple[Import, ...] = ()
) -> Runner:
    assert isinstance(scorer, UserModel)
    if (given := gpus_to_share(may_lease) if on_gpu else TaskGpus()) is None:
        log.info("The task holds an exclusive GPU by itself, so its own worker loads the model.")
        return LocalRunner(scorer, on_gpu, may_lease)
    return _SharedRunner(scorer, given, imports)


class _SharedRunner:
    def __init__(self, scorer: UserModel, given: TaskGpus, imports: tuple[Import, ...]) -> None:
        devices = (Device(gpu.uuid, given.addresses[0], 0, gpu.name) for gpu in given.gpus)
        self.device, self.target, self.most_rows = next(devices, CPU), NumpyFormat(CPU), sys.maxsize
        self._resident = Resident(given.gpus, given.addresses, SERVER, imports)
        self._done = contextlib.ExitStack()
        self._done.callback(given.close)
        stage = task.stageId() if (task := TaskContext.get()) else -1
        ticket = self._done.enter_context(self._resident.visit(stage))
        self._opening = Opening(scorer, JobFiles.of_this_worker(), ticket)
        self._connection: _Connection | None = None
        self._connecting, self._closed, self.width = threading.Lock(), False, 1
        self.share_for_cores = 0.0
        self._spare: list[Packed] = []

    def load(self, count: Callable[[EngineWork], None]) -> None:
        self._count = count
        reply, _ = self._ask([], lambda: None)
        self.most_rows, self.width = reply.most_rows, reply.width

    def gather(self, parts: list[Packed | Arguments]) -> list[Packed]:
        """Preparers have packed theirs, but not those that a search for a bad row left."""
        parcels: list[Packed] = []
        for is_packed, run in itertools.groupby(parts, lambda part: isinstance(part, Parcel)):
            if is_packed:
                parcels += (part for part in run if isinstance(part, Parcel))
            else:
                parcels.append(self._packed([each for each in run if isinstance(each, Arguments)]))
        return parcels

    def _packed(self, batches: list[Arguments]) -> Packed:
        parcel = taken(self._spare) or Packed()
        if all(batch.leaves_its_parcel for batch in batches):
            parcel.return_to(self._spare)
        return parcel.filled(batches)

    def run(self, gathered: list[Packed], started: Callable[[], None]) -> Answer | Fault:
        reply, answers = self._ask(gathered, started)
        self.share_for_cores = reply.share_for_cores
        if reply.work:
            self._count(reply.work)
        return reply.problem if isinstance(reply.problem, Fault) else answers[0].open()

    def _ask(self, parcels: list[Packed], started: Callable[[], None]) -> _Replied:
        for _ in range(_ATTEMPTS):
            with self._connecting:
                connection = self._connection = self._connection or self._connect()
            if connection and not self._closed:
                with contextlib.suppress(EOFError):
                    return connection.ask(self.most_rows, parcels, started)
                if self._closed or self._resident.cause_of_death(self._entry):
                    break
                with self._connecting:
                    if self._connection is connection:
                        self._connection = None
        if self._closed:
            self.close()
            raise EOFError
        raise ScoringError(
            f"The shared model's process {self._entry.pid}, on {self._resident}, ended during this "
            f"task. Spark's retry starts a new one. {self._resident.cause_of_death(self._entry)}"
        )

    def _connect(self) -> "_Connection | None":
        link: ToServer | None
        if self._closed:
            return None
        try:
            self._entry, link = self._resident.connect()
        except HelperError as error:
            raise ScoringError(
                f"The shared model's process did not start: {error}. See the executor's stderr, "
                "and check the host's process and memory limits."
            ) from None
        with contextlib.suppress(EOFError):
            return _Connection(link, self._opening) if link and link.receive() else None
        return None

    def close(self) -> None:
        self._closed = True
        if connection := self._connection:
            connection.link.cut()
        self._done.close()


class _Connection:
    """A link to the resident, on which many threads ask at once."""

    def __init__(self, link: ToServer, opening: Opening) -> None:
        self.link, self._sending = link, threading.Lock()
        self._opening: Opening | None = opening
        self._numbers = itertools.count()
        self._askers: dict[int, queue.SimpleQueue[_Replied | Exception]] = {}
        self._end: Exception | None = None
        threading.Thread(None, self._read, "spark-gpu-bind-replies", daemon=True).start()

    def ask(self, most_rows: int, parcels: list[Packed], started: Callable[[], None]) -> _Replied:
        """Raises EOFError once the link has ended."""
        number = next(self._numbers)
        replies = self._askers[number] = queue.SimpleQueue()
        try:
            if self._end:
                raise self._end
            with self._sending:
                request, self._opening = Request(number, self._opening, most_rows), None
                self.link.send(request, [parcel.descriptor for parcel in parcels])
            while not isinstance(replied := replies.get(), Exception) and replied[0].only_started:
                started()
        finally:
            del self._askers[number]
        if isinstance(replied, Exception):
            raise replied
        if isinstance(problem := replied[0].problem, Exception):
            raise problem
        return replied

    def _read(self) -> None:
        try:
            while True:
                reply, descriptors = self.link.receive_with_descriptors()
                self._askers[reply.number].put((reply, list(map(Parcel, descriptors))))
        except Exception as error:
            self._end = error
            for replies in list(self._askers.values()):
                replies.put(error)
