"""The Scorer of `predict_udf`: the user's own model, on the arrays of one library."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from pyspark import TaskContext

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import formats
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.inference.arguments import Arguments, ColumnShapes
from spark_gpu_bind.inference.contracts import Answer, Inline, Inputs, Runner
from spark_gpu_bind.inference.counters import Counters
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.grouping import Grouping
from spark_gpu_bind.inference.image_inputs import ImagePreparation
from spark_gpu_bind.inference.pace import Pace, is_async
from spark_gpu_bind.inference.pieces import PieceInputs
from spark_gpu_bind.inference.preparation import Preparation, Preparers
from spark_gpu_bind.inference.results import Converter
from spark_gpu_bind.inference.splitter import Recipe
from spark_gpu_bind.inference.splitting import Split, Splitting
from spark_gpu_bind.inference.steps import Step
from spark_gpu_bind.spark.job_files import JobFiles

DEFAULT_BATCH_ROWS = 10_000
DEFAULT_ROWS_TO_PREPARE = 256  # a decoded row can be a hundred times its stored size
DEFAULT_BATCH_BYTES, _IMAGE_BATCH_BYTES = 64 << 20, 256 << 20
# With each_row, a slow row keeps its whole batch in memory.
_SINGLE_ROWS, _SINGLE_ROWS_TO_PREPARE, _SINGLE_ROW_BYTES = 256, 32, 4 << 20
_LEAST_HANDFUL, _MOST_HANDFUL = 64, 1024  # pieces from a splitter: about a batch
ZONE = "spark.sql.session.timeZone"


@dataclass
class UserModel:
    loader: Callable[[Device], object]
    returns: pa.DataType  # with `split`, for one piece
    format: formats.Format
    batch_size: int | None
    columns: ColumnShapes
    key: str
    titles: Sequence[str] | None
    bad_rows: BadRows
    preparation: Preparation | ImagePreparation | None = None
    zone: str = "UTC"
    pace: Pace = field(default_factory=Pace)
    split: Split | None = None
    group_by_length: bool = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if task := TaskContext.get():  # the session's zone may have changed since the call
            self.zone = task.getLocalProperty(ZONE) or self.zone

    @property
    def batch_limits(self) -> tuple[int, int]:
        """Rows and bytes."""
        if self.batch_size:
            return self.batch_size, sys.maxsize
        if self.pace.each_row:
            return _SINGLE_ROWS_TO_PREPARE if self.preparation else _SINGLE_ROWS, _SINGLE_ROW_BYTES
        rows = DEFAULT_ROWS_TO_PREPARE if self.preparation else DEFAULT_BATCH_ROWS
        if isinstance(self.preparation, ImagePreparation):
            rows = min(rows, max(_IMAGE_BATCH_BYTES // self.preparation.images.row_bytes, 1))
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

    def steps(self, counters: Counters) -> list[Step]:
        steps: list[Step] = []
        batch_rows = self.batch_limits[0]
        if split := self.split:
            handful = min(max(batch_rows, _LEAST_HANDFUL), _MOST_HANDFUL)
            recipe = Recipe(
                split.function, self.key, self.columns, split.form, self.bad_rows, handful,
                JobFiles.of_this_worker(),
            )  # fmt: skip
            steps.append(Splitting(recipe, split.processes, self.returns, counters))
        if self.group_by_length:
            steps.append(Grouping(batch_rows))
        return steps

    def inputs(self, first: pa.RecordBatch, runner: Runner) -> Inputs:
        limits, reader = self.batch_limits, self.split.form if self.split else self.columns
        if isinstance(self.preparation, Preparation):
            return Preparers(limits, self.preparation, self.key, reader, self.format == "torch")
        if self.preparation:
            files = first.select([0]) if self.split else first
            inputs = self.preparation.inputs(limits, files, runner)
        elif self.pace.each_row:
            inputs = Inline(limits, reader.stage_rows)
        else:
            inputs = Inline(limits, functools.partial(reader.stage, runner.target))
        return PieceInputs(inputs) if self.split else inputs

    def load(self, device: Device) -> object:
        if isinstance(self.preparation, ImagePreparation):
            self.preparation.start_decoder(device)
        return self.loader(device)

    def check(self, model: object, device: Device) -> None:
        if not callable(model):
            raise SettingError(f"load(device) gave {model!r:.80}; it must return a callable.")
        if self.pace.timeout and not is_async(model):
            raise SettingError(
                "`timeout` cancels a call, which needs a model that is an `async def`. Make it "
                "one, or leave `timeout` out and give the model's own client a time limit."
            )
        if self.format == "torch":
            owner = getattr(model, "__self__", model)
            for parameter in getattr(owner, "parameters", tuple)():
                remedy = "Call .to(device) in load()."
                formats.require_within_task(device, parameter, "The model", remedy)

    def call(self, model: Callable[..., object], batch: Arguments, target: NumpyFormat) -> object:
        with target.library.no_grad() if self.format == "torch" else contextlib.nullcontext():
            result = batch.give_to(model, target)
            return kept(result) if isinstance(result, Iterator) else result

    def answer(self, result: object, batch: Arguments, device: Device) -> Answer:
        return Converter(device, self.zone).answer(result, self.returns, batch.rows)


def kept(row: object) -> object:
    """A copy, since a generator or a model may fill one buffer for each row in turn."""
    if isinstance(row, dict):
        return {name: kept(value) for name, value in row.items()}
    if isinstance(row, Iterator):
        return list(map(kept, row))
    if isinstance(row, tuple | list) and type(row) in (tuple, list):
        return type(row)(each if isinstance(each, int | float) else kept(each) for each in row)
    return row.clone() if hasattr(row, "clone") else copy.copy(row)
