"""Many calls of one model in flight, over all the tasks that share it.

A finished call is replaced at once. The oldest task's calls go first, so that tasks end one by one
and their successors start while the model is full, instead of all waiting for their last rows.
"""

import asyncio
import collections
import contextvars
import functools
import heapq
import inspect
import itertools
import operator
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import ScoringError, SettingError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.counters import EngineWork
from spark_gpu_bind.inference.failures import Fault


class Call(NamedTuple):
    make: Callable[[], object]  # gives the result, or something to await for it
    keep: Callable[[object], object]  # runs before the model can reuse the result's memory


class Terms(NamedTuple):
    width: int  # calls in flight, with those of other tasks
    timeout: float | None
    goes_on: bool  # after a call has raised
    room: int  # the calls that would fill the model


@dataclass
class Caller:
    """One task."""

    turn: int = field(default_factory=itertools.count().__next__)
    has_left: bool = False
    # Only the event loop writes these four.
    engine_at_start: tuple[float, float] | None = None
    prompt_tokens: int = 0
    answer_tokens: int = 0
    engine: tuple[float, ...] = (0, 0, 0)  # as in EngineWork, from this task's first call
    _reported: tuple[float, ...] = (0, 0, 0, 0, 0)
    _reporting: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.context = contextvars.Context()  # each of its calls starts from a copy
        self.context.run(_caller.set, self)

    def new_work(self) -> EngineWork:
        """Since the last call of this."""
        with self._reporting:
            work = self.prompt_tokens, self.answer_tokens, *self.engine
            before, self._reported = self._reported, work
        return EngineWork._make(map(operator.sub, work, before))


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def count_tokens(prompt: int, answer: int) -> None:
    """For the task whose call is running."""
    if caller := _caller.get(None):
        caller.prompt_tokens += prompt
        caller.answer_tokens += answer


@dataclass
class _Batch:
    caller: Caller
    terms: Terms
    waiting: collections.deque[tuple[int, Call]]
    outcomes: list[object]
    unfinished: int
    all_started: threading.Event = field(default_factory=threading.Event)
    done: Future[list[object] | Fault] = field(default_factory=Future)


