"""The life of the resident: the process that serves all tasks of one set of GPUs, its guests.

    worker --starts--> keeper --starts--> resident, bound like a worker
       |                 | outlives that worker, ends with the JVM, and notes why the other ended
       +------------ any worker connects, through the pool's private folder ------------->

Each guest locks one byte of a file, its ticket. The resident writes there whose work it is doing.
So the keeper can end work that nobody waits for, even if it holds the resident's Python lock.

A resident that starts early imports what one model would. It is unclaimed until a guest comes, and
a guest whose model would begin otherwise replaces it.
"""

import contextlib
import faulthandler
import fcntl
import functools
import itertools
import os
import pickle
import pkgutil
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from spark_gpu_bind import logs, processes, settings
from spark_gpu_bind.binding import assignment, cache, memory_share
from spark_gpu_bind.binding.isolate import isolate
from spark_gpu_bind.binding.offspring import Offspring
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.executor import early_imports
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.registry import Family, Pool, State, WorkerEntry
from spark_gpu_bind.helpers import Helper
from spark_gpu_bind.links import Link, Received, Sent

NAME = "python-model"  # as top and ps show it
_ABANDONED_SECONDS = 5.0  # for work to return, once nobody waits for it
_WANTED_SECONDS = 3.0  # from its start, if others wait for the GPU: Spark takes 2 to 4 s to cancel
_STOP_SECONDS = 0.5
_POLL_SECONDS, _NOTE_SECONDS, _RECORD_BYTES = 0.1, 5.0, 1 << 14
_starting = threading.Lock()  # a file lock does not exclude this process's own threads
log = logs.logger(__name__)


class ResidentContext:
    """What the resident's server is given."""

    def __init__(self, pool: Pool, entry: WorkerEntry, listener: socket.socket) -> None:
        self.listener, self._pool, self._entry = listener, pool, entry
        self._turns = itertools.count()

    def is_retired(self) -> bool:
        return self._pool.in_state_since(self._entry) is None

    @contextlib.contextmanager
    def working_for(self, tickets: Iterable[int]) -> Iterator[None]:
        file, record = _tickets(self._entry.family), [next(self._turns), *set(tickets)]
        os.pwrite(file, " ".join(map(str, record)).encode() + b"\n", 0)
        try:
            yield
        finally:
            os.pwrite(file, b"\n", 0)


