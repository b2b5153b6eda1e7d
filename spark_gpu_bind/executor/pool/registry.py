"""An executor's workers, as socket files whose names hold their state.

A rename is atomic, so it is also the claim: there is no broker process to lose.
"""

import contextlib
import fcntl
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spark_gpu_bind import processes
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.executor.folder import ExecutorFolder

IDLE, LEAVING = "idle", "leaving"
MODEL = "model"  # it holds shared models; any other state is the id of the task being served
GUEST = "g"  # follows the daemon's name: the worker only calls a shared model, and has no context


class WorkerEntry(NamedTuple):
    """One worker. These fields, joined by "~", are its socket's name."""

    gpu_set: str  # a bit for each position in the inventory, in hexadecimal
    daemon: str  # workers of different daemons have different environments
    pid: str
    start_time: str  # tells it from a later process with the same pid
    state: str
    stage: str = ""  # of its task, or of its last one

    @property
    def alive(self) -> bool:
        return str(processes.start_time(int(self.pid))) == self.start_time

    @property
    def has_task(self) -> bool:
        return self.state not in (IDLE, LEAVING, MODEL)

    @property
    def is_guest(self) -> bool:
        return self.daemon.endswith(GUEST)

    def is_model_for(self, gpu_set: str, daemon: str) -> bool:
        return (self.gpu_set, self.daemon, self.state) == (gpu_set, daemon, MODEL)

    def overlaps(self, gpu_set: str) -> bool:
        return bool(int(self.gpu_set, 16) & int(gpu_set, 16))

    def kill(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(self.pid), signal.SIGKILL)


class Pool:
    def __init__(self, folder: ExecutorFolder) -> None:
        self._folder = folder
        # A socket's path holds only 107 bytes, which Spark's local folders often exceed.
        self._descriptor = os.open(folder.path / "workers", os.O_DIRECTORY)
        self._path = f"/proc/self/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)

    def gpu_set(self, gpus: Sequence[Gpu]) -> str:
        return f"{sum(1 << self._folder.inventory.gpus.index(gpu) for gpu in gpus):x}"

    def gpus(self, entry: WorkerEntry) -> list[Gpu]:
        if not (bits := int(entry.gpu_set, 16)):
            return []
        return [gpu for bit, gpu in enumerate(self._folder.inventory.gpus) if bits >> bit & 1]

    def entries(self) -> list[WorkerEntry]:
        return [WorkerEntry(*name.split("~")) for name in os.listdir(self._path)]

    def living(self) -> list[WorkerEntry]:
        """The entries of running workers. Those of dead workers are removed."""
        living = []
        for entry in self.entries():
            if entry.alive:
                living.append(entry)
            else:
                self.remove(entry)
        return living

    def in_state_since(self, entry: WorkerEntry) -> float | None:
        """None if its state has changed again."""
        with contextlib.suppress(FileNotFoundError):
            return os.stat(self._file(entry)).st_ctime
        return None

    def move(self, entry: WorkerEntry, state: str, stage: str | None = None) -> WorkerEntry | None:
        """Change a worker's state. None if another process changed it first."""
        moved = entry._replace(state=state, stage=stage or entry.stage)
        try:
            os.rename(self._file(entry), self._file(moved))
        except FileNotFoundError:
            return None
        return moved

    def remove(self, entry: WorkerEntry) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file(entry))

    def listen(self, entry: WorkerEntry) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._file(entry))
        listener.listen()
        return listener

    def connect(self, entry: WorkerEntry) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(self._file(entry)):
            connection.close()
            return None
        return connection

    def retire(self, entry: WorkerEntry) -> bool:
        """Ask an idle worker to exit: a connection that brings no task means that."""
        if (leaving := self.move(entry, LEAVING)) and entry.state == MODEL:
            entry.kill()
        elif leaving and (connection := self.connect(leaving)):
            connection.close()
        return leaving is not None

    def retire_if_unused(self, entry: WorkerEntry, by_stage: int | None) -> bool:
        """A shared model stays while a task uses it, and between the tasks of `by_stage`."""
        if entry.state != MODEL:
            return self.retire(entry)
        with open(self._use_file(entry.gpu_set, entry.daemon), "a+") as use:
            try:
                fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return os.pread(use.fileno(), 20, 0).strip() != str(by_stage).encode() and self.retire(
                entry
            )

    @contextlib.contextmanager
    def using_model(self, gpu_set: str, daemon: str, stage: int) -> Iterator[None]:
        descriptor = os.open(self._use_file(gpu_set, daemon), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.write(descriptor, b"%20d" % stage)
            yield
        finally:
            os.close(descriptor)

    def _use_file(self, gpu_set: str, daemon: str) -> str:
        return f"{self._folder.path}/model-{gpu_set}-{daemon}.use"

    def _file(self, entry: WorkerEntry) -> str:
        return f"{self._path}/{'~'.join(entry)}"
