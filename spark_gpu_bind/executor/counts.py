"""The file in which a scorer counts one partition: a double for each figure, and then its name.

jvm/parts/counting/ makes the file, and reads it when the task ends. If the executor writes
metrics, it then leaves the file for the sampler, however the task has ended.
"""

import contextlib
import mmap
import operator
import struct
from typing import NamedTuple

from spark_gpu_bind.executor.folder import ExecutorFolder, scratch_folder

MOST_SCORERS = 100  # each is a new set of series for Prometheus to store
_FOR_SAMPLER = "scored"


class Figures(NamedTuple):
    """`ScoringCounts` describes them. Tally.java knows their order."""

    rows: float = 0
    errors: float = 0
    batches: float = 0
    prompt_tokens: float = 0
    answer_tokens: float = 0
    loading_seconds: float = 0
    reading_seconds: float = 0
    preparing_seconds: float = 0
    model_seconds: float = 0
    writing_seconds: float = 0
    # Of a model with calls in flight, for any task: the time in which it had some, that time
    # multiplied by their number, and by the number that would have filled it.
    engine_seconds: float = 0
    call_seconds: float = 0
    room_seconds: float = 0


_FORM = struct.Struct(f"{len(Figures._fields)}d")


def in_memory() -> "memoryview[float]":
    return memoryview(bytearray(_FORM.size)).cast("d")


def in_file(node: str, task: int) -> "memoryview[float]":
    """Raises OSError or ValueError if the JVM has made none, or this process may not open it."""
    with open(f"{scratch_folder()}/counts-{node}-{task}", "r+b", buffering=0) as file:
        return memoryview(mmap.mmap(file.fileno(), _FORM.size)).cast("d")


def leave_for_sampler(folder: ExecutorFolder) -> None:
    (folder.path / _FOR_SAMPLER).mkdir(exist_ok=True)


def add_finished(folder: ExecutorFolder, sums: dict[str, Figures]) -> None:
    """Adds the work of each attempt, by its scorer's name. The names that ran longest ago go."""
    for path in (folder.path / _FOR_SAMPLER).glob("*"):
        with contextlib.suppress(OSError, struct.error):
            data = path.read_bytes()
            path.unlink()
            name, more = data[_FORM.size :].decode(errors="replace"), _FORM.unpack_from(data)
            sums[name] = Figures(*map(operator.add, sums.pop(name, Figures()), more))
    for name in list(sums)[:-MOST_SCORERS]:
        del sums[name]
