"""What a front and a worker say to each other."""

import enum
import struct
import traceback
from typing import NamedTuple

from spark_gpu_bind.links import Link
from spark_gpu_bind.spark.daemon_internals import framed

PYTHON_EXCEPTION_THROWN = struct.pack("!i", -2)


class Handoff(NamedTuple):
    """It comes with Spark's socket, and with a lifeline: Spark cancels by killing the front."""

    task: int
    stage: int
    broadcasts: dict[int, str]
    replay: bytes


class Status(enum.Enum):
    """A worker answers STARTED, and later one of the others, whose values are exit codes."""

    STARTED = -1  # until the front reads this, the task is untouched and may go to another worker
    FINISHED = 0
    FAILED = 1
    CUT_SHORT = 2  # it left input unread


ToWorker = Link[Handoff, Status]
ToFront = Link[Status, Handoff]


def refusal(error: BaseException) -> bytes:
    """Bytes that make Spark fail the task with this error."""
    text = "".join(traceback.format_exception_only(error))
    return PYTHON_EXCEPTION_THROWN + framed(text.encode(errors="replace"))
