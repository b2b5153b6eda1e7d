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
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.image_inputs import ImagePreparation
from spark_gpu_bind.inference.pace import Pace, is_async
from spark_gpu_bind.inference.preparation import Preparation, Preparers
from spark_gpu_bind.inference.results import Converter

DEFAULT_BATCH_ROWS = 10_000
DEFAULT_ROWS_TO_PREPARE = 256  # a decoded row can be a hundred times its stored size
DEFAULT_BATCH_BYTES, _IMAGE_BATCH_BYTES = 64 << 20, 256 << 20
# With each_row, a slow row keeps its whole batch in memory.
_SINGLE_ROWS, _SINGLE_ROWS_TO_PREPARE, _SINGLE_ROW_BYTES = 256, 32, 4 << 20
ZONE = "spark.sql.session.timeZone"


@dataclass
class UserModel:
    loader: Callable[[Device], object]
    returns: pa.DataType
    format: formats.Format
    batch_size: int | None
    columns: ColumnShapes
    key: str
    titles: Sequence[str] | None
    bad_rows: BadRows
    preparation: Preparation | ImagePreparation | None = None
    zone: str = "UTC"
    pace: Pace = field(default_factory=Pace)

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

    def inputs(self, first: pa.RecordBatch, runner: Runner) -> Inputs:
        if isinstance(self.preparation, ImagePreparation):
            return self.preparation.inputs(self.batch_limits, first, runner)
        if self.preparation is None and self.pace.each_row:
            return Inline(self.batch_limits, self.columns.stage_rows)
        if self.preparation is None:
            return Inline(self.batch_limits, functools.partial(self.columns.stage, runner.target))
        for_torch = self.format == "torch"
        return Preparers(self.batch_limits, self.preparation, self.key, self.columns, for_torch)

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
