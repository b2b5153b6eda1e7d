"""A rank's rows as XGBoost's quantised matrices, built batch by batch."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xgboost
from numpy.typing import NDArray
from xgboost import DMatrix

from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.executor.folder import scratch_folder
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.roles import GROUP, LABEL, MARGIN, VALIDATION, WEIGHT
from spark_gpu_bind.xgboost.fit import rounds
from spark_gpu_bind.xgboost.fit.gpu_memory import Paging, free_bytes, paging
from spark_gpu_bind.xgboost.fit.labels import bounds
from spark_gpu_bind.xgboost.fit.statistics import rows_of
from spark_gpu_bind.xgboost.saved.description import Label

GPU_BATCH_BYTES, CPU_BATCH_BYTES = 256 << 20, 32 << 20
_RESIDENT_SHARE = 0.3  # of free GPU memory, for float rows kept between XGBoost's passes
Inputs = dict[str, object]  # one batch, as the arguments of DataIter's `input_data`


class _Feed(xgboost.DataIter):
    """XGBoost passes over the batches several times."""

    def __init__(self, batches: Callable[[], Iterable[Inputs]], **options: Any) -> None:
        super().__init__(**options)
        self._batches = batches
        self._pass: Iterator[Inputs] | None = None

    def reset(self) -> None:
        self._pass = None

    def next(self, input_data: Callable[..., None]) -> bool:
        self._pass = self._pass or iter(self._batches())
        if (batch := next(self._pass, None)) is not None:
            input_data(**batch)
        return batch is not None


@dataclass
class MatrixBuilder:
    """Feeds XGBoost the rows in `context.store`."""

    context: RankContext
    encoder: Encoder
    roles: Mapping[str, str]
    classes: Sequence[Label] | None
    censored: bool  # whether the label is a lower and an upper bound
    external: bool
    matrices: list[tuple[DMatrix, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.target, on_gpu = self.encoder.target, self.context.device.is_gpu
        self._paging = Paging(GPU_BATCH_BYTES if on_gpu else CPU_BATCH_BYTES, {}, {})
        if on_gpu and self.external:
            self._paging = paging(*self.target.library.cuda.runtime.memGetInfo())

    def build_all(self, options: Mapping[str, object], last: bool) -> None:
        """Make the training matrix and any validation matrix. The `last` call frees the rows."""
        self.matrices.clear()  # first, so that the GPU never holds two sets
        options = {**options, **self._paging.matrix, "enable_categorical": True}
        self.matrices.append((training := self._build(None, **options), rounds.TRAIN))
        if VALIDATION in self.roles:
            self.matrices.append((self._build(training, **options), rounds.VALIDATION))
        if last and not self.external:
            self.context.store.close()
        if self.context.device.is_gpu:
            self.target.library.get_default_memory_pool().free_all_blocks()
            self.target.library.get_default_pinned_memory_pool().free_all_blocks()

    def _build(self, reference: DMatrix | None, **options: Any) -> DMatrix:
        """The training matrix; or, given that, the validation matrix."""
        store, held_out = self.context.store, reference is not None
        ranked = None
        if GROUP in self.roles:
            batches = list(rows_of(store, held_out))
            ranked = pa.Table.from_batches(batches, None if batches else store.schema).sort_by(
                GROUP
            )

        def tables() -> Iterator[pa.Table]:
            return self._tables(rows_of(store, held_out) if ranked is None else ranked.to_batches())

        kept = list(map(self._encode, tables())) if self._fits_on_gpu() else []
        feed = _Feed(lambda: kept or map(self._encode, tables()), **self._cache())
        kind = xgboost.ExtMemQuantileDMatrix if self.external else xgboost.QuantileDMatrix
        try:
            matrix = kind(feed, ref=reference, **options)
        except xgboost.core.XGBoostError as error:
            if "contains `inf`" in str(error):  # it does not say where
                for table in tables():
                    self.encoder.require_finite(self.encoder.encode(table), "train on")
            raise
        kept.clear()
        if ranked is not None and ranked.num_rows:
            self._set_groups(matrix, ranked)
        return matrix

    def _cache(self) -> dict[str, object]:
        if not self.external:
            return {}
        folder = tempfile.TemporaryDirectory(dir=scratch_folder())
        self.context.on_success.callback(folder.cleanup)
        return {"cache_prefix": os.path.join(folder.name, "pages"), **self._paging.iterator}

    def _fits_on_gpu(self) -> bool:
        if self.external or self.encoder.sparse or not (free := free_bytes(self.target)):
            return False
        return 4 * self.context.rows * self.encoder.width < _RESIDENT_SHARE * free

    def _tables(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        size = min(self._paging.batch_bytes, GPU_BATCH_BYTES)
        empty = True
        for table in regroup_within(batches, self.encoder.rows_within(size), size):
            empty = False
            yield table
        if empty:  # it must still tell the others its number of columns
            yield self.context.store.schema.empty_table()

    def _encode(self, table: pa.Table) -> Inputs:
        self.context.reporter.note_activity()
        batch: Inputs = {"data": self.encoder.encode(table)}
        roles = (LABEL, MARGIN) if GROUP in self.roles else (LABEL, MARGIN, WEIGHT)
        numbers = {role: self._numbers(table, role) for role in roles if role in self.roles}
        if self.censored:
            times = bounds(numbers.pop(LABEL), self.roles[LABEL])
            numbers["label_lower_bound"], numbers["label_upper_bound"] = times
        for name, values in numbers.items():
            batch[name] = values if self.encoder.sparse else self.target.upload(values)
        return batch | {"feature_types": self.encoder.feature_types}

    def _numbers(self, table: pa.Table, role: str) -> NDArray[np.float32]:
        column = table.column(role)
        if role == LABEL and self.classes is not None:
            known = arrays.without_negative_zero(pa.array(self.classes).cast(column.type))
            codes = pc.index_in(arrays.without_negative_zero(column), known)
            if codes.null_count:
                stranger = column.filter(codes.is_null())[0].as_py()
                raise DataError(
                    f"The label {stranger!r} in column {self.roles[LABEL]!r} is not among the "
                    f"classes of the training rows, {list(self.classes[:20])}. Filter it out."
                )
            column = codes
        shapes = [peer.shapes[role] for peer in self.context.peers if role in peer.shapes]
        shape = tuple(shapes[0]) if shapes else ()
        return arrays.to_numpy(column, self.roles[role], shape, np.float32)

    def _set_groups(self, matrix: DMatrix, ranked: pa.Table) -> None:
        ids = ranked.column(GROUP)
        starts = np.flatnonzero([True, *pc.not_equal(ids[1:], ids[:-1]).to_pylist()])
        sizes = np.diff([*starts, len(ids)])
        matrix.set_group(sizes.astype(np.uint32))
        if WEIGHT in self.roles:
            weights = self._numbers(ranked, WEIGHT)
            if (np.repeat(weights[starts], sizes) != weights).any():
                raise DataError(
                    f"The weight column {self.roles[WEIGHT]!r} varies within a query, but XGBoost "
                    "weighs whole queries. Give every row of a query the same weight."
                )
            matrix.set_weight(weights[starts])
