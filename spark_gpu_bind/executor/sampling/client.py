"""Start the executor's sampler, and ask it. Without an answer, callers go on knowing nothing."""

import functools
import os
import socket
from collections.abc import Iterator, Sequence

from spark_gpu_bind import links, logs, processes
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.sampling.records import Findings, Memory, Question, Usage
from spark_gpu_bind.helpers import Helper
from spark_gpu_bind.links import Link

NAME = "python-sampler"  # as top and ps show it
_ANSWER_SECONDS = 5.0  # NVML can hang on a failed card
_SOCKET = "sampler"
log = logs.logger(__name__)


def keep_running(folder: ExecutorFolder) -> None:
    """It does not wait for a new sampler: questions queue on its socket until it is ready."""
    with folder.locked("sampler"):
        try:
            if _connect(folder):
                return
        except BlockingIOError:  # alive, and stuck
            return
        (folder.path / _SOCKET).unlink(missing_ok=True)
        with links.listen(f"{folder.path}/{_SOCKET}") as listener:
            work = functools.partial(_sample, listener.fileno(), processes.enclosing_jvm())
            with Helper(work, hiding_variables(), tie="nothing", descriptors=[listener.fileno()]):
                log.debug("The sampler starts.")


def memory(folder: ExecutorFolder, gpus: Sequence[Gpu]) -> dict[Gpu, Memory]:
    found = _ask(folder, Question("memory", [gpu.uuid for gpu in gpus])).memories
    return {gpu: found[gpu.uuid] for gpu in gpus if gpu.uuid in found}


def check_health(folder: ExecutorFolder, gpus: Sequence[Gpu]) -> None:
    """Afterwards, `failed_gpus` knows of those that NVML reports as failed."""
    _ask(folder, Question("health", [gpu.uuid for gpu in gpus]))


def usage(folder: ExecutorFolder) -> Usage:
    return _ask(folder, Question("usage", [])).usage


def _ask(folder: ExecutorFolder, question: Question) -> Findings:
    try:
        if (sampler := _connect(folder)) is None:
            raise EOFError("it is not running")
        with sampler:
            sampler.send(question, seconds=_ANSWER_SECONDS)
            return sampler.receive(_ANSWER_SECONDS)
    except (OSError, EOFError) as error:
        log.warning("The sampler gives no answer about %s: %r", question.topic, error)
        return Findings({})


def _connect(folder: ExecutorFolder) -> Link[Question, Findings] | None:
    return links.connect(f"{folder.path}/{_SOCKET}", wait=False)


def _sample(listener: int, jvm: int) -> Iterator[None]:
    from spark_gpu_bind.executor.sampling import sampler  # fronts need not import pynvml

    os.setsid()  # it serves every daemon, and outlives them to remove its metrics
    processes.rename(NAME)
    sampler.serve(socket.socket(fileno=listener), jvm)
    yield from ()
