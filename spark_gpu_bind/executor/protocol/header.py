"""Read a task's header far enough to learn its resources and broadcasts. Runs no user code."""

import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from spark_gpu_bind.errors import ProtocolError
from spark_gpu_bind.spark.version import Version

MAX_TEXT_BYTES = 64 << 20
MAX_ITEMS = 1 << 20
# The barrier tasks of a job with this tag get workers that have run nothing yet.
FRESH_WORKER_TAG = "spark-gpu-bind-fresh-worker"
# Those of a job with this tag hold whole GPUs, whatever the session's amount, and get them clean.
WHOLE_GPUS_TAG = "spark-gpu-bind-whole-gpus"
# With this one too, idle workers stay as they would for any task, and the rank may end them later.
SPARING_TAG = "spark-gpu-bind-spare-small-workers"
# The tasks of a job with this tag only look at the GPUs, so nothing makes way for them.
NO_EVICTION_TAG = "spark-gpu-bind-no-eviction"
# Those of a job with this tag only start processes, and do without a GPU that is not free.
HEAD_START_TAG = "spark-gpu-bind-head-start"
_JOB_TAGS = "spark.job.tags"
_START_OF_INIT_MESSAGE = -8
_NULL = -5
_NO_BROADCAST_CHANGES = struct.pack("!?i", False, 0)


@dataclass
class TaskHeader:
    stage: int = 0
    partition: int = 0
    task: int = 0
    barrier: bool = False
    resources: dict[str, list[str]] = field(default_factory=dict)
    properties: dict[str, str | None] = field(default_factory=dict)
    # id -> path; None where the value comes from the decryption server
    added_broadcasts: dict[int, str | None] = field(default_factory=dict)
    removed_broadcasts: list[int] = field(default_factory=list)
    decryption_server: tuple[int | str, str | None] | None = None
    # Every byte received, less the broadcast changes, which are relative to the connection.
    replay: bytes = b""

    @property
    def job_tags(self) -> str:
        """Joined by commas. Spark Connect puts a prefix before each."""
        return self.properties.get(_JOB_TAGS) or ""

    @property
    def has_whole_gpus(self) -> bool:
        return self.barrier and WHOLE_GPUS_TAG in self.job_tags

    @property
    def wants_clean_gpus(self) -> bool:
        return self.has_whole_gpus and SPARING_TAG not in self.job_tags

    @property
    def is_head_start(self) -> bool:
        return HEAD_START_TAG in self.job_tags

    @property
    def wants_fresh_worker(self) -> bool:
        return self.barrier and FRESH_WORKER_TAG in self.job_tags


class _Reader:
    def __init__(self, receive: Callable[[int], bytes]) -> None:
        self._receive = receive
        self.received = bytearray()
        self.position = 0
        self.end: int | None = None

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.end is not None and self.position > self.end:
            raise ValueError("a field runs past the end of the message")
        while len(self.received) < self.position:
            if not (chunk := self._receive(1 << 16)):
                raise EOFError
            self.received += chunk
        return bytes(self.received[start : self.position])

    def integer(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size), "big", signed=True)

    def boolean(self) -> bool:
        if (value := self.integer(1)) not in (0, 1):
            raise ValueError(f"{value} is not a boolean")
        return bool(value)

    def items(self) -> range:
        if not 0 <= (count := self.integer()) <= MAX_ITEMS:
            raise ValueError(f"a list of {count} items is outside 0 to {MAX_ITEMS}")
        return range(count)

    def text(self) -> str:
        if (size := self.integer()) == _NULL:
            return ""
        if not 0 <= size <= MAX_TEXT_BYTES:
            raise ValueError(f"a text of {size} bytes is outside 0 to {MAX_TEXT_BYTES}")
        return self.take(size).decode()

    def endpoint(self) -> tuple[int | str, str | None]:
        """A port and its secret, or the path of a Unix socket."""
        port = self.integer()
        return (self.text(), None) if port == -1 else (port, self.text())


def read_header(receive: Callable[[int], bytes], version: Version) -> TaskHeader:
    """Raises EOFError if Spark closes the connection, and ProtocolError for a malformed header."""
    try:
        return _parse(_Reader(receive), version)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ProtocolError(
            f"The task's header is not in the form of Spark {version[0]}.{version[1]} "
            f"({error!r:.200}). Check that the executor's PySpark is the cluster's version. On a "
            "vendor's build of Spark, remove the daemon module and use @spark_gpu_bind.on_gpu."
        ) from None


def _parse(reader: _Reader, version: Version) -> TaskHeader:
    if version >= (4, 3):
        if reader.integer() != _START_OF_INIT_MESSAGE:
            raise ValueError("the opening marker is missing")
        reader.end = reader.integer() + reader.position
    reader.integer()  # split index
    if not re.fullmatch(r"\d+\.\d+", reader.text()):
        raise ValueError("the Python version is missing")
    header = _json_context(reader) if version >= (4, 2) else _binary_context(reader, version)
    reader.text()  # the Spark files folder
    for _ in reader.items():
        reader.text()  # a py-file

    start = reader.position
    _broadcast_changes(reader, header)
    replay = reader.received
    replay[start : reader.position] = _NO_BROADCAST_CHANGES
    if reader.end is not None:
        removed = reader.position - start - len(_NO_BROADCAST_CHANGES)
        struct.pack_into("!i", replay, 4, reader.end - 8 - removed)
    header.replay = bytes(replay)
    return header


def _json_context(reader: _Reader) -> TaskHeader:
    context = json.loads(reader.text())
    numbers = [context[key] for key in ("stageId", "partitionId", "taskAttemptId")]
    resources = {name: entry["addresses"] for name, entry in context["resources"].items()}
    if not all(isinstance(number, int) for number in numbers):
        raise ValueError("a task id is not a number")
    for addresses in resources.values():
        if not isinstance(addresses, list) or not all(isinstance(a, str) for a in addresses):
            raise ValueError("resource addresses are not a list of texts")
    stage, partition, task = numbers
    properties = context.get("localProperties", {})
    if not all(isinstance(value, str | None) for value in properties.values()):
        raise ValueError("a property is not a text")
    return TaskHeader(stage, partition, task, bool(context["isBarrier"]), resources, properties)


def _binary_context(reader: _Reader, version: Version) -> TaskHeader:
    barrier = reader.boolean()
    if barrier or version < (4, 1):
        reader.endpoint()
    stage, partition, _attempt, task, _cpus = struct.unpack("!iiiqi", reader.take(24))
    resources = {}
    for _ in reader.items():
        key, _name = reader.text(), reader.text()
        resources[key] = [reader.text() for _ in reader.items()]
    properties: dict[str, str | None] = {reader.text(): reader.text() for _ in reader.items()}
    return TaskHeader(stage, partition, task, barrier, resources, properties)


def _broadcast_changes(reader: _Reader, header: TaskHeader) -> None:
    encrypted, changes = reader.boolean(), reader.items()
    if encrypted:
        header.decryption_server = reader.endpoint()
    for _ in changes:
        if (broadcast := reader.integer(8)) < 0:
            header.removed_broadcasts.append(-broadcast - 1)
        else:
            header.added_broadcasts[broadcast] = None if encrypted else reader.text()
