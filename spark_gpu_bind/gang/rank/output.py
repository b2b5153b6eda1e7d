"""Copy what a rank prints and logs to a listener, line by line."""

import codecs
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from spark_gpu_bind import patches

MAX_LINE_CHARACTERS = 10_000
_STREAMS = ("stdout", "stderr")


def _as_a_terminal_shows(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2][:MAX_LINE_CHARACTERS]


class _Lines:
    """Cuts one stream's text into lines."""

    def __init__(self, listener: Callable[[str], None]) -> None:
        self._listener, self._partial = listener, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._adding = threading.RLock()

    @property
    def unfinished(self) -> str:
        return self._partial.rstrip("\r")

    def add(self, data: str | bytes) -> None:
        with self._adding:
            text = data if isinstance(data, str) else self._decoder.decode(bytes(data))
            *lines, rest = (self._partial + text).split("\n")
            self._partial = _as_a_terminal_shows(rest) + "\r" * rest.endswith("\r")
            for line in lines:
                self._listener(_as_a_terminal_shows(line))


_lines: dict[str, _Lines] = {}  # by stream, while a rank runs
os.register_at_fork(after_in_child=_lines.clear)


class _Tee:
    """A text stream, or its buffer. It outlives the task, since logging handlers keep it."""

    def __init__(self, stream: IO[Any], name: str) -> None:
        self._stream, self._name = stream, name
        if buffer := getattr(stream, "buffer", None):
            self.buffer = _Tee(buffer, name)

    def write(self, data: str | bytes) -> int:
        written = self._stream.write(data)
        if lines := _lines.get(self._name):
            lines.add(data)
        return written

    def writelines(self, lines: Iterable[str | bytes]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def unfinished_lines() -> list[str]:
    return [lines.unfinished for lines in list(_lines.values()) if lines.unfinished]


def finish_lines() -> None:
    """Pass on what has been written without a newline."""
    for name in _STREAMS:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the rank may replace it
            getattr(sys, name).flush()
    for lines in _lines.values():
        if lines.unfinished:
            lines.add("\n")


@contextlib.contextmanager
def copied_to(listener: Callable[[str], None]) -> Iterator[None]:
    originals = {name: getattr(sys, name) for name in _STREAMS}
    for name, stream in originals.items():
        _tee_handlers_of([stream, getattr(sys, f"__{name}__")], name)
        _lines[name] = _Lines(listener)
        patches.install(f"sys.{name}", sys, _Tee(stream, name))
    try:
        yield
    finally:
        finish_lines()
        _lines.clear()
        vars(sys).update(originals)


def _tee_handlers_of(streams: list[IO[str]], name: str) -> None:
    """Those that a module set up when it was imported."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if (stream := vars(handler).get("stream")) is not None and stream in streams:
                handler.stream = _Tee(stream, name)
