"""The streams that a bound worker gives to Spark's own worker code."""

import contextlib
import io
import socket
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

from spark_gpu_bind.executor.protocol import handoff
from spark_gpu_bind.spark.daemon_internals import framed

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def without_delay(spark: socket.socket) -> None:
    """Send at once what is written, and acknowledge at once what has arrived.

    Each side holds a small write back until its last one is acknowledged, which Linux puts off for
    40 ms. The kernel soon forgets the second setting, so call this before each read.
    """
    with contextlib.suppress(OSError):  # a Unix socket has neither the options nor the delay
        spark.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        spark.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


class Replay(io.RawIOBase):
    """The bytes that the front has read, and then the socket."""

    def __init__(self, already_read: bytes, spark: socket.socket) -> None:
        self._already_read, self._spark = io.BytesIO(already_read), spark

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._spark.fileno()

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if size := self._already_read.readinto(buffer):
            return size
        without_delay(self._spark)
        return self._spark.recv_into(buffer)


class ExplainingWriter:
    """Adds `explain(traceback)` to a task's error on its way to Spark."""

    def __init__(self, stream: IO[bytes], explain: Callable[[str], str]) -> None:
        self._stream, self._explain = stream, explain
        self._report: list[bytes] | None = None

    def write(self, data: bytes) -> int:
        if self._report is None:
            marker = isinstance(data, bytes) and data == handoff.PYTHON_EXCEPTION_THROWN
            if marker and sys.exception() is not None:
                self._report = []
            return self._stream.write(data)
        self._report.append(data)
        if len(self._report) == 2:  # its length, then its text
            text, self._report = self._report[1], None
            added = self._explain(text.decode(errors="replace"))
            self._stream.write(framed(text + added.encode(errors="replace")))
        return len(data)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
