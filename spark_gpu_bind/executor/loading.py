"""Which GPUs a model is being loaded on. The audit does not count that time as idle."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator

from spark_gpu_bind.executor.folder import ExecutorFolder


@contextlib.contextmanager
def loading_on(folder: ExecutorFolder, uuids: Iterable[str]) -> Iterator[None]:
    """Each process locks a byte of its own, which the kernel frees however it ends."""
    with contextlib.ExitStack() as files:
        for uuid in uuids:
            file = files.enter_context(open(_path(folder, uuid), "w"))
            fcntl.lockf(file, fcntl.LOCK_EX, 1, os.getpid())
        yield


def is_loading(folder: ExecutorFolder, uuid: str) -> bool:
    with open(_path(folder, uuid), "w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _path(folder: ExecutorFolder, uuid: str) -> str:
    return f"{folder.path}/loading-{uuid.replace('/', '-')}"  # a MIG instance's may have slashes
