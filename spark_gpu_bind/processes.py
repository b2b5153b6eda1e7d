"""Facts about Linux processes, and ways to tie one process's life to another's."""

import contextlib
import fcntl
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE_ROOT = str(Path(__file__).resolve().parent.parent)


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on; empty if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            return file.read().rpartition(")")[2].split()
    except OSError:
        return []


def start_time(pid: int) -> int | None:
    """With the pid, this names one process for good. None once it has let go of its files."""
    stat = _stat(pid)
    if not stat or (stat[0] in "ZX" and int(stat[17]) <= 1):
        return None
    return int(stat[19])


def lineage(pid: int) -> Iterator[int]:
    """The process, then its ancestors."""
    while pid > 0 and (stat := _stat(pid)):
        yield pid
        pid = int(stat[1])


def command_line(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").rstrip("\0").split("\0")
    except OSError:
        return []


def rename(name: str) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def pid_space() -> str:
    """Equal for two processes exactly when a pid means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def lifeline() -> int:
    """The read end of a pipe whose only writer is this process: forks do not keep it open."""
    read_end, write_end = os.pipe()
    held = [write_end]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)
    return read_end


def arm_lifeline(read_end: int, victim: int) -> None:
    """Have the kernel kill `victim` (a pid, or minus a group) when the pipe's writers are gone.

    No thread takes part, so it works on a process that is stuck in native code.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, victim)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(read_end, 1)
    except BlockingIOError:
        return
    os.kill(victim, signal.SIGKILL)  # the writers left before the line was armed


def disarm_lifeline(read_end: int) -> None:
    fcntl.fcntl(read_end, fcntl.F_SETFL, 0)


def helper_command(module: str, *arguments: str) -> list[str]:
    """Run `module.main(*arguments)` with this process's import path and no start-up hooks."""
    path = os.pathsep.join([*filter(None, sys.path), PACKAGE_ROOT])
    program = (
        f"import sys; sys.path[:] = sys.argv[1].split({os.pathsep!r}); "
        f"import {module} as helper; helper.main(*sys.argv[2:])"
    )
    return [sys.executable, "-S", "-c", program, path, *arguments]
