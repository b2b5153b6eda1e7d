"""The batches that wait for the device. Small ones go together; none is held back to grow."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeAlias

from spark_gpu_bind.inference.arguments import Arguments, joined
from spark_gpu_bind.inference.contracts import Answer
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.model import Model
from spark_gpu_bind.inference.shared import Opening

# None: it failed among others' rows, and must be tried alone.
Outcome: TypeAlias = Answer | Fault | None
# Does work for some tickets, and returns its value or its error.
OnBehalf: TypeAlias = Callable[[list[int], Callable[[], list[Outcome]]], list[Outcome] | Exception]


@dataclass
class _Waiting:
    model: Model
    task: Opening
    batch: Arguments
    may_merge: bool
    answer: Future[Outcome]
    uploading: Arguments | None = None

    @property
    def kind(self) -> object:
        """Batches of one kind can go to the model as one."""
        return self.model, self.task.scorer.zone, self.batch.layout

    @property
    def room(self) -> tuple[int, int]:
        """The rows and bytes that one call could take beside this batch."""
        rows, size = self.task.scorer.batch_limits
        return min(rows, self.model.most_rows) - self.batch.rows, size - self.batch.array_bytes

    @property
    def is_small(self) -> bool:
        rows, size = self.room
        return self.batch.rows <= rows and self.batch.array_bytes <= size


class WaitingBatches:
    def __init__(self, on_behalf: OnBehalf) -> None:
        self._on_behalf = on_behalf
        self._queue: list[_Waiting] = []
        self._lock = threading.Lock()

    def add(self, model: Model, task: Opening, batch: Arguments, merge: bool) -> Future[Outcome]:
        waiting = _Waiting(model, task, batch, merge, Future())
        with self._lock:
            self._queue.append(waiting)
        return waiting.answer

    def score_next(self) -> None:
        """Call it once for each `add`."""
        if taken := [w for w in self._take() if w.answer.set_running_or_notify_cancel()]:
            outcomes = self._on_behalf([w.task.ticket for w in taken], lambda: self._score(taken))
            for n, each in enumerate(taken):
                if isinstance(outcomes, Exception):
                    each.answer.set_exception(outcomes)
                else:
                    each.answer.set_result(outcomes[n])

    def _score(self, taken: list[_Waiting]) -> list[Outcome]:
        first, model = taken[0], taken[0].model
        batch, first.uploading = first.uploading or first.batch, None
        if len(taken) > 1:
            (batch,) = joined([each.batch for each in taken], model.target)
        self._upload_next()
        if isinstance(outcome := model.answer(first.task.scorer, batch), Fault):
            if outcome.out_of_memory and len(taken) > 1:  # they may each have fitted
                model.most_rows = max(batch.rows // 2, *(each.batch.rows for each in taken))
            return (
                [outcome.portable("The shared model")] if len(taken) == 1 else [None] * len(taken)
            )
        if len(taken) == 1:
            return [outcome]
        starts = itertools.accumulate((each.batch.rows for each in taken), initial=0)
        return [outcome.part(at, each.batch.rows) for at, each in zip(starts, taken, strict=False)]

    def _upload_next(self) -> None:
        """Only one batch, so that the queue takes no more of the GPU's memory as it grows."""
        with self._lock:
            following = self._queue[0] if self._queue else None
        # A small one may yet be joined with others, and would then be copied twice.
        if following and following.uploading is None and not following.is_small:
            following.may_merge = False
            with contextlib.suppress(Exception):  # its own call copies again, and meets the error
                following.uploading = following.batch.uploading(following.model.target)

    def _take(self) -> list[_Waiting]:
        with self._lock:
            if not self._queue:
                return []
            first, *others = self._queue
            rows, size = first.room
            taken, self._queue = [first], []
            for other in others:
                alike = other.kind == first.kind
                fits = other.batch.rows <= rows and other.batch.array_bytes <= size
                if alike and fits and first.may_merge and other.may_merge:
                    taken.append(other)
                    rows, size = rows - other.batch.rows, size - other.batch.array_bytes
                else:
                    self._queue.append(other)
            return taken
