"""The batches that wait for the device. Small ones go together; none is held back to grow."""

import contextlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Arguments, joined
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.recovery import LoadedModel
from spark_gpu_bind.inference.user_model import UserModel

# None: it failed among others' rows, and must be tried alone.
Outcome: TypeAlias = pa.Array | Fault | None


class ServedModel(NamedTuple):
    scorer: UserModel
    target: NumpyFormat
    loaded: LoadedModel


@dataclass
class _Waiting:
    model: ServedModel
    batch: Arguments
    may_merge: bool
    answer: Future[Outcome]
    uploading: Arguments | None = None

    @property
    def room(self) -> tuple[int, int]:
        """The rows and bytes that one call could take beside this batch."""
        rows, size = self.model.scorer.batch_limits
        rows = min(rows, self.model.loaded.most_rows)
        return rows - self.batch.rows, size - self.batch.array_bytes

    @property
    def is_small(self) -> bool:
        rows, size = self.room
        return self.batch.rows <= rows and self.batch.array_bytes <= size


class WaitingBatches:
    def __init__(self) -> None:
        self._line: list[_Waiting] = []
        self._lock = threading.Lock()

    def add(self, model: ServedModel, batch: Arguments, may_merge: bool) -> Future[Outcome]:
        waiting = _Waiting(model, batch, may_merge, Future())
        with self._lock:
            self._line.append(waiting)
        return waiting.answer

    def score_next(self) -> None:
        """Call it once for each `add`. It raises what would end a task, and tells those waiting."""
        if not (taken := [w for w in self._take() if w.answer.set_running_or_notify_cancel()]):
            return
        batches = [each.batch for each in taken]
        if len(taken) == 1:
            batches = [taken[0].uploading or taken[0].batch]
        for each in taken:
            each.uploading = None
        try:
            self._upload_next()
            outcomes = _score(taken[0].model, batches)
        except BaseException as error:
            for each in taken:
                each.answer.set_exception(error)
            raise
        for each, outcome in zip(taken, outcomes, strict=True):
            each.answer.set_result(outcome)

    def _upload_next(self) -> None:
        """Only one batch, so that the line takes no more of the GPU's memory as it grows."""
        with self._lock:
            following = self._line[0] if self._line else None
        # A small one may yet be joined with others, and would then be copied twice.
        if following and following.uploading is None and not following.is_small:
            following.may_merge = False
            with contextlib.suppress(Exception):  # its own call copies again, and meets the error
                following.uploading = following.batch.uploading(following.model.target)

    def _take(self) -> list[_Waiting]:
        with self._lock:
            if not self._line:
                return []
            first, *others = self._line
            rows, size = first.room
            taken, self._line = [first], []
            for other in others:
                alike = other.model is first.model and other.batch.layout == first.batch.layout
                fits = other.batch.rows <= rows and other.batch.array_bytes <= size
                if alike and fits and first.may_merge and other.may_merge:
                    taken.append(other)
                    rows, size = rows - other.batch.rows, size - other.batch.array_bytes
                else:
                    self._line.append(other)
            return taken


def _score(model: ServedModel, batches: list[Arguments]) -> list[Outcome]:
    merged = batches if len(batches) == 1 else joined(batches, model.target)
    outcome = model.scorer.score(model.target, model.loaded.call, merged, {})
    if isinstance(outcome, Fault):
        if outcome.out_of_memory and merged[0].rows > 1:
            model.loaded.does_not_fit(merged[0].rows)
        fault = outcome._replace(error=failures.portable(outcome.error, "The shared model"))
        del outcome  # now, and not at the next collection: it holds the failed call's tensors
        return [fault] if len(batches) == 1 else [None] * len(batches)
    if len(batches) == 1:
        return [outcome.results[0]]
    results, outcomes = outcome.results[0], []
    for batch in batches:
        outcomes.append(pa.concat_arrays([results[: batch.rows]]))  # a copy, of only these rows
        results = results[batch.rows :]
    return outcomes
