"""One writer at a time in a folder, on any store whose listings show what was written before.

A writer creates a claim, a file with a name of its own, and then lists the folder. If it sees
another's claim it withdraws its own and tries again. Of two at once, one must see the other.

The holder keeps writing the time into its claim. So a claim that changes is a live writer's, and
one that stays the same lapses, without any need for the hosts' clocks to agree.
"""

import contextlib
import hashlib
import os
import random
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from spark_gpu_bind import logs, processes
from spark_gpu_bind.storage.systems import FileSystem

log = logs.logger(__name__)
RENEWAL_SECONDS, LAPSE_SECONDS = 3.0, 30.0
_CLOCK_ERROR_SECONDS = 900  # a claim that is older by this host's clock need not be watched
_PREFIX = ".spark-gpu-bind-saving"
CLAIM = re.compile(re.escape(_PREFIX) + r"-(?P<host>\w+)-(?P<pid>\d+)-(?P<start>\w+)-(?P<id>\w+)")
_TIME = re.compile(rb"\d+\.\d+")  # unless it is half written
_held: set[str] = set()  # this process's claims that are in use


@contextlib.contextmanager
def claimed(
    system: FileSystem, path: str, if_in_use: Callable[[], None] = lambda: None, job: str = ""
) -> Iterator[None]:
    """Wait until no other thread, process or host is writing in the folder, and keep them out.

    Args:
        system: The folder's file system.
        path: The folder.
        if_in_use: Called on seeing that the holder is alive. It may raise, to end the wait.
        job: Letters and digits. An earlier claim of the same job is taken over at once.
    """
    pid, pause, rivals = os.getpid(), 0.01, _Rivals(system, path, if_in_use, job)
    while True:
        own = f"{_PREFIX}-{_host()}-{pid}-{processes.start_time(pid)}-{job}_{uuid.uuid4().hex[:12]}"
        _held.add(own)
        try:
            system.write(f"{path}/{own}", b"")  # which even a full disk has room for
            if not (holders := rivals.standing(own)):
                with _renewing(system, f"{path}/{own}"):
                    yield
                return
        finally:
            _held.discard(own)
            with contextlib.suppress(Exception):  # it lapses, and must not hide the outcome
                system.delete(f"{path}/{own}")
        log.debug("Waiting to write in %s, which is claimed by %s", path, holders)
        time.sleep(random.SystemRandom().uniform(0, pause))  # seeded programs must differ too
        pause = min(2 * pause, 2)


class _Rivals:
    """What one waiting writer has seen of the others' claims."""

    def __init__(
        self, system: FileSystem, path: str, if_in_use: Callable[[], None], job: str
    ) -> None:
        self._system, self._path, self._if_in_use, self._job = system, path, if_in_use, job
        self._seen: dict[str, tuple[bytes, float]] = {}  # what each holds, and since when

    def standing(self, own: str) -> list[str]:
        """The claims that remain once the dead ones are deleted."""
        standing = []
        for claim in filter(None, map(CLAIM.fullmatch, self._system.names(self._path))):
            if claim.string == own:
                continue
            if self._has_ended(claim) or self._has_lapsed(claim.string):
                self._system.delete(f"{self._path}/{claim.string}")
            else:
                standing.append(claim.string)
        return standing

    def _has_ended(self, claim: re.Match[str]) -> bool:
        if self._job and claim["id"].startswith(f"{self._job}_"):
            return True
        if claim["host"] != _host():
            return False
        if (pid := int(claim["pid"])) == os.getpid() and claim.string not in _held:
            return True  # the store was down when it ended
        return str(processes.start_time(pid)) != claim["start"]

    def _has_lapsed(self, name: str) -> bool:
        written, now = self._system.read(f"{self._path}/{name}") or b"", time.monotonic()
        before, since = self._seen.setdefault(name, (written, now))
        if written and written != before:
            self._seen[name] = (written, now)
            self._if_in_use()
            return False
        age = time.time() - float(written) if _TIME.fullmatch(written) else 0
        return now - since > LAPSE_SECONDS or age > _CLOCK_ERROR_SECONDS


@contextlib.contextmanager
def _renewing(system: FileSystem, claim: str) -> Iterator[None]:
    def renew() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # the store may be back for the next
                system.write(claim, b"%.3f" % time.time())

    ended, renewer = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()


def _host() -> str:
    return hashlib.sha256(processes.pid_space().encode()).hexdigest()[:12]
