"""The one way for this package's processes to talk: a `Link` is one end of one connection.

    parent -- helper           helpers.py                     a socket pair
    front -- worker            executor/protocol/handoff.py   a socket in the private folder
    front, worker -- sampler   executor/sampling/             the same
    worker -- resident         inference/shared/              the same
    rank -- driver             gang/channel.py                TCP, after both prove a secret

Messages are pickled where only this user can connect, and are JSON on TCP. Each is a zero byte, the
number of descriptors that come with it, its length, and its bytes. `multiprocessing.connection` is
not used, since it has no time limit inside a message, and no descriptors beside one.
"""

import array
import contextlib
import math
import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")
T = TypeVar("T")
MOST_DESCRIPTORS = 253  # in one message, as Linux has it
_HEADER = struct.Struct("!xBQ")
_ONE_SECOND = struct.pack("ll", 1, 0)


class Codec(NamedTuple, Generic[Sent, Received]):
    encode: Callable[[Sent], bytes]
    decode: Callable[[bytearray], Received]
    most_bytes: float = math.inf  # of one message


class Link(Generic[Sent, Received]):
    """Takes over the connected socket `end`. One thread may send while another receives.

    Sending and receiving raise EOFError once the other end has gone, and TimeoutError after
    `seconds`, which are whole ones. The link is of no use after either. `is_alive` tells of the
    other process, whose forked children may hold its end open after it has died.
    """

    def __init__(
        self,
        end: socket.socket,
        is_alive: Callable[[], bool] = lambda: True,
        codec: Codec[Sent, Received] | None = None,
    ) -> None:
        self._end, self._is_alive = end, is_alive
        if codec is None and end.family != socket.AF_UNIX:
            raise ValueError("Nothing from a network may be unpickled: give the link a codec.")
        self._codec: Codec[Sent, Received] = codec or Codec(pickle.dumps, pickle.loads)
        # With the kernel's own time limit, a large message passes without Python's lock.
        end.setblocking(True)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, _ONE_SECOND)

    def send(
        self, message: Sent, descriptors: Sequence[int] = (), seconds: float = math.inf
    ) -> None:
        """The other end gets copies of `descriptors`. Raises ValueError for too large a message."""
        body, deadline = self._codec.encode(message), time.monotonic() + seconds
        if len(body) > self._codec.most_bytes:
            raise ValueError(f"A message has {len(body)} bytes; {self._codec.most_bytes} may pass.")
        unsent = [memoryview(_HEADER.pack(len(descriptors), len(body))), memoryview(body)]
        files = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        extras = files if descriptors else []
        while any(unsent):
            sent = self._retry(deadline, self._end.sendmsg, unsent, extras, socket.MSG_NOSIGNAL)
            unsent, extras = [unsent[0][sent:], unsent[1][max(sent - len(unsent[0]), 0) :]], []

    def receive(self, seconds: float = math.inf) -> Received:
        """The next message, where none has descriptors."""
        return self.receive_with_descriptors(seconds)[0]

    def receive_with_descriptors(self, seconds: float = math.inf) -> tuple[Received, list[int]]:
        """The next message and its descriptors, which the caller must close."""
        deadline = time.monotonic() + seconds
        start, descriptors, _, _ = self._retry(
            deadline, socket.recv_fds, self._end, _HEADER.size, MOST_DESCRIPTORS
        )
        try:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            count, size = _HEADER.unpack(start + self._read(_HEADER.size - len(start), deadline))
            if size > self._codec.most_bytes:
                raise EOFError(f"the other end announced a message of {size} bytes")
            body = self._read(size, deadline)
            if count != len(descriptors):
                raise OSError("This process has too many open files. Raise `ulimit -n`.")
            return self._codec.decode(body), descriptors
        except BaseException:
            for descriptor in descriptors:
                os.close(descriptor)
            raise

    def is_ready(self, seconds: float | None = None) -> bool:
        """Wait until a message or the connection's end begins to arrive. False if neither does."""
        return self._poll(select.POLLIN, seconds)

    def is_cut(self) -> bool:
        return self._poll(select.POLLRDHUP, 0)

    def cut(self) -> None:
        """End the connection for all who hold it, which wakes a thread that waits on it."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Let go of it in this process alone."""
        self._end.close()

    __del__ = close

    def fileno(self) -> int:
        return self._end.fileno()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, size: int, deadline: float) -> bytearray:
        unread = memoryview(data := bytearray(size))
        while unread:
            got = self._retry(deadline, self._end.recv_into, unread, 0, socket.MSG_WAITALL)
            if not got:
                raise EOFError
            unread = unread[got:]
        return data

    def _retry(self, deadline: float, call: Callable[..., T], *arguments: object) -> T:
        alive = True
        while True:
            try:
                return call(*arguments)
            except BlockingIOError:  # a second has passed
                if not alive:  # and it was tried once more, for its last words
                    raise EOFError from None
                if time.monotonic() >= deadline:
                    raise TimeoutError from None
                alive = self._is_alive()
            except ConnectionError as error:
                raise EOFError from error

    def _poll(self, event: int, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self._end, event)
        return bool(poller.poll(None if seconds is None else seconds * 1000))


def listen(path: str) -> socket.socket:
    """`path` must lie in a folder that only this user can enter."""
    listener = socket.socket(socket.AF_UNIX)
    with _shortened(path) as address:
        listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket, seconds: float) -> Link[Sent, Received] | None:
    """None if nobody connects in that time."""
    listener.settimeout(seconds)
    try:
        return Link(listener.accept()[0])
    except (TimeoutError, BlockingIOError):
        return None


def connect(
    path: str, is_alive: Callable[[], bool] = lambda: True, wait: bool = True
) -> Link[Sent, Received] | None:
    """None if nobody listens. Unless it may `wait`, a full queue raises BlockingIOError."""
    end = socket.socket(socket.AF_UNIX)
    try:
        end.setblocking(wait)
        with _shortened(path) as address:
            end.connect(address)
    except OSError as error:
        end.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            return None
        raise
    return Link(end, is_alive)


@contextlib.contextmanager
def _shortened(path: str) -> Iterator[str]:
    """A socket's address holds only 107 bytes, which Spark's local folders often exceed."""
    folder, _, name = path.rpartition("/")
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
