"""The Scorer of `transform`: a booster on the task's own GPU."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark import Broadcast, TaskContext

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import arrays, formats
from spark_gpu_bind.inference.contracts import Answer, Inline, Runner
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.pace import Pace
from spark_gpu_bind.inference.results import to_arrow
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.encoder import Encoder, Floats, Staged
from spark_gpu_bind.xgboost.features.roles import MARGIN
from spark_gpu_bind.xgboost.features.schema import Feature, alias, sized
from spark_gpu_bind.xgboost.predict import predictor
from spark_gpu_bind.xgboost.predict.predictor import BATCH_BYTES, CONTRIBUTIONS, Predictor, Scores

_MAX_BATCH_ROWS = 1 << 18  # Spark holds a batch's input rows until their results return
Batch = tuple[Encoder, Staged, Floats | None]  # the last are the margins


@dataclass(frozen=True)
class Prediction:
    booster: "bytes | Broadcast[bytes]"
    key: Hashable
    columns: Sequence[str]
    features: Sequence[Feature]
    width: int
    scores: int  # for each row
    missing: float
    outputs: pa.StructType
    margin_column: str | None
    batch_size: int | None
    bad_rows = BadRows()
    pace = Pace()

    @property
    def returns(self) -> pa.DataType:
        return self.outputs if self.outputs.num_fields > 1 else self.outputs[0].type

    def name_columns(self, count: int) -> Sequence[str]:
        return self.columns

    def open_format(self, device: Device) -> formats.NumpyFormat:
        return library.array_format(device)

    def load(self, device: Device) -> Predictor:
        saved = self.booster if isinstance(self.booster, bytes) else self.booster.value
        task = TaskContext.get()
        with library.refusing_fallback(device):
            return Predictor(saved, device, task.cpus() if task else 1)

    def check(self, model: Predictor, device: Device) -> None:
        with library.refusing_fallback(device):
            library.require_on(device, model.booster)

    def inputs(self, first: pa.RecordBatch, runner: Runner) -> Inline:
        target = runner.target
        features = sized(
            self.features, self.width, lambda n: (arrays.row_shape(first[alias(n)]) or [None])[0]
        )
        encoder, name = Encoder(features, self.missing, target), self.margin_column
        rows = min(encoder.rows_within(BATCH_BYTES), _MAX_BATCH_ROWS)
        if self.outputs.get_field_index(CONTRIBUTIONS) >= 0:
            rows = max(min(rows, BATCH_BYTES // (4 * encoder.width)), 1)

        def stage(table: pa.Table) -> Batch:
            margins = predictor.read_margins(table[MARGIN], name, self.scores) if name else None
            return encoder, encoder.stage(table), margins

        limits = (self.batch_size, sys.maxsize) if self.batch_size else (rows, 2 * BATCH_BYTES)
        return Inline(limits, stage)

    def call(self, model: Predictor, batch: Batch, target: formats.NumpyFormat) -> Scores:
        asked = predictor.request(*batch, [output.name for output in self.outputs])
        remedy = "Remove the call that sets another device."
        formats.require_on(target.device, asked.matrix, "A batch", remedy)
        with library.refusing_fallback(target.device):
            return model(asked)

    def answer(self, scores: Scores, batch: Batch, device: Device) -> Answer:
        columns = [to_arrow(scores[output.name], output.type) for output in self.outputs]
        if len(columns) == 1:
            return Answer(columns[0], {})
        return Answer(pa.StructArray.from_arrays(columns, fields=list(self.outputs)), {})