class Calls:
    """`run` and `leave` are for any thread. The rest is on the loop's, so it needs no lock."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, device: Device, threads: ThreadPoolExecutor | None
    ) -> None:
        """`threads` make the calls of a model that is not async."""
        self._loop, self._device, self._threads = loop, device, threads
        self._waiting: list[tuple[int, int, _Batch]] = []
        self._running: dict[asyncio.Task[object], _Batch] = {}
        self._numbers = itertools.count()
        self._seconds = self._call_seconds = self._counted_until = 0.0
        self._in_flight = 0  # since then
        self.closed = False  # as the process ends; its tasks learn the cause from that

    def run(
        self, caller: Caller, calls: Sequence[Call], terms: Terms, started: Callable[[], None]
    ) -> list[object] | Fault:
        """A result or a Fault for each call; or the one Fault that stopped them, with its `row`.

        Calls `started` once none of them waits for a turn. Raises EOFError if the caller leaves.
        """
        waiting = collections.deque(enumerate(calls))
        batch = _Batch(caller, terms, waiting, [None] * len(calls), len(calls))
        self._loop.call_soon_threadsafe(self._add, batch)
        batch.all_started.wait()
        started()
        return batch.done.result()

    def leave(self, caller: Caller) -> Future[None]:
        """Cancels the caller's calls. The future ends when they have."""
        caller.has_left = True
        return asyncio.run_coroutine_threadsafe(self._cancel(caller), self._loop)

    async def _cancel(self, caller: Caller) -> None:
        own = [task for task, batch in self._running.items() if batch.caller is caller]
        for batch in [*(waiting[-1] for waiting in self._waiting), *self._running.values()]:
            if batch.caller is caller:
                self._stop(batch, EOFError())
        self._fill()
        if own:
            await asyncio.wait(own)

    def _count_time(self) -> None:
        now = time.perf_counter()
        if self._in_flight:
            self._seconds += (passed := now - self._counted_until)
            self._call_seconds += passed * self._in_flight
        self._counted_until, self._in_flight = now, len(self._running)

    def _tell_time(self, caller: Caller, room: int) -> None:
        self._count_time()
        start = caller.engine_at_start = caller.engine_at_start or (
            self._seconds,
            self._call_seconds,
        )
        seconds = self._seconds - start[0]
        caller.engine = seconds, self._call_seconds - start[1], seconds * room

    def _add(self, batch: _Batch) -> None:
        if not batch.caller.engine_at_start:
            self._tell_time(batch.caller, batch.terms.room)
        heapq.heappush(self._waiting, (batch.caller.turn, next(self._numbers), batch))
        if batch.caller.has_left:
            self._stop(batch, EOFError())
        self._fill()

    def _fill(self) -> None:
        while self._waiting:
            if not (batch := self._waiting[0][-1]).waiting:
                heapq.heappop(self._waiting)
                batch.all_started.set()
            elif len(self._running) < batch.terms.width:
                number, call = batch.waiting.popleft()
                outcome = self._outcome(call, batch.terms.timeout)
                task = self._loop.create_task(outcome, context=batch.caller.context.copy())
                self._running[task] = batch
                task.add_done_callback(functools.partial(self._finish, number))
            else:
                break
        if len(self._running) != self._in_flight:
            self._count_time()

    def _finish(self, number: int, task: asyncio.Task[object]) -> None:
        batch = self._running.pop(task)
        if self.closed:
            return
        try:
            outcome = batch.outcomes[number] = task.result()
        except asyncio.CancelledError:
            self._stop(batch, ScoringError("The model cancelled one of its own calls."))
        except BaseException as error:
            self._stop(batch, error if isinstance(error, Exception) else _as_error(error))
        else:
            batch.unfinished -= 1
            if isinstance(outcome, Fault) and (outcome.out_of_memory or not batch.terms.goes_on):
                self._stop(batch, outcome._replace(row=number))
            elif not (batch.unfinished or batch.done.done()):
                self._tell_time(batch.caller, batch.terms.room)
                batch.done.set_result(batch.outcomes)
        self._fill()

    def _stop(self, batch: _Batch, cause: Fault | Exception) -> None:
        if not batch.done.done():
            done = batch.done
            done.set_result(cause) if isinstance(cause, Fault) else done.set_exception(cause)
            batch.waiting.clear()
            batch.all_started.set()
            for task, owner in self._running.items():
                if owner is batch:
                    task.cancel()

    async def _outcome(self, call: Call, seconds: float | None) -> object:
        try:
            result = await self._within(seconds, call.make)
        except Exception as error:
            return failures.fault(error, self._device)
        return call.keep(result)

    async def _within(self, seconds: float | None, make: Callable[[], object]) -> object:
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                result = await self._on_a_thread(make) if self._threads else make()
                if inspect.isawaitable(result):
                    result = await result
        except Exception:
            if not limit.expired():
                raise
        if limit.expired():  # even if the model caught that, and returned what it had so far
            raise TimeoutError(f"The call took more than `timeout`, {seconds:g} s.")
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            raise SettingError(
                f"The model gave {result!r:.80}. Await it, or join its parts, and return the value."
            )
        return result

    async def _on_a_thread(self, make: Callable[[], object]) -> object:
        work = self._loop.run_in_executor(self._threads, _without_stop_iteration, make)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:  # a thread cannot be stopped, so the call is still in flight
            await asyncio.wait([work])
            raise


def _without_stop_iteration(make: Callable[[], object]) -> object:
    """asyncio would never complete a future with that error."""
    try:
        return make()
    except StopIteration as error:
        raise RuntimeError("The model raised StopIteration.") from error


def _as_error(exit: BaseException) -> Exception:
    return failures.portable(exit, "The model")
