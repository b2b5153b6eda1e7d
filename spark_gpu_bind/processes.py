"""Facts about Linux processes, and ways to tie one process's life to another's."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_CHILD_SUBREAPER = 36
PACKAGE_ROOT = str(Path(__file__).resolve().parent.parent)
LEAST_MARK = 1 << 62
# A mark is kept as a limit that restrains nothing. The first is RLIMIT_LOCKS, which gVisor lacks.
_UNUSED_LIMITS = (10, resource.RLIMIT_RSS, resource.RLIMIT_RTTIME)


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


def wait_until(is_done: Callable[[], object], seconds: float, period: float = 0.005) -> None:
    """For what another process does. The caller goes on after `seconds` in any case."""
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(period)


def lineage(pid: int) -> Iterator[int]:
    """The process, then its ancestors."""
    while pid > 0 and (stat := _stat(pid)):
        yield pid
        pid = int(stat[1])


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def others_in_group() -> list[int]:
    """The living processes that share this one's group."""
    group = [str(os.getpgrp())]
    members = (pid for pid in all_pids() if pid != os.getpid() and _stat(pid)[2:3] == group)
    return list(filter(start_time, members))


def set_mark(mark: int = resource.RLIM_INFINITY, pid: int = 0) -> bool:
    """Give a process, by default this one, a number that its later descendants inherit, or none.

    Returns False if each limit that could hold it has a hard limit.
    """
    for limit in _UNUSED_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, limit, (mark, resource.RLIM_INFINITY))
            return True
    return False


def mark(pid: int) -> int:
    """0 if it has none."""
    with contextlib.suppress(OSError):
        values = (resource.prlimit(pid, limit)[0] for limit in _UNUSED_LIMITS)
        return next((value for value in values if LEAST_MARK <= value < 2 * LEAST_MARK - 1), 0)
    return 0


def command_line(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").rstrip("\0").split("\0")
    except OSError:
        return []


def program(pid: int) -> str:
    """The name that the process was started by, without its folder."""
    return os.path.basename((command_line(pid) or [""])[0])


def enclosing_jvm() -> int:
    """The nearest ancestor that is a JVM, or 0."""
    return next((pid for pid in lineage(os.getpid()) if program(pid) == "java"), 0)


def name(pid: int) -> str:
    """As `rename` left it."""
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""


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


def memory_file(name: str) -> int:
    """The descriptor of a new file that goes with its last holder. `name` is only for /proc."""
    # conda's Python lacks os.memfd_create. The flag is MFD_CLOEXEC.
    if (descriptor := int(_LIBC.memfd_create(name.encode(), 1))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Lifeline:
    """A pipe whose only writer is this process, so that it breaks when this process dies."""

    held: ClassVar[set["Lifeline"]] = set()

    def __init__(self) -> None:
        self.read_end, self.write_end = os.pipe()
        self.held.add(self)

    def cut(self) -> None:
        if self in self.held:
            self.held.remove(self)
            os.close(self.write_end)


def _cut_inherited_lifelines() -> None:
    for line in list(Lifeline.held):
        line.cut()


os.register_at_fork(after_in_child=_cut_inherited_lifelines)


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


def wait_for_ever() -> Iterator[None]:
    """The work of a helper that exists only to hold a lifeline."""
    yield
    while True:
        signal.pause()
