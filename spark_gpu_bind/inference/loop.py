"""One task's scoring: rows -> Steps -> batches -> Inputs -> Runner -> results -> column."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind import logs
from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.errors import DataError, GpuMemoryError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.contracts import Answer, Inputs, Part, Runner, Scorer
from spark_gpu_bind.inference.counters import LOADING, MODEL, PREPARING, Counters
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.feed import Feed
from spark_gpu_bind.inference.results import among_nulls
from spark_gpu_bind.inference.scored import Scored
from spark_gpu_bind.inference.steps import HasSteps, in_batches
from spark_gpu_bind.inference.window import Window

RESULT, ERROR = "result", "error"
_MOST_RESULT_BYTES = 64 << 20
T = TypeVar("T")
log = logs.logger(__name__)


class _Batch(NamedTuple):
    table: pa.Table
    good: NDArray[np.bool_]  # the rows that go to the model; the others have an error, or a null
    errors: dict[int, str]
    gathered: object


class _OnThisThread(Executor):
    def submit(self, work: Callable[..., T], /, *arguments: object, **_: object) -> Future[T]:
        (done := Future[T]()).set_result(work(*arguments))
        return done


class Loop:
    def __init__(self, scorer: Scorer, runner: Runner, counters: Counters) -> None:
        self._scorer, self._runner, self._policy = scorer, runner, scorer.bad_rows
        self._counters = counters
        self._inputs: Inputs
        self._steps = scorer.steps(counters) if isinstance(scorer, HasSteps) else []
        self._loading = True
        self._tally = failures.Tally(self._policy.max_share)
        self._cleanup = contextlib.ExitStack()

    def score(self, source: Iterator[list[pa.Array]]) -> Iterator[pa.Array]:
        """A result for each of the source's rows, in order, in batches of the scorer's own size."""
        with self._cleanup, contextlib.closing(self._runner):
            feed = Feed(self._read(self._through_steps(source)), self._has_room)
            self._cleanup.callback(feed.close)
            self._counters.timed(LOADING, self._runner.load)(self._counters.add_work)
            self._loading = False
            calls, window = self._threads(self._runner.width), Window(self._runner.width, _bytes)
            answer = self._counters.timed(MODEL, self._answer, self._runner.width)
            for batch in feed:
                window.add(calls, functools.partial(self._answer_when_ready, answer, batch))
                del batch
                yield from self._columns(window.results())
            yield from self._columns(window.results(until_empty=True))
            self._tally.require_few_errors()

    def _threads(self, width: int) -> Executor:
        threads = ThreadPoolExecutor(width, "spark-gpu-bind") if width > 1 else _OnThisThread()
        self._cleanup.callback(threads.shutdown, wait=False, cancel_futures=True)
        return threads

    def _through_steps(self, source: Iterator[list[pa.Array]]) -> Iterator[pa.RecordBatch]:
        read, name = self._counters.read(source), self._scorer.name_columns
        named = (pa.record_batch(columns, list(name(len(columns)))) for columns in read)
        batches: Iterator[pa.RecordBatch] = (batch for batch in named if batch.num_rows)
        for step in self._steps:
            batches = step.forward(batches)
            self._cleanup.callback(step.close)
        return batches

    def _read(self, batches: Iterator[pa.RecordBatch]) -> Iterator[Future[_Batch]]:
        if (first := next(batches, None)) is not None:
            self._inputs = self._scorer.inputs(first, self._runner)
            self._cleanup.callback(self._inputs.close)
            preparing = self._threads(self._inputs.width)
            threads = self._inputs.width + len(self._steps)  # a step may be on that clock too
            make_ready = self._counters.timed(PREPARING, self._make_ready, threads)
            for table in in_batches(itertools.chain([first], batches), *self._inputs.limits):
                for part in _cut(table, self._runner.most_rows) if table.num_rows else [table]:
                    yield preparing.submit(make_ready, part)

    def _has_room(self, waiting: Sequence[Future[_Batch]]) -> bool:
        if self._loading and self._inputs.may_run_ahead():
            waiting = [batch for batch in waiting if not batch.done()]
        return len(waiting) < self._inputs.width

    def _make_ready(self, table: pa.Table) -> _Batch:
        good, errors, ready = self._policy.to_try(table), {}, []
        positions, done = np.flatnonzero(good), 0
        for rows, value in self._prepared(_only(table, good)) if positions.size else ():
            if isinstance(value, Fault):
                errors[int(positions[done])], good[positions[done]] = value.message, False
            else:
                ready.append(value)
            done += rows.num_rows
        return _Batch(table, good, errors, self._runner.gather(ready) if ready else None)

    def _prepared(self, table: pa.Table, searching: bool = False) -> list[Part]:
        """Runs of good rows, and single bad ones."""
        parts: list[Part] = []
        for part in self._inputs.prepare(table, searching):
            halves = []
            if isinstance(fault := part.ready, Fault):
                halves = self._search(part.rows, fault, lambda half: self._prepared(half, True))
            parts += itertools.chain(*halves) if halves else [part]
        return parts

    def _answer_when_ready(
        self, ask: Callable[..., Answer], ready: Future[_Batch], started: Callable[[], None]
    ) -> tuple[_Batch, Answer]:
        answer = ask(batch := ready.result(), started)
        for row in () if self._policy.report else sorted(answer.errors):  # it does not fit the type
            error = DataError(answer.errors[row].removeprefix("DataError: "))
            raise failures.with_row(error, failures.shortened(batch.table.slice(row)))
        return batch._replace(gathered=None), answer

    def _answer(self, batch: _Batch, started: Callable[[], None] = lambda: None) -> Answer:
        positions, nothing = np.flatnonzero(batch.good), pa.nulls(1, self._scorer.returns)
        outcome: Answer | Fault | None = None
        if 0 < positions.size <= self._runner.most_rows:
            outcome = self._runner.run(batch.gathered, started)
        if not positions.size:
            outcome = Answer(nothing[:0], {})
        elif not isinstance(outcome, Answer):
            # Each part is made ready again, since a model may change its input.
            rows, again = _only(batch.table, batch.good), self._answer_afresh
            if outcome is None:
                outcome = Answer.joined(
                    [again(part) for part in _cut(rows, self._runner.most_rows)]
                )
            else:
                suspects = rows if outcome.row is None else rows.slice(outcome.row, 1)
                halves = self._search(suspects, outcome, again)
                outcome = Answer.joined(halves) if halves else Answer(nothing, {0: outcome.message})
        errors = {int(positions[row]): text for row, text in outcome.errors.items()}
        return Answer(among_nulls(outcome.results, batch.good), batch.errors | errors)

    def _answer_afresh(self, table: pa.Table) -> Answer:
        return self._answer(self._make_ready(table))

    def _search(self, table: pa.Table, fault: Fault, attempt: Callable[[pa.Table], T]) -> list[T]:
        """The outcome of each half; none for a bad row. Raises, unless the task can go on."""
        half = (table.num_rows + 1) // 2
        if fault.out_of_memory and table.num_rows == 1:
            raise GpuMemoryError(
                f"{self._runner.device.name} has too little free memory for even one row: "
                f"{failures.shortened(table)}. Run fewer tasks on each GPU, or use a smaller "
                f"model, row or `concurrency`, or pass shared=True. {fault.message}"
            ) from fault.error
        if fault.out_of_memory and half < self._runner.most_rows:
            self._runner.most_rows = half
            log.warning("Out of GPU memory. Batches now have %d rows.", half)
        try:  # not by `map`, which would take a model's StopIteration for its own end
            outcomes = [attempt(part) for part in _cut(table, half)] if table.num_rows > 1 else []
        except Exception as error:  # the search's own frames would bury the user's
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                error.__traceback__ = error.__traceback__.tb_next
            raise
        if not (fault.out_of_memory or self._policy.report):
            cause = fault.error
            raise cause if outcomes else failures.with_row(cause, failures.shortened(table))
        return outcomes

    def _columns(self, answered: Iterator[tuple[_Batch, Answer]]) -> Iterator[pa.Array]:
        """Small rows can have results so large that the JVM could not hold a whole batch's."""
        scored: Iterator[Scored] = itertools.starmap(self._scored, answered)
        for step in reversed(self._steps):
            scored = itertools.chain.from_iterable(map(step.back, scored))
        for column in map(self._column, scored):
            whole = pa.record_batch([column], [RESULT])
            for part in regroup_within([whole], len(column), _MOST_RESULT_BYTES):
                yield from self._counters.sent(part[RESULT].chunks)

    def _scored(self, batch: _Batch, answer: Answer) -> Scored:
        self._counters.add_batch(0, 0, batch.table.num_rows > 0)
        tried = batch.good
        if batch.errors:
            (tried := tried.copy())[list(batch.errors)] = True
        to_show = () if self._tally.first else answer.errors
        shown = {row: failures.shortened(batch.table.slice(row, 1)) for row in to_show}
        return Scored(answer.results, tried, answer.errors, shown)

    def _column(self, scored: Scored) -> pa.Array:
        errors, rows = scored.errors, scored.rows
        self._counters.add_batch(rows, len(errors), 0)
        if not self._policy.report:
            return scored.results
        self._tally.add(int(scored.tried.sum()), errors, scored.shown)
        texts = pa.nulls(rows, pa.string())
        if errors:
            texts = pa.array(map(errors.get, range(rows)), pa.string())
        return pa.StructArray.from_arrays([scored.results, texts], [RESULT, ERROR])


def _bytes(scored: tuple[_Batch, Answer]) -> int:
    return int(scored[0].table.nbytes + scored[1].results.nbytes)


def _cut(table: pa.Table, rows: int) -> list[pa.Table]:
    rows = min(rows, table.num_rows)
    return [table.slice(start, rows) for start in range(0, table.num_rows, rows)]


def _only(table: pa.Table, chosen: NDArray[np.bool_]) -> pa.Table:
    return table if chosen.all() else table.filter(chosen)
