"""A rank's end of the channel: its output, its heartbeat and its last words."""

import base64
import contextlib
import faulthandler
import json
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from pyspark import BarrierTaskContext

from spark_gpu_bind import logs
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.gang import channel, messages
from spark_gpu_bind.gang.messages import Gathered, Heartbeat, Json, Message
from spark_gpu_bind.gang.rank import frames, output

log = logs.logger(__name__)
HEARTBEAT_SECONDS = 0.5
_AWAIT_STOP_SECONDS = 3.0
_UNWATCHED_GRACE_SECONDS = 15.0
_RELAY_PIECE_BYTES = 16 << 20  # a booster can be larger than a message may be
_active: "Reporter | None" = None
os.register_at_fork(after_in_child=lambda: _active.disown_connection() if _active else None)


class Reporter:
    def __init__(self, endpoint: channel.Endpoint, rank: int, timeout: float) -> None:
        self.pid = os.getpid()
        self._link = channel.connect(endpoint)
        self._timeout = timeout
        self._sending = threading.RLock()
        self._stopping = threading.Event()
        self._answers: queue.SimpleQueue[Gathered] = queue.SimpleQueue()
        self._last_activity = time.monotonic()
        self._watched_thread = threading.get_ident()
        self.send(messages.Hello(rank, socket.gethostname(), self.pid))

    @property
    def connected(self) -> bool:
        return self._link is not None

    def send(self, message: Message) -> None:
        if not isinstance(message, Heartbeat):
            self.note_activity()
        if self._link:
            with self._sending, contextlib.suppress(EOFError, OSError):
                self._link.send(message)

    def relay(self, data: bytes) -> None:
        """Hand `data` to the function that `launch` was given as `on_relay`."""
        for start in range(0, len(data) or 1, _RELAY_PIECE_BYTES):
            end = start + _RELAY_PIECE_BYTES
            self.send(messages.Relay(base64.b64encode(data[start:end]).decode(), end >= len(data)))

    def all_gather(self, value: Json, world_size: int, call: str = "all_gather") -> list[Json]:
        text = json.dumps(value)
        if world_size == 1:
            return [json.loads(text)]
        if self._link:
            self.send(messages.Gather(value, call))
            if (values := self._answers.get().values) is not None:
                return values
        return [json.loads(each) for each in BarrierTaskContext.get().allGather(text)]

    def let_peers_finish(self, seconds: float) -> None:
        """Wait until every rank has called this, or for `seconds`."""
        if self._link:
            self.send(messages.Returning())
            with contextlib.suppress(queue.Empty):
                self._answers.get(timeout=seconds)

    def fail(self, error: BaseException, findings: str = "") -> messages.Failed:
        """Tell the driver, and return what it was told."""
        failed = messages.Failed(
            own_class=type(error).__name__ if isinstance(error, GpuBindError) else "",
            message=str(error)[:2000] + findings,
            summary="".join(traceback.format_exception_only(error)).strip()[:2000],
            traceback=frames.traceback_of(error) + findings,
            lost_a_peer=frames.lost_a_peer(error),
        )
        output.finish_lines()
        self.send(failed)
        if self._link:  # stay alive, so that no peer's lost connection is taken for the cause
            time.sleep(_AWAIT_STOP_SECONDS)
        return failed

    def disown_connection(self) -> None:
        """In a forked child, which would hide the rank's death by keeping it open."""
        if self._link:
            faulthandler.disable()
            self._link.close()
            self._link = None

    def note_activity(self) -> None:
        self._last_activity = time.monotonic()

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        global _active
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        _active = self
        if self._link:
            faulthandler.enable(self._link.fileno(), all_threads=False)
        try:
            with output.copied_to(lambda line: self.send(messages.Log(line))):
                yield
            self.send(messages.Done())
        finally:
            _active = None
            self._stopping.set()
            if self._link:
                faulthandler.disable()
                self._link.cut()
            watcher.join()
            if self._link:
                self._link.close()

    def _watch(self) -> None:
        stack: list[frames.Frame] = []
        while not self._driver_hung_up():
            if stack != (stack := frames.stack_of(self._watched_thread)):
                self.note_activity()
            idle, place = time.monotonic() - self._last_activity, frames.users_place(stack)
            waiting = frames.waits_for_peers(stack)
            self.send(Heartbeat(idle, place, waiting, output.unfinished_lines()))
            if not self._link and idle > self._timeout + _UNWATCHED_GRACE_SECONDS:
                print(f"Stalled for {idle:.0f} s at:\n{place}", file=sys.stderr)
                break
        if not self._stopping.is_set():
            log.debug("This rank exits: it stalled, or the driver closed its connection")
            os._exit(1)  # a collective cannot be interrupted, and the GPU must be freed

    def _driver_hung_up(self) -> bool:
        if self._link is None:
            return self._stopping.wait(HEARTBEAT_SECONDS)
        if not self._link.is_ready(HEARTBEAT_SECONDS):
            return False
        with contextlib.suppress(EOFError, OSError):
            if isinstance(answer := self._link.receive(), Gathered):
                self._answers.put(answer)
                return False
        return True
