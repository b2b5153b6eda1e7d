"""What the loop asks of a scorer: how a batch is made ready, and who runs the model."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.inference.counters import EngineWork
from spark_gpu_bind.inference.failures import BadRows, Fault, fault
from spark_gpu_bind.inference.pace import Pace


class Part(NamedTuple):
    """Some of a batch's rows."""

    rows: pa.Table
    ready: object  # for the runner, or a Fault


Piece = Part  # as image_inputs.py still calls it


class Answer(NamedTuple):
    results: pa.Array  # null where a row has an error
    errors: dict[int, str]  # by row

    @classmethod
    def joined(cls, parts: Sequence["Answer"]) -> "Answer":
        if len(parts) == 1:
            return parts[0]
        starts = itertools.accumulate((len(part.results) for part in parts), initial=0)
        pairs = zip(starts, parts, strict=False)
        errors = {start + row: text for start, part in pairs for row, text in part.errors.items()}
        return cls(pa.concat_arrays([part.results for part in parts]), errors)

    def part(self, start: int, rows: int) -> "Answer":
        errors = {n - start: text for n, text in self.errors.items() if 0 <= n - start < rows}
        return Answer(pa.concat_arrays([self.results.slice(start, rows)]), errors)  # a copy


class Inputs(Protocol):
    limits: tuple[int, int]  # a batch's rows and bytes
    width: int  # batches at once; with 1, the reading thread itself prepares them

    def prepare(self, table: pa.Table, searching: bool) -> list[Part]:
        """The rows, in order. While the loop is `searching` for a bad one, parts may be many."""

    def may_run_ahead(self) -> bool:
        """Whether there is room for further batches while the model loads."""

    def close(self) -> None: ...


class Runner(Protocol):
    device: Device
    target: NumpyFormat  # in whose host memory batches are staged
    width: int  # batches at once, known after `load`; with 1, the main thread itself runs them
    most_rows: int  # that are known to fit on the GPU

    @property
    def share_for_cores(self) -> float:
        """Of the JPEGs that the GPU could decode, if the model would otherwise wait for it."""

    def load(self, count: Callable[[EngineWork], None]) -> None:
        """A model with calls in flight has its work counted before each `run` returns."""

    def gather(self, parts: list[Any], /) -> object: ...
    def run(self, gathered: Any, started: Callable[[], None]) -> Answer | Fault:
        """With calls in flight, it tells when all of this batch's have `started`."""

    def close(self) -> None: ...


class Scorer(Protocol):
    """`predict_udf` and `XGBModel.transform` each bring one."""

    @property
    def key(self) -> Hashable: ...
    @property
    def returns(self) -> pa.DataType: ...
    @property
    def bad_rows(self) -> BadRows: ...
    @property
    def pace(self) -> Pace: ...
    def name_columns(self, count: int) -> Sequence[str]: ...
    def open_format(self, device: Device) -> NumpyFormat: ...
    def inputs(self, first: pa.RecordBatch, runner: Runner) -> Inputs: ...
    def load(self, device: Device) -> object:
        """The model, or a generator that yields it."""

    def check(self, model: Any, device: Device) -> None: ...
    def call(self, model: Any, batch: Any, target: NumpyFormat) -> object:
        """What this raises may be a row's fault."""

    def answer(self, result: Any, batch: Any, device: Device) -> Answer:
        """What this raises ends the task: a batch's mean would pass for one row's result."""


@dataclass
class Inline:
    """Inputs that the worker makes itself."""

    limits: tuple[int, int]
    stage: Callable[[pa.Table], object]
    width: int = 1

    def prepare(self, table: pa.Table, searching: bool) -> list[Part]:
        try:
            return [Part(table, self.stage(table))]
        except (ValueError, OverflowError) as error:  # ours, or of a value that Python lacks
            return [Part(table, fault(error, CPU))]

    def may_run_ahead(self) -> bool:
        return False

    def close(self) -> None:
        pass
