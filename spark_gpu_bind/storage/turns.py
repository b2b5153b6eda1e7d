"""One writer at a time in a folder, on any store whose listings show what was written before.

A writer creates a claim, an empty file with a name of its own, and then lists the folder. If it
sees another's claim it withdraws its own and tries again. Of two at once, one must see the other.
"""

import contextlib
import hashlib
import math
import os
import random
import re
import time
import uuid
import warnings
from collections.abc import Iterator

from spark_gpu_bind import logs, processes
from spark_gpu_bind.storage.locations import StoredFolder

log = logs.logger(__name__)
ABANDONED_SECONDS = 600  # a claim is then taken for that of a dead process
_PREFIX = ".spark-gpu-bind-saving"
CLAIM = re.compile(re.escape(_PREFIX) + r"-(?P<host>\w+)-(?P<pid>\d+)-(?P<start>\w+)-\w+")
_WARN_AFTER_SECONDS = 15
_held: set[str] = set()  # this process's claims that are in use


@contextlib.contextmanager
def turn_to_write(folder: StoredFolder) -> Iterator[None]:
    """Wait until no other thread, process or host is writing in the folder, and keep them out."""
    system, pid, pause = folder.system, os.getpid(), 0.01
    warn_at = time.monotonic() + _WARN_AFTER_SECONDS
    while True:
        own = f"{_PREFIX}-{_host()}-{pid}-{processes.start_time(pid)}-{uuid.uuid4().hex[:12]}"
        _held.add(own)
        try:
            system.write(f"{folder.path}/{own}", b"")
            others = [n for n in system.names(folder.path) if n != own and CLAIM.fullmatch(n)]
            if not (busy := [name for name in others if not _removed_if_dead(folder, name, own)]):
                yield
                return
        finally:
            _held.discard(own)
            with contextlib.suppress(Exception):  # it expires, and must not hide the outcome
                system.delete(f"{folder.path}/{own}")
        log.debug("Waiting to write in %s, which is claimed by %s", folder.path, busy)
        if time.monotonic() > warn_at:
            warn_at = math.inf
            warnings.warn(
                f"Waiting for another save to {folder.location}, for up to {ABANDONED_SECONDS} s. "
                f"If that save was killed, delete {busy[0]} there.",
                stacklevel=2,
            )
        time.sleep(random.SystemRandom().uniform(0, pause))  # seeded programs must differ too
        pause = min(2 * pause, 5)


def _host() -> str:
    return hashlib.sha256(processes.pid_space().encode()).hexdigest()[:12]


def _removed_if_dead(folder: StoredFolder, claim: str, own: str) -> bool:
    owner = CLAIM.fullmatch(claim)
    assert owner
    pid = int(owner["pid"])
    then, now = (folder.system.modified(f"{folder.path}/{name}") for name in (claim, own))
    dead = then is not None and now is not None and now - then > ABANDONED_SECONDS
    if owner["host"] == _host():
        dead |= str(processes.start_time(pid)) != owner["start"]
        dead |= pid == os.getpid() and claim not in _held  # the store was down when it ended
    if dead:
        folder.system.delete(f"{folder.path}/{claim}")
    return dead
