"""The life of the process that holds shared models for one set of GPUs.

    worker --starts--> keeper --starts--> model process, bound like a worker
       |                 | outlives that worker, ends with the JVM, and notes why the other ended
       +------------ any worker connects, through the pool's private folder ------------->

inference/shared/ says what passes between them.
"""

import contextlib
import faulthandler
import functools
import os
import pkgutil
import signal
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from spark_gpu_bind import logs, processes, settings
from spark_gpu_bind.binding import assignment, memory_share
from spark_gpu_bind.binding.isolate import isolate
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.registry import LEAVING, MODEL, Pool, WorkerEntry
from spark_gpu_bind.helpers import Helper, HelperError

NAME = "python-model"  # as top and ps show it
_POLL_SECONDS, _NOTE_SECONDS = 0.2, 5.0
_starting = threading.Lock()  # a file lock does not exclude this process's own threads
log = logs.logger(__name__)


@dataclass(frozen=True)
class ModelProcess:
    """`server` names, as "module:function", what serves the process's listening socket."""

    gpus: list[Gpu]
    addresses: list[str]
    server: str

    def connect(self) -> tuple[WorkerEntry, socket.socket | None]:
        """Starts the process if there is none. The socket is None if it has just left."""
        folder = executor_folder()
        with contextlib.closing(Pool(folder)) as pool:
            # Workers of different daemons have different environments, as Connect's sessions do.
            gpu_set, daemon = pool.gpu_set(self.gpus), str(os.getpgrp())
            with _starting, folder.locked(f"model-{gpu_set}"):
                serving = (e for e in pool.living() if e.is_model_for(gpu_set, daemon))
                entry = next(serving, None) or self._start(gpu_set, daemon)
            return entry, pool.connect(entry)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile, no other task has the process end for its memory."""
        from pyspark import TaskContext  # here, or the model would wait for the keeper's import

        stage = context.stageId() if (context := TaskContext.get()) else -1
        with (
            contextlib.closing(Pool(executor_folder())) as pool,
            pool.using_model(pool.gpu_set(self.gpus), str(os.getpgrp()), stage),
        ):
            yield

    def death(self, entry: WorkerEntry) -> ScoringError:
        deadline, note = time.monotonic() + _NOTE_SECONDS, _note(entry).with_suffix(".ended")
        while not note.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
        return ScoringError(
            f"The shared model's process {entry.pid}, on {self}, ended during this task. Spark's "
            "retry starts a new one. "
            + (note.read_text(errors="replace") if note.exists() else "See the executor's stderr.")
        )

    def __str__(self) -> str:
        return ", ".join(map(str, self.gpus)) or "the CPU"

    def _start(self, gpu_set: str, daemon: str) -> WorkerEntry:
        keep = functools.partial(self._keep, processes.enclosing_jvm(), gpu_set, daemon)
        try:
            with Helper(keep, hiding_variables(), tie="nothing") as keeper:
                entry = keeper.answer()
        except HelperError as error:
            raise ScoringError(
                f"The shared model's process did not start: {error}. See the executor's stderr, "
                "and check the host's process and memory limits."
            ) from None
        log.debug("Process %s starts, to hold shared models on %s.", entry.pid, self)
        return entry

    def _keep(self, jvm: int, gpu_set: str, daemon: str) -> Iterator[WorkerEntry]:
        jvm_start = processes.start_time(jvm)
        with Helper(functools.partial(self._serve, gpu_set, daemon), for_user_code=True) as model:
            yield (entry := model.answer())
            while (status := model.process.poll()) is None:
                if processes.start_time(jvm) != jvm_start:
                    return
                time.sleep(_POLL_SECONDS)
        log.debug("The shared model's process %s ends, with status %d.", entry.pid, status)
        if not status:
            _note(entry).unlink()
            return
        with open(_note(entry), "a") as note:
            note.write(_in_words(status))
        _note(entry).rename(_note(entry).with_suffix(".ended"))

    def _serve(self, gpu_set: str, daemon: str) -> Iterator[WorkerEntry]:
        processes.rename(NAME)
        memory_share.lift_inherited()
        assignment.publish(isolate(self.gpus, self.addresses, settings.load()))
        pool, pid = Pool(executor_folder()), os.getpid()
        entry = WorkerEntry(gpu_set, daemon, str(pid), str(processes.start_time(pid)), MODEL)
        with open(_note(entry), "a") as note, pool.listen(entry) as listener:
            faulthandler.enable(note, all_threads=False)
            yield entry
            try:
                pkgutil.resolve_name(self.server)(listener)
            except Exception as error:
                print(f"{type(error).__name__}: {error}", file=note)
                raise
            finally:
                pool.move(entry, LEAVING)


def _note(entry: WorkerEntry) -> Path:
    return executor_folder().path / f"model-{entry.pid}-{entry.start_time}"


def _in_words(status: int) -> str:
    if status == -signal.SIGKILL:
        return "It was killed, which most often means that the host or container ran out of memory."
    if status < 0:
        return f"It got signal {-status} ({signal.strsignal(-status)})."
    return f"Its exit status was {status}."
