"""A row's way through a scoring task: source, batch, device, model, column.

`predict_udf` and `XGBModel.transform` each bring a Scorer, and share the rest.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.binding.cache import cached_on
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.executor.decorator import task_device

Model = TypeVar("Model")
Staged = TypeVar("Staged")


@dataclass(frozen=True)
class Steps(Generic[Model, Staged]):
    """How large a task's batches are, and what is done with each."""

    rows: int
    max_bytes: int
    stage: Callable[[pa.Table], Staged]  # on the host, while the batch before is on the device
    predict: Callable[[Model, Staged], pa.Array]
    finish: Callable[[], None] = lambda: None  # after the partition's last batch
    ahead: int = 1  # batches that are staged before the oldest result is awaited
    close: Callable[[], None] = lambda: None  # however the task ends
    has_room: Callable[[], bool] = lambda: False  # for more than `ahead`, while the model loads


class Scorer(Protocol[Model, Staged]):
    @property
    def key(self) -> Hashable:
        """Names the model in a worker's cache."""

    def name_columns(self, count: int) -> Sequence[str]: ...
    def open_format(self, device: Device) -> NumpyFormat: ...
    def load(self, device: Device) -> Model: ...
    def steps(self, first: pa.RecordBatch, target: NumpyFormat) -> Steps[Model, Staged]: ...


def score(
    scorer: Scorer[Model, Staged], on_gpu: bool, may_lease: bool, source: Iterator[list[pa.Array]]
) -> Iterator[pa.Array]:
    """A result for each of the source's rows, in batches of the scorer's own size."""
    device = task_device(may_lease) if on_gpu else CPU
    target, compute = scorer.open_format(device), _compute_thread(os.getpid())
    # On the thread that will call it, since frameworks keep their modes for each thread.
    loading = compute.submit(cached_on, device, scorer.key, lambda: scorer.load(device))
    yield from flow(scorer, source, lambda first: scorer.steps(first, target), loading, compute)


def flow(
    scorer: Scorer[Model, Staged],
    source: Iterator[list[pa.Array]],
    steps_for: Callable[[pa.RecordBatch], Steps[Model, Staged]],
    loading: Future[Model],
    compute: Executor,
) -> Iterator[pa.Array]:
    """Stages batches on this thread while `compute` predicts, and yields results in order."""
    batches = (pa.record_batch(each, list(scorer.name_columns(len(each)))) for each in source)
    if (first := next(batches, None)) is None:
        loading.result()
        return
    steps = steps_for(first)
    running: collections.deque[Future[pa.Array]] = collections.deque()

    def predict(staged: Staged) -> pa.Array:
        return steps.predict(loading.result(), staged)

    try:
        for table in regroup_within(itertools.chain([first], batches), steps.rows, steps.max_bytes):
            running.append(compute.submit(predict, steps.stage(table)))
            del table
            if len(running) > steps.ahead and not loading.done() and steps.has_room():
                continue
            while len(running) > steps.ahead:
                yield running.popleft().result()
        while running:
            result = running.popleft().result()
            if not running:
                steps.finish()
            yield result
    finally:
        for unwanted in running:
            unwanted.cancel()
        steps.close()


@functools.cache
def _compute_thread(pid: int) -> ThreadPoolExecutor:
    # One for the worker's life: libraries keep buffers and settings for each thread.
    return ThreadPoolExecutor(1, "spark-gpu-bind-compute")
