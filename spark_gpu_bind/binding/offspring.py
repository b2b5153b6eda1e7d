"""The processes that one model has started, at any depth, so that they can end with it.

They are known by a mark that they inherit. So it does not matter if they leave their session, lose
their parent or get another environment, and what other code started is never taken for them.
"""

import contextlib
import functools
import itertools
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator

from spark_gpu_bind import processes
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.helpers import Helper

_MODELS = 1 << 24  # marks for each process
_WAIT_SECONDS = 10.0  # for a killed process to give back its memory
_numbers = itertools.count()
_watchers: list[Helper[None]] = []


class Offspring:
    def __init__(self) -> None:
        self._mark = _watched_marks(os.getpid())[next(_numbers) % _MODELS]

    def claim(self) -> None:
        """What this process starts from now on belongs here, until `processes.set_mark()`."""
        if not processes.set_mark(self._mark):
            raise SettingError(
                "The processes that a model starts could not be ended with it, since this executor "
                "has hard limits on RLIMIT_LOCKS, RLIMIT_RSS and RLIMIT_RTTIME. Lift one of them "
                "for Spark's user, as with `ulimit -Hx unlimited`. Linux ignores the first two."
            )

    def end(self) -> None:
        _kill(range(self._mark, self._mark + 1))


@functools.cache
def _watched_marks(pid: int) -> range:
    """This process's own, with a watcher that outlives it, however it dies."""
    first = processes.LEAST_MARK + secrets.randbits(37) * _MODELS
    marks = range(first, first + _MODELS)
    _watchers.append(Helper(functools.partial(_watch, marks), tie="nothing"))
    return marks


def _watch(marks: range) -> Iterator[None]:
    os.setsid()  # or the daemon's end would kill it first
    sys.stdin.buffer.read()
    _kill(marks)
    yield from ()


def _kill(marks: range) -> None:
    deadline, killed = time.monotonic() + _WAIT_SECONDS, set[int]()
    while time.monotonic() < deadline:  # again, since one may have forked meanwhile
        others = set(processes.all_pids()) - {os.getpid()}
        marked = [pid for pid in others if processes.mark(pid) in marks]
        if not (living := list(filter(processes.start_time, marked))):
            break
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed.update(living)
        time.sleep(0.01)
    for pid in killed:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
