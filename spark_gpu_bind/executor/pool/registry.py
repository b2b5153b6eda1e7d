"""An executor's workers, as socket files whose names hold their state.

A rename is atomic, so it is also the claim: there is no broker process to lose.
"""

import contextlib
import enum
import fcntl
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spark_gpu_bind import links, processes
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.links import Link, Received, Sent


class State(enum.StrEnum):
    """A worker goes between BUSY and IDLE. Each process ends as LEAVING, unless it is killed."""

    BUSY = "busy"  # a front has claimed it for a task
    IDLE = "idle"
    RESIDENT = "resident"  # no worker, but the process that serves guests: see resident.py
    LEAVING = "leaving"


class Role(enum.StrEnum):
    USER = "user"  # its tasks use their GPUs themselves
    GUEST = "guest"  # its GPUs are exclusive, and its tasks leave them to the resident


class Family(NamedTuple):
    """Workers of one family can stand in for each other."""

    gpu_set: int  # a bit for each position in the inventory
    daemon: int  # workers of different daemons have different environments
    role: Role = Role.USER
    memory_limit: str = ""


class WorkerEntry(NamedTuple):
    family: Family
    pid: int
    start_time: int  # tells it from a later process with the same pid
    state: State
    task: int = -1  # that it serves, or last served
    stage: int = -1

    @classmethod
    def of_this_process(cls, family: Family, state: State, *serving: int) -> "WorkerEntry":
        return cls(family, os.getpid(), processes.start_time(os.getpid()) or 0, state, *serving)

    @property
    def name(self) -> str:
        """Of its socket, whose path holds 107 bytes."""
        return "~".join(map(str, [f"{self.family.gpu_set:x}", *self.family[1:], *self[1:]]))

    @classmethod
    def named(cls, name: str) -> "WorkerEntry":
        gpu_set, daemon, role, limit, pid, start_time, state, task, stage = name.split("~")
        family = Family(int(gpu_set, 16), int(daemon), Role(role), limit)
        return cls(family, int(pid), int(start_time), State(state), int(task), int(stage))

    @property
    def alive(self) -> bool:
        return processes.start_time(self.pid) == self.start_time

    @property
    def has_task(self) -> bool:
        return self.state is State.BUSY

    def serves(self, task: int) -> bool:
        return self.has_task and self.task == task

    def is_resident_for(self, family: Family) -> bool:
        return self.state is State.RESIDENT and self.family[:2] == family[:2]

    def overlaps(self, gpu_set: int) -> bool:
        return bool(self.family.gpu_set & gpu_set)

    def kill(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class Pool:
    def __init__(self, folder: ExecutorFolder) -> None:
        self.folder, self._path = folder, f"{folder.path}/workers"

    def gpu_set(self, gpus: Sequence[Gpu]) -> int:
        return sum(1 << self.folder.inventory.gpus.index(gpu) for gpu in gpus)

    def gpus(self, entry: WorkerEntry) -> list[Gpu]:
        if not (bits := entry.family.gpu_set):
            return []  # so that a host without GPUs is never asked for them
        return [gpu for bit, gpu in enumerate(self.folder.inventory.gpus) if bits >> bit & 1]

    def entries(self) -> list[WorkerEntry]:
        return list(map(WorkerEntry.named, os.listdir(self._path)))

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

    def move(self, entry: WorkerEntry, state: State) -> WorkerEntry | None:
        """Change a worker's state. None if another process changed it first."""
        return self._rename(entry, entry._replace(state=state))

    def claim(self, entry: WorkerEntry, task: int, stage: int) -> WorkerEntry | None:
        return self._rename(entry, entry._replace(state=State.BUSY, task=task, stage=stage))

    def _rename(self, entry: WorkerEntry, moved: WorkerEntry) -> WorkerEntry | None:
        try:
            os.rename(self._file(entry), self._file(moved))
        except FileNotFoundError:
            return None
        return moved

    def remove(self, entry: WorkerEntry) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file(entry))

    def listen(self, entry: WorkerEntry) -> socket.socket:
        return links.listen(self._file(entry))

    def connect(self, entry: WorkerEntry) -> Link[Sent, Received] | None:
        return links.connect(self._file(entry), lambda: entry.alive)

    def retire(self, entry: WorkerEntry) -> bool:
        """Ask an idle process to exit: a connection that brings nothing wakes it."""
        leaving = self.move(entry, State.LEAVING)
        link: Link[None, None] | None = self.connect(leaving) if leaving else None
        if link:
            link.close()
        return leaving is not None

    def retire_if_unused(self, entry: WorkerEntry, by_stage: int | None) -> bool:
        """A resident stays while a task uses it, and between the tasks of `by_stage`."""
        if entry.state is not State.RESIDENT:
            return self.retire(entry)
        with open(self._use_file(entry.family), "a+") as use:
            try:
                fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            last_stage = os.pread(use.fileno(), 20, 0).strip()
            return last_stage != str(by_stage).encode() and self.retire(entry)

    @contextlib.contextmanager
    def using_resident(self, family: Family, stage: int) -> Iterator[None]:
        descriptor = os.open(self._use_file(family), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.write(descriptor, b"%20d" % stage)
            yield
        finally:
            os.close(descriptor)

    def _use_file(self, family: Family) -> str:
        return f"{self.folder.path}/resident-{family.gpu_set:x}-{family.daemon}.use"

    def _file(self, entry: WorkerEntry) -> str:
        return f"{self._path}/{entry.name}"
