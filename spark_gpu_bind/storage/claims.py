"""One writer at a time in a folder, on any store whose listings show what was written before.

A writer creates a claim, a file with a name of its own, and then lists the folder. If it sees
another's claim it withdraws its own and tries again. Of two at once, one must see the other.

The holder keeps writing the time into its claim. So a claim that changes is a live writer's, and
one that stays the same lapses, without any need for the hosts' clocks to agree. The claim of a
process that is alive on this host never lapses.
"""

import contextlib
import hashlib
import math
import os
import random
import re
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spark_gpu_bind import logs, processes
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.systems import SmallFiles

log = logs.logger(__name__)
RENEWAL_SECONDS, LAPSE_SECONDS = 3.0, 30.0
_WARN_AFTER_SECONDS = 15
_PREFIX = ".spark-gpu-bind-saving"
CLAIM = re.compile(re.escape(_PREFIX) + r"-(?P<host>\w+)-(?P<pid>\d+)-(?P<start>\w+)-(?P<id>\w+)")
_held: set[str] = set()  # this process's claims that are in use


@dataclass(frozen=True)
class Claim:
    """Call it before each change. It raises ModelFileError if the claim is lost."""

    system: SmallFiles
    path: str

    def __call__(self) -> None:
        folder, _, name = self.path.rpartition("/")
        if name not in self.system.names(folder):
            raise ModelFileError(
                f"Another writer took over {folder} while this one was not responding, so this "
                "one has stopped. Check what the folder holds, and save again."
            )


@contextlib.contextmanager
def claimed(
    system: SmallFiles,
    path: str,
    if_in_use: Callable[[], None] = lambda: None,
    job: str = "",
    lapse: float = LAPSE_SECONDS,
) -> Iterator[Claim]:
    """Wait until no other thread, process or host is writing in the folder, and keep them out.

    Args:
        system: The folder's file system.
        path: The folder.
        if_in_use: Called on seeing that the holder is alive. It may raise, to end the wait.
        job: Letters and digits. An earlier claim of the same job is taken over at once.
        lapse: For how many seconds another host's claim must stay the same to be deleted.
    """
    pid, pause, rivals = os.getpid(), 0.01, _Rivals(system, path, if_in_use, job, lapse)
    warn_at = time.monotonic() + _WARN_AFTER_SECONDS
    while True:
        own = f"{_PREFIX}-{_host()}-{pid}-{processes.start_time(pid)}-{job}_{uuid.uuid4().hex[:12]}"
        _held.add(own)
        try:
            system.write(f"{path}/{own}", b"")  # which even a full disk has room for
            if not (holders := rivals.standing(own)):
                with _renewing(claim := Claim(system, f"{path}/{own}")):
                    yield claim
                return
        finally:
            _held.discard(own)
            with contextlib.suppress(Exception):  # it lapses, and must not hide the outcome
                system.delete(f"{path}/{own}")
        log.debug("Waiting to write in %s, which is claimed by %s", path, holders)
        if time.monotonic() > warn_at:
            warn_at = math.inf
            warnings.warn(
                f"Waiting for another writer in {path}. If it hangs, end it. If it has ended, "
                f"delete {' and '.join(holders)} there.",
                stacklevel=2,
            )
        time.sleep(random.SystemRandom().uniform(0, pause))  # seeded programs must differ too
        pause = min(2 * pause, 2)


class _Rivals:
    """What one waiting writer has seen of the others' claims."""

    def __init__(
        self, system: SmallFiles, path: str, if_in_use: Callable[[], None], job: str, lapse: float
    ) -> None:
        self._system, self._path, self._if_in_use, self._job = system, path, if_in_use, job
        self._lapse = lapse
        self._seen: dict[str, tuple[bytes, float]] = {}  # what each holds, and since when

    def standing(self, own: str) -> list[str]:
        """The claims that remain once the dead ones are deleted."""
        standing = []
        for claim in filter(None, map(CLAIM.fullmatch, self._system.names(self._path))):
            if claim.string == own:
                continue
            if self._has_ended(claim) or self._has_lapsed(claim, own):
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

    def _has_lapsed(self, claim: re.Match[str], own: str) -> bool:
        name = claim.string
        written, now = self._system.read(f"{self._path}/{name}") or b"", time.monotonic()
        before, since = self._seen.setdefault(name, (written, now))
        if written and written != before:
            self._seen[name] = (written, now)
            self._if_in_use()
            return False
        if now - since <= LAPSE_SECONDS:
            return False
        if claim["host"] == _host() and processes.start_time(int(claim["pid"])) is not None:
            self._if_in_use()  # it is frozen, and may yet go on
            return False
        return now - since > self._lapse or self._age(name, own) > self._lapse

    def _age(self, name: str, own: str) -> float:
        """By the store's clock, so that nobody waits the whole time for a long dead writer."""
        then, now = (self._system.modified(f"{self._path}/{each}") for each in (name, own))
        return 0 if then is None or now is None else now - then


@contextlib.contextmanager
def _renewing(claim: Claim) -> Iterator[None]:
    def renew() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # the store may be back for the next
                claim()  # or else writing would bring a lost claim back
                claim.system.write(claim.path, b"%.3f" % time.time())

    ended, renewer = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()


def _host() -> str:
    return hashlib.sha256(processes.pid_space().encode()).hexdigest()[:12]
