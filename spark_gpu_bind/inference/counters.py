"""What one task's scorer has done so far. The JVM may read it at any moment.

Reading, preparing and the model overlap, so each has a clock of its own, which runs while that
step has any work. The step whose clock shows most is the one that the others waited for.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import NamedTuple, TypeVar

from pyspark import TaskContext

from spark_gpu_bind import logs, settings
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.executor import counts
from spark_gpu_bind.executor.counts import Figures
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.worker import hook_is_active

T = TypeVar("T")
(
    _ROWS, _ERRORS, _BATCHES, _PROMPT_TOKENS, _ANSWER_TOKENS, LOADING, _READING, PREPARING, MODEL,
    _WRITING, _ENGINE, _CALLS, _ROOM,
) = range(len(Figures._fields))  # fmt: skip
log = logs.logger(__name__)


class EngineWork(NamedTuple):
    """What only the process of a model with calls in flight can know. See `Figures`."""

    prompt_tokens: float = 0
    answer_tokens: float = 0
    engine_seconds: float = 0
    call_seconds: float = 0
    room_seconds: float = 0


class Counters:
    def __init__(self, figures: "memoryview[float] | None" = None) -> None:
        self.figures = counts.in_memory() if figures is None else figures
        self._lock = threading.Lock()
        self._running: dict[int, tuple[int, float]] = {}  # by clock: how many threads, since when

    @classmethod
    def of_this_task(cls, node: str) -> "Counters":
        """Nobody reads those of a scorer whose plan has given it no `node`."""
        if not (node and (task := TaskContext.get())):
            return cls()
        try:
            counters = cls(counts.in_file(node, task.taskAttemptId()))
            if hook_is_active() and settings.load().metrics_dir:
                counts.leave_for_sampler(executor_folder())
        except (OSError, ValueError, GpuBindError) as error:
            log.warning("This task's rows are scored, but not counted: %s", error)
            return cls()
        return counters

    def read(self, source: Iterator[T]) -> Iterator[T]:
        figures, start = self.figures, perf_counter()
        for item in source:
            figures[_READING] += perf_counter() - start
            yield item
            del item
            start = perf_counter()
        figures[_READING] += perf_counter() - start

    def add_batch(self, rows: int, errors: int, batches: int = 1) -> None:
        figures = self.figures
        figures[_ROWS] += rows
        figures[_BATCHES] += batches
        if errors:
            figures[_ERRORS] += errors

    def sent(self, results: Iterable[T]) -> Iterator[T]:
        start = perf_counter()
        yield from results
        self.figures[_WRITING] += perf_counter() - start

    def add_work(self, work: EngineWork) -> None:
        figures = self.figures
        with self._lock:
            figures[_PROMPT_TOKENS] += work.prompt_tokens
            figures[_ANSWER_TOKENS] += work.answer_tokens
            figures[_ENGINE] += work.engine_seconds
            figures[_CALLS] += work.call_seconds
            figures[_ROOM] += work.room_seconds

    def timed(self, clock: int, work: Callable[..., T], threads: int = 1) -> Callable[..., T]:
        """`work`, with the clock running while any of the threads is in it."""
        figures, lock = self.figures, self._lock
        running = self._running

        def alone(*arguments: object) -> T:
            start = perf_counter()
            result = work(*arguments)
            figures[clock] += perf_counter() - start
            return result

        def among_others(*arguments: object) -> T:
            with lock:
                inside, since = running.get(clock, (0, 0.0))
                running[clock] = inside + 1, since if inside else perf_counter()
            try:
                return work(*arguments)
            finally:
                with lock:
                    (inside, since), now = running[clock], perf_counter()
                    figures[clock] += now - since
                    running[clock] = inside - 1, now

        return alone if threads == 1 else among_others
