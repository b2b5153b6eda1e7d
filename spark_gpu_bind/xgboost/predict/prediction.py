"""The Scorer of `transform`: a booster on the task's own GPU."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import Broadcast, TaskContext

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import arrays, formats
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference.contracts import Answer, Inline
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.results import to_arrow
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.roles import MARGIN
from spark_gpu_bind.xgboost.features.schema import Feature, alias

if TYPE_CHECKING:
    from xgboost import Booster

VALUE, RAW, CONTRIBUTIONS, LEAVES = "value", "raw", "contributions", "leaves"
BATCH_BYTES = 32 << 20
_MAX_BATCH_ROWS = 1 << 18  # Spark holds a batch's input rows until their results return


class Batch(NamedTuple):
    encoder: Encoder
    features: Any  # as the encoder staged them
    margins: NDArray[np.float32] | None


@dataclass(frozen=True)
class Prediction:
    booster: "bytes | Broadcast[bytes]"
    key: Hashable
    columns: Sequence[str]
    features: Sequence[Feature]
    width: int
    missing: float
    outputs: pa.StructType
    margin_column: str | None
    batch_size: int | None
    bad_rows = BadRows()

    @property
    def returns(self) -> pa.DataType:
        return self.outputs if self.outputs.num_fields > 1 else self.outputs[0].type

    def name_columns(self, count: int) -> Sequence[str]:
        return self.columns

    def open_format(self, device: Device) -> formats.NumpyFormat:
        return library.array_format(device)

    def load(self, device: Device) -> "Booster":
        saved = self.booster if isinstance(self.booster, bytes) else self.booster.value
        task = TaskContext.get()
        with library.refusing_fallback(device):
            booster = library.load_booster(saved)
            booster.set_param({"device": str(device), "nthread": task.cpus() if task else 1})
        return booster

    def check(self, booster: "Booster", device: Device) -> None:
        with library.refusing_fallback(device):
            library.require_on(device, booster)

    def inputs(self, first: pa.RecordBatch, target: formats.NumpyFormat) -> Inline:
        encoder = Encoder(self._sized(first), self.missing, target)
        rows = min(encoder.rows_within(BATCH_BYTES), _MAX_BATCH_ROWS)
        if self.outputs.get_field_index(CONTRIBUTIONS) >= 0:
            rows = max(min(rows, BATCH_BYTES // (4 * encoder.width)), 1)
        return Inline(
            (self.batch_size, sys.maxsize) if self.batch_size else (rows, 2 * BATCH_BYTES),
            lambda table: Batch(encoder, encoder.stage(table), self._margins(table)),
        )

    def _sized(self, first: pa.RecordBatch) -> list[Feature]:
        """A model from elsewhere knows only its total width."""
        unsized = [n for n, feature in enumerate(self.features) if feature.width is None]
        remainder = self.width - sum(feature.width or 0 for feature in self.features)
        features = list(self.features)
        for n in unsized:
            shape = arrays.row_shape(first[alias(n)]) if len(unsized) > 1 else (remainder,)
            features[n] = replace(features[n], width=(shape or (0,))[0])
        if (width := sum(feature.width or 0 for feature in features)) != self.width:
            lengths = {feature.name: feature.width for feature in features}
            raise DataError(
                f"The model takes {self.width} values, but its columns hold {width}: {lengths}. "
                "Give from_booster the features that the model was trained on."
            )
        return features

    def _margins(self, table: pa.Table) -> NDArray[np.float32] | None:
        if self.margin_column is None:
            return None
        margins = arrays.to_numpy(table[MARGIN], self.margin_column, dtype=np.float32)
        if np.isnan(margins).any():
            raise DataError(f"The base_margin column {self.margin_column!r} has nulls. Fill them.")
        return margins

    def call(self, booster: "Booster", batch: Batch, target: formats.NumpyFormat) -> list[pa.Array]:
        encoder = batch.encoder
        matrix, margins, device = encoder.assemble(batch.features), batch.margins, target.device
        formats.require_on(device, matrix, "A batch", "Remove the call that sets another device.")
        if margins is not None and not encoder.sparse:
            margins = target.upload(margins)
        copied, results = None, []
        with library.refusing_fallback(device):
            for output in self.outputs:
                # In place, XGBoost takes host data only on the CPU, and gives neither of the rest.
                if output.name in (VALUE, RAW) and not (encoder.sparse and device.is_gpu):
                    kind = "margin" if output.name == RAW else "value"
                    values = booster.inplace_predict(
                        matrix, predict_type=kind, base_margin=margins, validate_features=False
                    )
                else:
                    if copied is None:
                        copied = library.xgboost().DMatrix(
                            matrix,
                            base_margin=margins,
                            feature_types=booster.feature_types,
                            enable_categorical=True,
                        )
                    values = booster.predict(
                        copied,
                        output_margin=output.name == RAW,
                        pred_contribs=output.name == CONTRIBUTIONS,
                        pred_leaf=output.name == LEAVES,
                        validate_features=False,
                    )
                values = formats.download(values)
                if output.name == LEAVES:
                    values = values.reshape(matrix.shape[0], -1)
                results.append(to_arrow(values, output.type))
        return results

    def answer(self, results: list[pa.Array], batch: Batch, device: Device) -> Answer:
        if len(results) == 1:
            return Answer(results[0], {})
        return Answer(pa.StructArray.from_arrays(results, fields=list(self.outputs)), {})
