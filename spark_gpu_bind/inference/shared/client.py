"""The Runner of a shared model. It opens no context."""

import contextlib
import itertools
import queue
import sys

from pyspark import TaskContext

from spark_gpu_bind import logs
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.executor.decorator import gpus_to_share
from spark_gpu_bind.executor.resident import Resident
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.helpers import HelperError
from spark_gpu_bind.inference.arguments import Arguments, Packed
from spark_gpu_bind.inference.contracts import Answer, Runner, Scorer
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.shared import Opening, Reply, Request, ToServer
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.spark.job_files import JobFiles

_SERVER = "spark_gpu_bind.inference.shared.server:serve"
_ATTEMPTS = 5  # a process can end as idle just as a task finds it, or for another task's hung call
log = logs.logger(__name__)


def shared_runner(scorer: Scorer, on_gpu: bool, may_lease: bool) -> Runner:
    assert isinstance(scorer, UserModel)
    if (given := gpus_to_share(may_lease) if on_gpu else TaskGpus()) is None:
        log.info("The task holds an exclusive GPU by itself, so its own worker loads the model.")
        return LocalRunner(scorer, on_gpu, may_lease)
    return _SharedRunner(scorer, given)


class _SharedRunner:
    width = 2  # so that one batch is staged while the one before is on the device

    def __init__(self, scorer: UserModel, given: TaskGpus) -> None:
        devices = (Device(gpu.uuid, given.addresses[0], 0, gpu.name) for gpu in given.gpus)
        self.device, self.target, self.most_rows = next(devices, CPU), NumpyFormat(CPU), sys.maxsize
        resident = Resident(given.gpus, given.addresses, _SERVER)
        self._done = contextlib.ExitStack()
        self._done.callback(given.close)
        stage = task.stageId() if (task := TaskContext.get()) else -1
        ticket = self._done.enter_context(resident.visit(stage))
        opening = Opening(scorer, JobFiles.of_this_worker(), ticket)
        self._free: queue.SimpleQueue[_Connection] = queue.SimpleQueue()
        for _ in range(self.width):
            self._free.put(connection := _Connection(resident, opening))
            self._done.callback(connection.close)

    def load(self) -> None:
        replies = [self._ask([])[0] for _ in range(self.width)]  # on each connection in turn
        self.most_rows = min(reply.most_rows for reply in replies)

    def gather(self, pieces: list[Packed | Arguments]) -> list[Packed]:
        """Preparers have packed theirs, but not those that a search for a bad row left."""
        parcels: list[Packed] = []
        for is_packed, run in itertools.groupby(pieces, lambda piece: isinstance(piece, Parcel)):
            if is_packed:
                parcels += (piece for piece in run if isinstance(piece, Parcel))
            else:
                parcels.append(Packed.of([piece for piece in run if isinstance(piece, Arguments)]))
        return parcels

    def run(self, gathered: list[Packed]) -> Answer | Fault:
        reply, answers = self._ask(gathered)
        return reply.problem if isinstance(reply.problem, Fault) else answers[0].open()

    def _ask(self, parcels: list[Packed]) -> tuple[Reply, list[Parcel[Answer]]]:
        connection = self._free.get()
        try:
            reply, descriptors = connection.ask(self.most_rows, parcels)
        finally:
            self._free.put(connection)
        if isinstance(reply.problem, Exception):
            raise reply.problem
        return reply, list(map(Parcel, descriptors))

    def close(self) -> None:
        self._done.close()


class _Connection:
    """A link to the resident, made when it is first needed, and again if that has ended."""

    def __init__(self, resident: Resident, opening: Opening) -> None:
        self._resident, self._opening = resident, opening
        self._link: ToServer | None = None
        self._closed = False

    def ask(self, most_rows: int, parcels: list[Packed]) -> tuple[Reply, list[int]]:
        files = [parcel.descriptor for parcel in parcels]
        for _ in range(_ATTEMPTS):
            if link := self._link or self._connect():
                try:
                    link.send(Request(None if self._link else self._opening, most_rows), files)
                    self._link = link
                    return link.receive_with_descriptors()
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

    def _connect(self) -> ToServer | None:
        link: ToServer | None
        try:
            self._entry, link = self._resident.connect()
        except HelperError as error:
            raise ScoringError(
                f"The shared model's process did not start: {error}. See the executor's stderr, "
                "and check the host's process and memory limits."
            ) from None
        with contextlib.suppress(EOFError):
            return link if link and link.receive() and not self._closed else None
        return None

    def close(self) -> None:
        self._closed = True
        if link := self._link:
            link.cut()
