"""A rank's child processes end with its worker, however that dies, so that they free the GPU."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator

from spark_gpu_bind import processes

_KILL_OWN_GROUP_AT_END_OF_INPUT = "import os; os.read(0, 1); os.killpg(0, 9)"


@contextlib.contextmanager
def tied_to_this_process() -> Iterator[None]:
    """Processes started in the block join a group that a small watcher kills afterwards."""
    usual_group = os.getpgrp()
    if usual_group != os.getpid():
        os.setpgid(0, 0)
    try:
        _watcher()
        yield
    finally:
        if usual_group != os.getpid():
            os.setpgid(0, usual_group)  # where the daemon's end reaches an idle worker


@functools.cache
def _watcher() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-S", "-c", _KILL_OWN_GROUP_AT_END_OF_INPUT]
    with open(processes.lifeline(), "rb") as line:
        return subprocess.Popen(
            command, stdin=line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
