"""The Scorer of `predict_udf`: the user's own model, on the arrays of one library."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import formats
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Arguments, ColumnShapes, joined
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.pipeline import Steps
from spark_gpu_bind.inference.preparation import Preparation, Preparing
from spark_gpu_bind.inference.recovery import (
    BadRows,
    Batch,
    LoadedModel,
    Model,
    Recovery,
    Scored,
    Staged,
)
from spark_gpu_bind.inference.results import as_column

DEFAULT_BATCH_ROWS = 10_000
DEFAULT_ROWS_TO_PREPARE = 256  # a decoded row can be a hundred times its stored size
DEFAULT_BATCH_BYTES = 64 << 20
_Gathered = tuple[list[Arguments], dict[int, str]]


@dataclass(frozen=True)
class UserModel:
    loader: Callable[[Device], Model]
    returns: pa.DataType
    format: formats.Format
    batch_size: int | None
    columns: ColumnShapes
    key: str
    titles: Sequence[str] | None
    bad_rows: BadRows
    preparation: Preparation | None = None

    @property
    def batch_limits(self) -> tuple[int, int]:
        """Rows and bytes."""
        if self.batch_size:
            return self.batch_size, sys.maxsize
        rows = DEFAULT_ROWS_TO_PREPARE if self.preparation else DEFAULT_BATCH_ROWS
        return rows, DEFAULT_BATCH_BYTES

    def name_columns(self, count: int) -> Sequence[str]:
        for_each = [each for each in vars(self.columns).values() if hasattr(each, "__len__")]
        if not count or any(len(each) != count for each in for_each):
            raise SettingError(
                "Give at least one column, and as many `shapes` and `ragged` flags as columns."
            )
        return self.titles or [f"number {n + 1}" for n in range(count)]

    def open_format(self, device: Device) -> NumpyFormat:
        return formats.open_format(self.format, device)

    def load(self, device: Device) -> LoadedModel:
        model = self.loader(device)
        if not callable(model):
            raise SettingError(f"load(device) returned {model!r:.80}; it must return a callable.")
        if self.format == "torch":
            owner = getattr(model, "__self__", model)
            for parameter in getattr(owner, "parameters", tuple)():
                remedy = "Call .to(device) in load()."
                formats.require_within_task(device, parameter, "The model", remedy)
        return LoadedModel(model)

    def steps(self, first: pa.RecordBatch, target: NumpyFormat) -> Steps[LoadedModel, Batch[Any]]:
        if (preparing := self.start_preparing()) is None:
            stage = functools.partial(self.columns.stage, target)
            return self.recovering(
                target.device, stage, lambda model, batch: self.score(target, model, [batch], {})
            )
        gatherer = ThreadPoolExecutor(1, "spark-gpu-bind-gather")  # ends with its last reference

        def prepare(table: pa.Table) -> Future[_Gathered]:
            pieces = preparing.submit(table)

            def gather() -> _Gathered:
                parcels, errors, release = preparing.collect(pieces)
                batches = unpacked(parcels, target)
                release()
                return batches, errors

            return gatherer.submit(gather)

        def score(model: Model, gathering: Future[_Gathered]) -> Scored | Fault:
            return self.score(target, model, *gathering.result())

        return self.recovering(target.device, prepare, score, preparing)

    def start_preparing(self) -> Preparing | None:
        if self.preparation is None:
            return None
        return Preparing(self.preparation, self.columns, self.bad_rows.report)

    def recovering(
        self,
        device: Device,
        stage: Callable[[pa.Table], Staged],
        score: Callable[[Model, Staged], Scored | Fault],
        preparing: Preparing | None = None,
    ) -> Steps[LoadedModel, Batch[Staged]]:
        task = Recovery(self.bad_rows, device, self.returns, stage, score)
        steps = Steps(*self.batch_limits, task.stage, task.predict, task.require_few_errors)
        if preparing is None:
            return steps
        ahead = preparing.processes + 1
        return replace(steps, ahead=ahead, close=preparing.close, has_room=preparing.has_room)

    def score(
        self, target: NumpyFormat, model: Model, batches: list[Arguments], errors: dict[int, str]
    ) -> Scored | Fault:
        mode = target.library.no_grad if self.format == "torch" else contextlib.nullcontext
        results = []
        for batch in batches:
            try:
                with mode():
                    result = batch.give_to(model, target)
            except Exception as error:
                return failures.fault(error, target.device)
            # Its errors end the task: a model that returns a batch's mean would pass for one row.
            results.append(as_column(result, self.returns, batch.rows, target.device))
        return Scored(results, errors)


def unpacked(parcels: Iterable[Parcel], target: NumpyFormat) -> list[Arguments]:
    return joined((part for parcel in parcels for part in parcel.open()), target)
