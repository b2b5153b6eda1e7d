"""A model's features in a pandas or Arrow table: `schema.match` and `projection`, with no Spark."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.columns import Columns
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.xgboost.features import local_columns, schema
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.local_table import LocalTable
from spark_gpu_bind.xgboost.features.schema import Feature


class Layout(NamedTuple):
    columns: Columns
    positions: list[int]  # of each feature's column


class Found(NamedTuple):
    """A column that is not plain numbers. Features are counted by their place in the model."""

    feature: int
    type: pa.DataType
    width: int | None  # only if the model does not know it


class Matcher:
    """Checks a table against a model. That takes longer than scoring a row, so it remembers."""

    def __init__(self, features: Sequence[Feature], inputs: int, missing: float) -> None:
        self.features, self.inputs, self._missing = features, inputs, missing
        self.layout = functools.lru_cache(self._layout)
        self.encoder = functools.lru_cache(self._encoder)

    def _layout(self, names: tuple[str, ...]) -> Layout:
        fields = [
            T.StructField(name, T.NullType(), metadata={"at": n}) for n, name in enumerate(names)
        ]
        # As by Spark's default, unless only a session that tells case apart can have trained it.
        case_sensitive = len({f.name.lower() for f in self.features}) < len(self.features)
        columns = Columns.of(fields, case_sensitive)
        return Layout(columns, [position(columns, f.name, "feature") for f in self.features])

    def takes_numbers(self, feature: Feature) -> bool:
        if feature.kind == schema.UNKNOWN:
            return feature.categories is None and not self.is_array(feature)
        return feature.kind == schema.NUMBER

    def is_array(self, feature: Feature) -> bool:
        if feature.kind == schema.UNKNOWN:
            return bool(feature.zero_is_missing) or len(self.features) == 1 < self.inputs
        return feature.kind in (schema.ARRAY, schema.VECTOR)

    def _encoder(self, others: tuple[Found, ...]) -> tuple[Encoder, list[Feature]]:
        fields = [T.StructField(feature.name, T.DoubleType()) for feature in self.features]
        for n, kind, _ in others:
            fields[n].dataType = local_columns.spark_type(kind, fields[n].name)
        matched = list(map(schema.matched, self.features, fields))
        features = schema.sized(matched, self.inputs, {n: width for n, _, width in others}.get)
        return Encoder(features, self._missing, NumpyFormat(CPU)), features


class LocalRows:
    """Raises DataError if a feature's column cannot be read, or its meaning has changed."""

    def __init__(self, table: LocalTable, positions: Sequence[int], matcher: Matcher) -> None:
        self._table, self._positions, numeric = table, positions, table.numeric()
        self._plain, self._others, found = [], {}, []
        for n, feature in enumerate(matcher.features):
            if numeric[positions[n]] and matcher.takes_numbers(feature):
                self._plain.append(n)  # they are read together, which is much quicker
                continue
            column = table.column(positions[n])
            column = local_columns.restored(column, feature, matcher.is_array(feature))
            shapes = () if feature.width else map(arrays.row_shape, column.chunks)
            found.append(Found(n, column.type, next(filter(None, shapes), (None,))[0]))
            self._others[n] = column
        self.encoder, self._features = matcher.encoder(tuple(found))

    def projected(self, part: slice) -> pa.Table:
        """Those rows as a task would get them."""
        features, plain = self._features, self._plain
        scalars = [n for n, feature in enumerate(features) if feature.kind in schema.SCALARS]
        numbers = np.empty((part.stop - part.start, len(scalars)), np.float32)
        if plain:
            with np.errstate(over="ignore"):  # Spark too makes it infinite
                values = self._table.numbers([self._positions[n] for n in plain], part)
            numbers[:, np.searchsorted(scalars, plain)] = values
        columns = {}
        for n, whole in self._others.items():
            rows, kind = whole[part], features[n].kind
            if kind in schema.SCALARS:
                numbers[:, scalars.index(n)] = local_columns.scalars(rows)
            elif kind == schema.CATEGORY:
                columns[schema.alias(n)] = rows
            else:
                columns[schema.alias(n)] = local_columns.as_float(rows)
        if scalars:
            packed = pa.FixedSizeListArray.from_arrays(numbers.ravel(), len(scalars))
            columns[schema.PACKED] = packed
        return pa.table(columns)


def position(columns: Columns, name: str, role: str) -> int:
    return int(columns.find(name, role).metadata["at"])