@dataclass(frozen=True)
class Resident:
    """`server` names, as "module:function", what is called with the ResidentContext."""

    gpus: list[Gpu]
    addresses: list[str]
    server: str
    imports: tuple[early_imports.Import, ...] = ()  # with which the guest's model begins

    def connect(self) -> tuple[WorkerEntry, Link[Sent, Received] | None]:
        """Starts the process if there is none, or raises HelperError. No link if it just left."""
        with self._found(pool := Pool(executor_folder())) as found:
            entry = found if found and self._claim(pool, found) else self._start(self._family(pool))
        link: Link[Sent, Received] | None = pool.connect(entry)
        if link is None:
            pool.remove(entry)  # a killed process closes its socket before it is seen to be dead
        return entry, link

    def start_early(self) -> None:
        """Unless there is one. It does not wait for the imports."""
        with self._found(pool := Pool(executor_folder())) as found:
            if not found:
                self._start(self._family(pool), early_path=set(sys.path))

    @contextlib.contextmanager
    def _found(self, pool: Pool) -> Iterator[WorkerEntry | None]:
        """Meanwhile, nobody else starts or claims one."""
        family = self._family(pool)
        with _starting, pool.folder.locked(f"resident-{family.gpu_set:x}"):
            yield next((entry for entry in pool.living() if entry.is_resident_for(family)), None)

    def _claim(self, pool: Pool, entry: WorkerEntry) -> bool:
        """False if it has been ended, for importing what this guest's model might not."""
        try:
            path, imports = pickle.loads(_unclaimed(entry).read_bytes())
        except FileNotFoundError:
            return True
        fits: bool = path == set(sys.path) and imports == self.imports[: len(imports)]
        if not fits:
            log.debug("The resident %s ends: it started early for another model.", entry.pid)
            entry.kill()
            pool.remove(entry)
        _unclaimed(entry).unlink(missing_ok=True)
        return fits

    @contextlib.contextmanager
    def visit(self, stage: int) -> Iterator[int]:
        """Gives a ticket. Meanwhile, no other task has the process end for its memory."""
        ticket, pool = 1 + secrets.randbits(40), Pool(executor_folder())
        file = _tickets(family := self._family(pool))
        with pool.using_resident(family, stage):
            fcntl.lockf(file, fcntl.LOCK_EX, 1, ticket)
            try:
                yield ticket
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, ticket)

    def cause_of_death(self, entry: WorkerEntry) -> str:
        """Empty if it was ended for another guest's abandoned work: then ask again."""
        note = _note(entry).with_suffix(".ended")
        processes.wait_until(note.exists, _NOTE_SECONDS)
        return note.read_text(errors="replace") if note.exists() else "See the executor's stderr."

    def __str__(self) -> str:
        return ", ".join(map(str, self.gpus)) or "the CPU"

    def _family(self, pool: Pool) -> Family:
        return Family(pool.gpu_set(self.gpus), os.getpgrp())

    def _start(self, family: Family, early_path: set[str] | None = None) -> WorkerEntry:
        keep = functools.partial(self._keep, processes.enclosing_jvm(), family, early_path)
        with Helper(keep, hiding_variables(), tie="nothing") as keeper:
            entry = keeper.answer()
        log.debug("Process %s starts, as the resident of %s.", entry.pid, self)
        return entry

    def _keep(self, jvm: int, family: Family, early_path: set[str] | None) -> Iterator[WorkerEntry]:
        jvm_start, pool = processes.start_time(jvm), Pool(executor_folder())
        os.pwrite(file := _tickets(family), b"\n", 0)
        serve = functools.partial(self._serve, family, early_path)
        with Helper(serve, for_user_code=True) as resident:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the resident gets it too, and ends first
            yield (entry := resident.answer())
            last_work, started, awaited = list[bytes](), 0.0, 0.0
            while (status := resident.process.poll()) is None:
                if processes.start_time(jvm) != jvm_start:
                    return _stop(resident.process, settings.load().wait_seconds)
                now = time.monotonic()
                work = os.pread(file, _RECORD_BYTES, 0).partition(b"\n")[0].split()
                is_unclaimed = early_path and _unclaimed(entry).exists()
                if is_unclaimed and pool.in_state_since(entry) is None:  # it has nothing to save
                    _stop(resident.process, _STOP_SECONDS)
                    break
                if not work or work != last_work or is_unclaimed:
                    last_work, started, awaited = work, now, now
                elif any(_is_held(file, int(ticket)) for ticket in work[1:]):
                    awaited = now
                elif now - awaited > _ABANDONED_SECONDS or (
                    now - started > _WANTED_SECONDS
                    and (_is_held(file, 0) or pool.in_state_since(entry) is None)
                ):
                    _stop(resident.process, _STOP_SECONDS)
                    break
                time.sleep(_POLL_SECONDS)
        log.debug("The resident %s ends, with status %s.", entry.pid, status)
        with contextlib.suppress(FileNotFoundError):  # Spark has removed the executor's folder
            _unclaimed(entry).unlink(missing_ok=True)
            if status == 0:
                return _note(entry).unlink()
            with open(_note(entry), "a" if status else "w") as note:
                note.write(_in_words(status) if status else "")
            _note(entry).rename(_note(entry).with_suffix(".ended"))

    def _serve(self, family: Family, early_path: set[str] | None) -> Iterator[WorkerEntry]:
        processes.rename(NAME)
        memory_share.lift_inherited()
        assignment.publish(isolate(self.gpus, self.addresses, settings.load()))
        pool, entry = Pool(executor_folder()), WorkerEntry.of_this_process(family, State.RESIDENT)
        if early_path:
            _unclaimed(entry).write_bytes(pickle.dumps((early_path, self.imports)))
        with open(_note(entry), "a") as note, pool.listen(entry) as listener:
            faulthandler.enable(note, all_threads=False)
            yield entry
            try:
                serve = pkgutil.resolve_name(self.server)
                context = ResidentContext(pool, entry, listener)
                if not early_path or self._has_imported(context):
                    serve(context)
            except Exception as error:
                print(f"{type(error).__name__}: {error}", file=note, flush=True)
                raise
            finally:
                pool.move(entry, State.LEAVING)
                cache.of_process.close_resources()

    def _has_imported(self, context: ResidentContext) -> bool:
        """After a failure a library is half imported, so a new process is to meet the error."""
        try:
            with context.working_for([0]):  # for any guest
                Offspring().claim()  # what an import starts ends with this process
                early_imports.perform(self.imports)
        except (Exception, SystemExit):
            log.debug("An early import fails.", exc_info=True)
            return False
        processes.set_mark()
        return True


@functools.cache
def _tickets(family: Family) -> int:
    """Never closed, since that would drop all of this process's locks on the file."""
    path = executor_folder().path / f"resident-{family.gpu_set:x}-{family.daemon}.tickets"
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _is_held(file: int, ticket: int) -> bool:
    """0 asks about all tickets."""
    os.lseek(file, ticket, os.SEEK_SET)
    try:
        os.lockf(file, os.F_TEST, 1 if ticket else 0)
    except (BlockingIOError, PermissionError):
        return True
    return False


def _stop(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _note(entry: WorkerEntry) -> Path:
    return executor_folder().path / f"resident-{entry.pid}-{entry.start_time}"


def _unclaimed(entry: WorkerEntry) -> Path:
    return _note(entry).with_suffix(".unclaimed")


def _in_words(status: int) -> str:
    if status == -signal.SIGKILL:
        return "It was killed, which most often means that the host or container ran out of memory."
    if status < 0:
        return f"It got signal {-status} ({signal.strsignal(-status)})."
    return f"Its exit status was {status}."
