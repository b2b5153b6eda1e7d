"""What ranks and the driver say to each other: records, as JSON."""

import contextlib
import json
import typing
from typing import NamedTuple

MOST_CRASH_BYTES = 4096  # in one piece
Json = bool | int | float | str | list["Json"] | dict[str, "Json"] | None


class Hello(NamedTuple):
    """The first message on a connection."""

    rank: int
    host: str
    pid: int


class Bound(NamedTuple):
    gpu: str


class Loaded(NamedTuple):
    """The rank has all its rows."""


class Heartbeat(NamedTuple):
    idle_seconds: float
    stack: str  # the frames of the user's code, if it is running
    waits_for_peers: bool
    unfinished_lines: list[str]  # shown if the rank never gets to finish them


class Log(NamedTuple):
    line: str


class Progress(NamedTuple):
    done: int
    total: int
    metrics: dict[str, str]


class Relay(NamedTuple):
    data: str  # a piece, in Base64
    is_last: bool


class Gather(NamedTuple):
    value: Json
    call: str  # what the user's code called, which must be the same on every rank


class Returning(NamedTuple):
    """The rank would like its peers to finish before it closes its connections to them."""


class Gathered(NamedTuple):
    """The driver's answer to `Gather` and to `Returning`."""

    values: list[Json] | None  # None: a rank cannot reach the driver, so gather through Spark


class Done(NamedTuple):
    """The work succeeded."""


class Failed(NamedTuple):
    own_class: str  # the error's name, if it is one of this package's
    message: str
    summary: str
    traceback: str
    lost_a_peer: bool  # so the error is only a symptom of another rank's


class Crash(NamedTuple):
    """Text that is no record: a crashing rank's fault handler writes to the same socket."""

    text: str


class Closed(NamedTuple):
    """Never sent: the driver's own note that a connection ended."""


Message = (
    Hello | Bound | Loaded | Heartbeat | Log | Progress | Relay | Gather | Returning | Gathered
    | Done | Failed | Crash | Closed
)  # fmt: skip
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in typing.get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, *message]).encode()


def decode(data: bytes | bytearray) -> Message:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        kind, *fields = json.loads(data)
        return _KINDS[kind](*fields)
    return Crash(data[:MOST_CRASH_BYTES].decode(errors="replace"))
