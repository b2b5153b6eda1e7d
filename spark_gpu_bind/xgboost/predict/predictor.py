"""A booster that scores matrices: in a task of `transform`, or for `predict` with no Spark."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import arrays, formats
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.encoder import Encoder, Floats, Matrix, Staged
from spark_gpu_bind.xgboost.features.local_columns import as_float

VALUE, RAW, CONTRIBUTIONS, LEAVES = "value", "raw", "contributions", "leaves"
BATCH_BYTES = 32 << 20
Scores = dict[str, Floats]  # on the host


class Request(NamedTuple):
    matrix: Matrix
    margins: Floats | None
    wanted: Sequence[str]


def request(
    encoder: Encoder, staged: Staged, margins: Floats | None, wanted: Sequence[str]
) -> Request:
    """A staged batch, on the encoder's device."""
    matrix = encoder.assemble(staged)
    if CONTRIBUTIONS in wanted or LEAVES in wanted:
        encoder.require_finite(matrix, "give contributions or leaves for")
    if margins is not None and not encoder.sparse:
        margins = encoder.target.upload(margins)
    return Request(matrix, margins, wanted)


def read_margins(column: pa.ChunkedArray, name: str, outputs: int) -> Floats:
    """Raises DataError unless every row has a number for each of the model's outputs."""
    margins = np.empty(0, np.float32)
    if arrays.numeric_dtype(column.type) is not None and not column.null_count:
        margins = arrays.to_numpy(as_float(column), name, dtype=np.float32)
    if margins.size != outputs * len(column) or np.isnan(margins).any():
        each = "a number" if outputs == 1 else f"an array of {outputs} numbers"
        raise DataError(
            f"The base_margin column {name!r} has nulls, or the wrong type or length (it is "
            f"{column.type}). Give {each} in every row."
        )
    return margins


class Predictor:
    """Threads may share it. With `threads` of 0, XGBoost uses every core."""

    def __init__(self, saved: bytes, device: Device, threads: int) -> None:
        self.booster, self._device, self._threads = library.load_booster(saved), device, threads
        self.booster.set_param({"device": str(device), "nthread": threads})

    def __call__(self, request: Request) -> Scores:
        (matrix, margins, wanted), booster = request, self.booster
        # In place, XGBoost takes host data only on the CPU, and gives no contributions or leaves.
        on_device = not self._device.is_gpu or formats.location(matrix) is not None
        scores = {
            name: booster.inplace_predict(
                matrix, predict_type=kind, base_margin=margins, validate_features=False
            )
            for name, kind in {VALUE: "value", RAW: "margin"}.items()
            if on_device and name in wanted
        }
        if others := [name for name in wanted if name not in scores]:
            types = {"feature_types": booster.feature_types, "enable_categorical": True}
            copied = library.xgboost().DMatrix(
                matrix, base_margin=margins, nthread=self._threads, **types
            )
        for name in others:
            scores[name] = booster.predict(
                copied,
                output_margin=name == RAW,
                pred_contribs=name == CONTRIBUTIONS,
                pred_leaf=name == LEAVES,
                validate_features=False,
            )
        if LEAVES in scores:  # one tree's come back flat
            scores[LEAVES] = scores[LEAVES].reshape(matrix.shape[0], -1)
        return {name: formats.download(values) for name, values in scores.items()}
