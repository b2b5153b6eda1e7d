"""The driver's view of running ranks: their output, their progress, and which failed first."""

import base64
import enum
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tqdm.auto import tqdm

from spark_gpu_bind import logs
from spark_gpu_bind.driver.jobs import rebuild_error
from spark_gpu_bind.errors import GpuBindError, RankError
from spark_gpu_bind.gang import messages
from spark_gpu_bind.gang.messages import Heartbeat, Message

log = logs.logger(__name__)
# How long after the first failure an earlier cause may still arrive.
SETTLE_SECONDS = 0.7
# Ranks may wait this long in different calls before the user is told. One may only be slow.
_NOTICE_SECONDS = 30.0


class _State(enum.Enum):
    RUNNING = enum.auto()
    RETURNED = enum.auto()
    FAILED = enum.auto()


@dataclass
class _Rank:
    number: int
    host: str
    pid: int
    gpu: str = "no GPU yet"
    state: _State = _State.RUNNING
    heartbeat: Heartbeat = Heartbeat(0, "", False, [])  # noqa: RUF009
    crash: str = ""
    gathers: int = 0  # how many it has entered
    last_call: str = ""  # of the last of those
    last_heard: float = 0.0
    last_activity: float = 0.0

    @property
    def last_seen(self) -> str:
        return f" It was last seen at:\n{self.heartbeat.stack}" if self.heartbeat.stack else ""

    def error(self, kind: Literal["raised", "died", "stalled"], what: str) -> RankError:
        who = f"Rank {self.number} on {self.host} (pid {self.pid}, {self.gpu})"
        return RankError(f"{who} {what}".rstrip(), self.number, self.host, self.gpu, kind)

    def left_alone(self, other: "_Rank", elsewhere: str) -> RankError:
        what = (
            f"waits in {self.last_call}, which every rank must call, while rank {other.number} "
            f"has gone on to {elsewhere}.{self.last_seen}"
        )
        return self.error("stalled", what)

    def show(self, line: str) -> None:
        tqdm.write(f"[rank {self.number}] {line}")
        self.heartbeat = self.heartbeat._replace(unfinished_lines=[])


