"""The one way to start a helper process, and have it die with its parent.

parent                                          helper
  |  the link: its work, then any requests        |
  | --------------------------------------------> |
  |  each answer, or the error                    |
  | <-------------------------------------------- |
  |  stdin: the lifeline, which carries nothing   |
"""

import contextlib
import math
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, Self, TypeVar

from spark_gpu_bind import processes
from spark_gpu_bind.links import Link

T = TypeVar("T")
Tie = Literal["helper", "group", "nothing"]
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[1].split({os.pathsep!r}); "
    f"from {__name__} import serve; serve(int(sys.argv[2]))"
)
_parent: Link[object, object]  # in a helper


class HelperError(Exception):
    """A helper raised, died or gave no answer in time. Callers add the remedy."""


class _Start(NamedTuple):
    work: Callable[[], Iterator[object]]
    tie: Tie


class _Failure(NamedTuple):
    text: str


class Helper(Generic[T]):
    """Runs `work()`, a generator of answers, in a new interpreter with this one's import path.

    `work` is pickled by name: give a module's function, or a `functools.partial` of one. It may
    read `requests`, and yield an answer to each. `environment` is added to this process's.
    Closing the helper kills it, and so does this process's death. `tie` can have either kill this
    process's group instead, or nothing. Only a helper `for_user_code` runs Python's start-up
    hooks, and prints without a buffer. It inherits only `descriptors`.
    """

    def __init__(
        self,
        work: Callable[[], Iterator[T]],
        environment: Mapping[str, str] | None = None,
        *,
        tie: Tie = "helper",
        for_user_code: bool = False,
        descriptors: Sequence[int] = (),
    ) -> None:
        path = os.pathsep.join([*filter(None, sys.path), processes.PACKAGE_ROOT])
        python = [sys.executable, "-u" if for_user_code else "-S"]
        self._tie, self._lifeline = tie, processes.Lifeline()
        ours, theirs = socket.socketpair()
        with theirs, open(self._lifeline.read_end, "rb") as line:
            self.process = process = subprocess.Popen(
                [*python, "-c", _PROGRAM, path, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *descriptors],
                stdin=line,
                stdout=2,  # libraries print, and this process's own output may be read as data
                env={**os.environ, **(environment or {})},
            )
        processes.set_mark(pid=process.pid)  # it is ours, even if a model is at work here
        self._link: Link[object, T | _Failure] = Link(ours, lambda: process.poll() is None)
        with contextlib.suppress(EOFError):  # `answer` reports its death
            self._link.send(_Start(work, tie))

    def ask(self, request: object, descriptors: Sequence[int] = ()) -> T:
        """Send the work one of its `requests`, and return the next answer. Raises HelperError."""
        with contextlib.suppress(EOFError):
            self._link.send(request, descriptors)
        return self.answer()

    def answer(self, seconds: float = math.inf) -> T:
        """The next value that the work yields. Raises HelperError."""
        try:
            message = self._link.receive(seconds)
        except TimeoutError:
            raise HelperError(f"it gave no answer in {seconds:g} s") from None
        except EOFError:
            raise HelperError(f"its process ended with status {self.process.wait()}") from None
        if isinstance(message, _Failure):
            raise HelperError(message.text)
        return message

    def close(self) -> None:
        self._lifeline.cut()
        if self._tie != "nothing":
            self.process.kill()
            self.process.wait()
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def ask(
    work: Callable[[], Iterator[T]],
    environment: Mapping[str, str] | None = None,
    seconds: float = math.inf,
) -> T:
    """The first answer of a helper, which then ends. Raises HelperError."""
    with Helper(work, environment) as helper:
        return helper.answer(seconds)


def requests(kind: type[T]) -> Iterator[tuple[T, list[int]]]:
    """For a helper's work: what its parent gives to `Helper.ask`, with descriptors to close."""
    while True:
        try:
            request, descriptors = _parent.receive_with_descriptors()
        except EOFError:
            return
        if not isinstance(request, kind):
            raise TypeError(f"it was sent a {type(request).__name__}, not a {kind.__name__}")
        yield request, descriptors


def serve(descriptor: int) -> None:
    """The helper's side."""
    global _parent
    os.set_inheritable(descriptor, False)
    _parent = Link(socket.socket(fileno=descriptor))
    try:
        (work, tie), _ = next(requests(_Start))
        if tie != "nothing":
            processes.arm_lifeline(0, -os.getpgrp() if tie == "group" else os.getpid())
        for message in work():
            _parent.send(message)
    except Exception as error:
        _parent.send(_Failure(str(error) or repr(error)))
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)  # libraries' threads may still be running
