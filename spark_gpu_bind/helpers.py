"""The one way to start a helper process, talk to it, and have it die with its parent.

    parent                                   helper
      |  stdin: the function, its arguments    |
      | -------------------------------------> |  the same pipe is then the helper's lifeline
      |  stdout: each answer, or the error     |
      | <------------------------------------- |

Both ends are this package in one user's processes, so messages are pickled records.
"""

import contextlib
import os
import pickle
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, Self, TypeVar

from spark_gpu_bind import processes

T = TypeVar("T")
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[1].split({os.pathsep!r}); "
    f"from {__name__} import serve; serve()"
)


class HelperError(Exception):
    """A helper raised, died or gave no answer in time. Callers add the remedy."""


class _Failure(NamedTuple):
    text: str


class Helper(Generic[T]):
    """Runs `work()`, a generator of answers, in a new interpreter with this one's import path.

    `work` is pickled by name: give a module's function, or a `functools.partial` of one.
    `environment` is added to this process's. Leaving the `with` block kills the helper, and so
    does this process's death. `tie` can have either kill this process's group instead, or nothing.
    Only a helper `for_user_code` runs Python's start-up hooks, and prints without a buffer. It
    inherits only `descriptors`.
    """

    def __init__(
        self,
        work: Callable[[], Iterator[T]],
        environment: Mapping[str, str] | None = None,
        *,
        tie: Literal["helper", "group", "nothing"] = "helper",
        for_user_code: bool = False,
        descriptors: Sequence[int] = (),
    ) -> None:
        request, self._tie = pickle.dumps((work, tie)), tie
        path = os.pathsep.join([*filter(None, sys.path), processes.PACKAGE_ROOT])
        self._lifeline = processes.Lifeline()
        with open(self._lifeline.read_end, "rb") as line:
            self.process = subprocess.Popen(
                [sys.executable, "-u" if for_user_code else "-S", "-c", _PROGRAM, path],
                pass_fds=descriptors,
                stdin=line,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, **(environment or {})},
            )
        processes.set_mark(pid=self.process.pid)  # it is ours, even if a model is at work here
        with (
            contextlib.suppress(BrokenPipeError),  # `answer` reports its death
            open(self._lifeline.write_end, "wb", closefd=False) as requests,
        ):
            requests.write(request)

    def answer(self, seconds: float | None = None) -> T:
        """The next value that the work yields. Raises HelperError."""
        assert self.process.stdout
        poller = select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        if not poller.poll(None if seconds is None else seconds * 1000):
            raise HelperError(f"it gave no answer in {seconds:g} s")
        if not (size := int.from_bytes(self._read(8))):
            raise HelperError(f"its process ended with status {self.process.wait()}")
        message: T | _Failure = pickle.loads(self._read(size))
        if isinstance(message, _Failure):
            raise HelperError(message.text)
        return message

    def _read(self, size: int) -> bytearray:
        assert self.process.stdout
        data = bytearray()
        while len(data) < size and (more := self.process.stdout.read(size - len(data))):
            data += more
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lifeline.cut()
        if self._tie == "nothing":
            assert self.process.stdout
            self.process.stdout.close()
            return
        with self.process:
            self.process.kill()


def ask(
    work: Callable[[], Iterator[T]],
    environment: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> T:
    """The first answer of a helper, which then ends. Raises HelperError."""
    with Helper(work, environment) as helper:
        return helper.answer(seconds)


def serve() -> None:
    """The helper's side."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print

    def send(message: object) -> None:
        data = pickle.dumps(message)
        answers.write(len(data).to_bytes(8) + data)
        answers.flush()

    try:
        work, tie = pickle.load(sys.stdin.buffer)
        if tie != "nothing":
            processes.arm_lifeline(0, -os.getpgrp() if tie == "group" else os.getpid())
        for message in work():
            send(message)
    except Exception as error:
        send(_Failure(str(error) or repr(error)))
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)  # libraries' threads may still be running