class Monitor:
    def __init__(self, timeout: float, progress: bool, on_relay: Callable[[bytes], None]) -> None:
        self._timeout, self._show_progress, self._on_relay = timeout, progress, on_relay
        self._ranks: dict[int, _Rank] = {}
        self._failures: list[tuple[bool, GpuBindError]] = []  # (only a symptom, error)
        self._first_failure = 0.0
        self._noticed = False
        self._steps: dict[int, int] = {}
        self._relayed: dict[int, list[bytes]] = {}  # pieces, by rank
        self._bar: tqdm | None = None

    @property
    def joined(self) -> int:
        return len(self._ranks)

    @property
    def running(self) -> bool:
        return bool(self._ranks_in(_State.RUNNING))

    def receive(self, number: int, message: Message) -> None:
        if isinstance(message, messages.Hello):
            self._ranks[number] = _Rank(*message)
        rank = self._ranks[number]
        rank.last_heard = rank.last_activity = time.monotonic()
        match message:
            case messages.Bound(gpu):
                log.debug("Rank %d is pid %d on %s, with %s", number, rank.pid, rank.host, gpu)
                rank.gpu = gpu
            case Heartbeat():
                rank.heartbeat = message
                rank.last_activity -= message.idle_seconds
            case messages.Log(line):
                rank.show(line)
            case messages.Progress():
                self._advance(number, message)
            case messages.Relay(data, is_last):
                self._relayed.setdefault(number, []).append(base64.b64decode(data))
                if is_last:
                    self._on_relay(b"".join(self._relayed.pop(number)))
            case messages.Gather(_, call):
                rank.gathers, rank.last_call = rank.gathers + 1, call
                self._require_one_call(rank)
            case messages.Crash(text):
                rank.crash += text
            case messages.Done():
                log.debug("Rank %d returned", number)
                rank.state = _State.RETURNED
            case messages.Failed():
                self._raised(rank, message)
            case messages.Closed() if rank.state is _State.RUNNING:
                self._died(rank)

    def require_all_for_gather(self) -> None:
        if not self._failures and (returned := self._ranks_in(_State.RETURNED)):
            call = max(self._ranks.values(), key=lambda rank: rank.gathers).last_call
            what = f"returned while others wait in {call}. Every rank must make each call."
            self._fail(returned[0].error("stalled", what))

    def earliest_failure(self, settled_only: bool) -> GpuBindError | None:
        if not self._failures:
            self._check_for_stall()
        settled = time.monotonic() - self._first_failure > SETTLE_SECONDS
        if not self._failures or (settled_only and not settled):
            return None
        return min(self._failures, key=lambda failure: failure[0])[1]

    def close(self) -> None:
        for rank in self._ranks_in(_State.RUNNING) + self._ranks_in(_State.FAILED):
            for line in rank.heartbeat.unfinished_lines:
                rank.show(line)
        if self._bar is not None:
            self._bar.close()

    def _ranks_in(self, state: _State) -> list[_Rank]:
        return [rank for rank in self._ranks.values() if rank.state is state]

    def _require_one_call(self, rank: _Rank) -> None:
        """Or else each would be handed the value of the other's call."""
        for other in self._ranks.values():
            if other.gathers == rank.gathers and other.last_call != rank.last_call:
                plain, own = (rank, other) if rank.last_call == "all_gather" else (other, rank)
                self._fail(own.left_alone(plain, plain.last_call))
                return

    def _fail(self, error: GpuBindError, symptom: bool = False) -> None:
        log.debug("A failure, taken for a %s: %.200s", "symptom" if symptom else "cause", error)
        self._first_failure = self._first_failure or time.monotonic()
        self._failures.append((symptom, error))

    def _raised(self, rank: _Rank, failed: messages.Failed) -> None:
        rank.state = _State.FAILED
        where = f"(Rank {rank.number} on {rank.host}, {rank.gpu}.)"
        if own := rebuild_error(failed.own_class, f"{failed.message} {where}"):
            self._fail(own)
        else:
            text = f"raised {failed.summary}\n{failed.traceback}"
            self._fail(rank.error("raised", text), failed.lost_a_peer)

    def _died(self, rank: _Rank) -> None:
        rank.state = _State.FAILED
        if rank.crash:
            detail = "crashed: " + "".join(rank.crash.splitlines(keepends=True)[:10])
        else:
            detail = (
                "died without a word: it was killed or it exited. Out of host memory and a lost "
                f"executor are the usual causes; see the executor's log.{rank.last_seen}"
            )
        self._fail(rank.error("died", detail))

    def _check_for_stall(self) -> None:
        now, running = time.monotonic(), self._ranks_in(_State.RUNNING)
        # A rank that waits for a busy peer is not stalled, and the collective has its own timeout.
        stalled = [rank for rank in running if now - rank.last_activity > self._timeout]
        frozen = [rank for rank in stalled if now - rank.last_heard > self._timeout / 2]
        holding_up = [rank for rank in stalled if not rank.heartbeat.waits_for_peers]
        ahead = max(running, key=lambda rank: rank.gathers, default=None)
        behind = [rank for rank in running if ahead and rank.gathers < ahead.gathers]
        in_collectives = all(rank.heartbeat.waits_for_peers for rank in behind)
        if ahead and behind and in_collectives and not frozen:
            waited = now - max(rank.last_activity for rank in behind)
            if waited > self._timeout:
                self._fail(ahead.left_alone(behind[0], "a collective"))
            elif waited > _NOTICE_SECONDS and not self._noticed:
                self._noticed = True
                tqdm.write(str(ahead.left_alone(behind[0], "a collective")))
        elif culprits := frozen or holding_up or (stalled if stalled == running else []):
            rank = min(culprits, key=lambda rank: rank.last_activity)
            what = (
                f"stalled: it made no progress for {self._timeout:g} s. Raise `timeout` if one "
                f"step takes that long.{rank.last_seen}"
            )
            if ahead and rank in behind:
                what += f"\nRank {ahead.number} waits for it in {ahead.last_call}."
            self._fail(rank.error("stalled", what))

    def _advance(self, number: int, progress: messages.Progress) -> None:
        if not self._show_progress:
            return
        if self._bar is None:
            on_terminal = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
            interval = 0.1 if on_terminal else 10.0
            self._bar = tqdm(total=progress.total, mininterval=interval, miniters=0, unit="step")
        self._steps[number] = progress.done
        self._bar.total = progress.total
        if progress.metrics:
            self._bar.set_postfix(progress.metrics, refresh=False)
        self._bar.update(min(self._steps.values()) - self._bar.n)
