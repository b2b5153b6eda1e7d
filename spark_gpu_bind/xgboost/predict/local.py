"""Score a pandas or Arrow table with no Spark, through the encoder that the tasks use."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gpu_bind import settings
from spark_gpu_bind.data.protocols import HostArray
from spark_gpu_bind.xgboost.features.encoder import Floats
from spark_gpu_bind.xgboost.features.few_rows import FewRows
from spark_gpu_bind.xgboost.features.local_rows import LocalRows, Matcher, position
from spark_gpu_bind.xgboost.features.local_table import LocalTable, Table, open_table
from spark_gpu_bind.xgboost.features.roles import LABEL, MARGIN
from spark_gpu_bind.xgboost.predict import predictor
from spark_gpu_bind.xgboost.predict.cpu_booster import cpu_booster
from spark_gpu_bind.xgboost.predict.outputs import Kind, outputs
from spark_gpu_bind.xgboost.predict.predictor import (
    CONTRIBUTIONS,
    LEAVES,
    RAW,
    VALUE,
    Request,
    Scores,
)
from spark_gpu_bind.xgboost.saved.description import Description, Label


class LocalModel:
    """What `predict` keeps between calls."""

    def __init__(self, saved: bytes, model: Description) -> None:
        self.saved, self.model = saved, model
        self._matcher = Matcher(model.features, model.inputs, model.missing)

    def __reduce__(self) -> tuple[object, ...]:
        return LocalModel, (self.saved, self.model)

    @functools.cached_property
    def _booster(self) -> Callable[[Request], Scores]:
        return cpu_booster(self.saved)

    @functools.cached_property
    def _few_rows(self) -> FewRows:
        return FewRows(self.model.features, self.model.inputs, self.model.missing)

    def predict(self, given: object, values: Mapping[str, object]) -> Table:
        """A table of the kind that was given. `values` are the model's parameters."""
        model, table = self.model, open_table(given)
        columns, positions = self._matcher.layout(table.names)
        added = outputs(model, values, columns)
        size = values["batch_size"]
        size = None if size is None else settings.count("batch_size", size)
        margins = None
        if values[MARGIN] is not None and table.rows:
            name = str(values[MARGIN])
            column = table.column(position(columns, name, MARGIN))
            margins = predictor.read_margins(column, name, model.outputs)
        label = table.column(position(columns, added.label, LABEL)) if added.label else None
        requests = self._requests(table, positions, size, margins, added.wanted)
        batches = list(map(self._booster, requests))
        scores = {name: _joined(name, batches, model) for name in added.wanted}
        kinds = added.columns.items()
        return table.alike({n: _built(kind, scores, added.classes, label) for n, kind in kinds})

    def _requests(
        self,
        table: LocalTable,
        positions: Sequence[int],
        size: int | None,
        margins: Floats | None,
        wanted: Sequence[str],
    ) -> Iterator[Request]:
        if not table.rows:
            return
        matrix = self._few_rows.matrix(table, positions)
        if matrix is not None and not np.isinf(matrix).any():
            yield Request(matrix, margins, wanted)
            return
        rows = LocalRows(table, positions, self._matcher)
        size = size or rows.encoder.rows_within(predictor.BATCH_BYTES)
        for start in range(0, table.rows, size):
            part = slice(start, min(start + size, table.rows))
            staged = rows.encoder.stage(rows.projected(part))
            own = None if margins is None else margins[part]
            yield predictor.request(rows.encoder, staged, own, wanted)


def _joined(name: str, batches: Sequence[Scores], model: Description) -> Floats:
    """One kind of score of all the batches, in the shape that `transform` gives it."""
    whole = np.concatenate([batch[name] for batch in batches] or [np.empty((0, 1), np.float32)])
    each = (model.outputs,) if model.outputs > 1 else ()
    shape = (*each, model.inputs + 1) if name == CONTRIBUTIONS else each
    return whole if name == LEAVES else whole.reshape(-1, *shape)


def _built(
    kind: Kind, scores: Scores, classes: Sequence[Label], label: pa.ChunkedArray | None
) -> HostArray:
    """An output column, as `transform` has the JVM build it."""
    value, single = scores[VALUE], scores[VALUE].ndim == 1
    if kind == "number":
        return value.astype(float)
    if kind == "decisions":
        return ((value[:, None] if single else value) > 0.5).astype(float)
    if kind == "probabilities":
        return (np.column_stack([np.float32(1) - value, value]) if single else value).astype(float)
    if kind == "margins":
        raw = scores[RAW]
        return (np.column_stack([-raw, raw]) if single else raw).astype(float)
    if kind in (CONTRIBUTIONS, LEAVES):
        return scores[kind].astype(np.int32) if kind == LEAVES else scores[kind]
    index = (value > 0.5).astype(int) if single else value.argmax(axis=1)
    if kind == "index":
        return index.astype(float)
    labels = np.array(classes, object if type(classes[0]) is str else None)
    return labels[index] if kind == "class" or label is None else _places(label, labels)


def _places(column: pa.ChunkedArray, labels: HostArray) -> HostArray:
    """Masked where a label is null, or is none of the classes."""
    if column.null_count == len(column) or pa.types.is_nested(column.type):
        return np.ma.masked_all(len(column))
    kind, places = pa.array(labels[:1]).type, {c: n for n, c in enumerate(labels.tolist())}
    distinct = column.unique()
    found = np.full(len(distinct), np.nan)
    for n, value in enumerate(distinct):
        with contextlib.suppress(pa.ArrowException):  # as Spark's try_cast
            found[n] = places.get(value.cast(kind, safe=False).as_py(), np.nan)
    return np.ma.masked_invalid(found[pc.index_in(column, distinct).to_numpy()])
