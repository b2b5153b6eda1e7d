"""From Arrow rows to a float32 matrix on a device, or to a sparse one on the host."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost.features.schema import CATEGORY, PACKED, SCALARS, Feature, alias

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

Floats = NDArray[np.float32]  # on a GPU, CuPy's array with the same interface
Matrix: TypeAlias = "Floats | csr_matrix"
Staged: TypeAlias = "list[Part] | csr_matrix"


class Part(NamedTuple):
    slots: NDArray[np.intp]  # the matrix columns that it fills
    values: Floats
    categorical: bool = False


class Encoder:
    """`stage` works on the host and `assemble` on the device, so that the two can overlap."""

    def __init__(self, features: Sequence[Feature], missing: float, target: NumpyFormat) -> None:
        self._features, self._missing, self.target = features, missing, target
        self._starts = [0, *itertools.accumulate(feature.width or 0 for feature in features)]
        self.width = self._starts[-1]
        self.sparse = any(feature.zero_is_missing for feature in features)
        self._scalars = [n for n, feature in enumerate(features) if feature.kind in SCALARS]
        self._vocabularies = {
            n: pa.array(feature.categories or (), pa.string())
            for n, feature in enumerate(features)
            if feature.kind == CATEGORY
        }

    @property
    def feature_types(self) -> list[str] | None:
        if not any(feature.is_categorical for feature in self._features):
            return None
        return ["qc"[f.is_categorical] for f in self._features for _ in range(f.width or 0)]

    def rows_within(self, max_bytes: int) -> int:
        dense_width = sum(f.width or 0 for f in self._features if not f.zero_is_missing)
        return max(max_bytes // (4 * max(dense_width, 1)), 1)

    def encode(self, table: pa.Table) -> Matrix:
        return self.assemble(self.stage(table))

    def stage(self, table: pa.Table) -> Staged:
        parts = [self._stage_scalars(table)] if self._scalars else []
        for position, feature in enumerate(self._features):
            if feature.kind not in SCALARS and not feature.zero_is_missing:
                parts.append(self._stage_column(table.column(alias(position)), position))
        return self._sparse_matrix(table, parts) if self.sparse else parts

    def assemble(self, staged: Staged) -> Matrix:
        if not isinstance(staged, list):
            return staged
        library = self.target.library
        blocks = [self._without_missing(self.target.upload(part.values), part) for part in staged]
        if len(blocks) == 1:
            return library.ascontiguousarray(blocks[0])
        matrix = library.empty((len(blocks[0]), self.width), np.float32)
        for part, block in zip(staged, blocks, strict=True):
            matrix[:, part.slots] = block
        return matrix

    def require_finite(self, matrix: Matrix, purpose: str) -> None:
        """Raises DataError, naming the first column with an infinite value."""
        library = self.target.library
        if hasattr(matrix, "indices"):
            slots = matrix.indices[np.isinf(matrix.data)]
        else:
            slots = library.flatnonzero(library.isinf(matrix).any(axis=0))
        if slots.size:
            feature = self._features[bisect.bisect_right(self._starts, int(slots.min())) - 1]
            raise DataError(
                f"Column {feature.name!r} has values that are infinite, or too large for float32, "
                f"which XGBoost cannot {purpose}. Clip them, or replace them with null."
            ) from None

    def _without_missing(self, block: Floats, part: Part) -> Floats:
        # Not left to XGBoost, which would also blank the category whose code equals `missing`.
        if not (part.categorical or math.isnan(self._missing)):
            block[block == np.float32(self._missing)] = np.nan
        return block

    def _stage_scalars(self, table: pa.Table) -> Part:
        slots, staging = np.take(self._starts, self._scalars), self.target.staging
        return Part(slots, arrays.to_numpy(table[PACKED], PACKED, slots.shape, np.float32, staging))

    def _stage_column(self, column: pa.ChunkedArray, position: int) -> Part:
        feature = self._features[position]
        slots = np.arange(self._starts[position], self._starts[position + 1])
        if feature.kind == CATEGORY:  # an unseen value gets no code, so it counts as missing
            column = pc.index_in(column.cast(pa.string()), self._vocabularies[position])
        if feature.zero_is_missing is None and _has_sparse_vectors(column):
            raise DataError(
                f"Column {feature.name!r} has sparse vectors, and the booster does not record what "
                "their zeros mean. Pass sparse=True to from_booster if it was trained on a sparse "
                "matrix, where zeros are missing, or sparse=False if they were values."
            )
        shape = () if feature.is_categorical else slots.shape
        values = arrays.to_numpy(column, feature.name, shape, np.float32, self.target.staging)
        return Part(slots, values.reshape(len(column), len(slots)), feature.is_categorical)

    def _sparse_matrix(self, table: pa.Table, parts: list[Part]) -> "csr_matrix":
        from scipy.sparse import csr_matrix

        empty = np.empty(0, np.int64)
        entries = [arrays.Entries(empty, empty, np.empty(0, np.float32))]
        for part in parts:
            values = self._without_missing(part.values, part)
            rows, columns = np.nonzero(~np.isnan(values))
            entries.append(arrays.Entries(rows, part.slots[columns], values[rows, columns]))
        for position, feature in enumerate(self._features):
            offset = 0
            for chunk in table.column(alias(position)).chunks if feature.zero_is_missing else ():
                rows, columns, values = arrays.nonzero_entries(
                    chunk, feature.width or 0, feature.name
                )
                kept = (values != np.float32(self._missing)) & ~np.isnan(values)
                start = self._starts[position]
                entries.append(
                    arrays.Entries(rows[kept] + offset, columns[kept] + start, values[kept])
                )
                offset += len(chunk)
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        return csr_matrix((values, (rows, columns)), (table.num_rows, self.width), np.float32)


def _has_sparse_vectors(column: pa.ChunkedArray) -> bool:
    return arrays.is_vector(column.type) and pc.min(pc.struct_field(column, "type")).as_py() == 0
