"""What only the rows can tell: vocabularies, classes, widths and sparsity, agreed by all ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.gang.placement import Peer
from spark_gpu_bind.xgboost.features.roles import LABEL, VALIDATION
from spark_gpu_bind.xgboost.features.schema import CATEGORY, VECTOR, Feature, alias
from spark_gpu_bind.xgboost.fit.labels import require_complete
from spark_gpu_bind.xgboost.saved.description import Label

WIDE_VECTOR = 1000
SPARSE_DENSITY = 0.25


def rows_of(store: RowStore, validation: bool) -> Iterator[pa.RecordBatch]:
    """The validation rows, or the training rows."""
    for batch in store.batches():
        if VALIDATION in store.schema.names:
            marks = batch.column(VALIDATION)
            yield batch.filter(marks if validation else pc.invert(marks))
        elif not validation:
            yield batch


@dataclass(frozen=True)
class Findings:
    """What one rank tells the others before training. It travels as JSON."""

    rows: int
    held_out: int
    distinct: dict[str, list[Label]] = field(default_factory=dict)  # of string columns and classes
    nonzero: dict[str, int] = field(default_factory=dict)  # entries in each wide vector column
    free_bytes: int | None = None  # on its GPU
    checksums: list[int] = field(default_factory=list)
    tracker: dict[str, int | str] | None = None  # from rank 0 of several


@dataclass(frozen=True)
class RowStatistics:
    """Counts on each rank, and then merges the counts."""

    roles: Mapping[str, str]
    censored: bool
    classifies: bool
    max_categories: int

    def widths(self, features: Sequence[Feature], peers: Sequence[Peer]) -> list[Feature]:
        """The features, with the lengths of arrays and vectors filled in."""
        shapes = {name: shape for peer in reversed(peers) for name, shape in peer.shapes.items()}
        sized = []
        for position, feature in enumerate(features):
            width = feature.width or shapes.get(alias(position), [0])[0]
            if not width and any(peer.rows for peer in peers):
                raise DataError(f"Column {feature.name!r} is null or empty in all rows. Drop it.")
            sized.append(replace(feature, width=width))
        return sized

    def of_rank(self, store: RowStore, features: Sequence[Feature]) -> Findings:
        """Check this rank's rows, and count them."""
        for batch in store.batches():
            require_complete(self.roles, self.censored, batch)
        open_ended = {
            alias(n): feature.name
            for n, feature in enumerate(features)
            if feature.kind == CATEGORY and feature.categories is None
        }
        if self.classifies:
            open_ended[LABEL] = self.roles[LABEL]
        distinct: dict[str, set[Label]] = {key: set() for key in open_ended}
        nonzero = {alias(n): 0 for n, feature in enumerate(features) if feature.kind == VECTOR}
        rows = 0
        for batch in rows_of(store, validation=False):
            rows += batch.num_rows
            for key, seen in distinct.items():
                seen.update(
                    pc.unique(arrays.without_negative_zero(batch.column(key)))
                    .drop_null()
                    .to_pylist()
                )
                self._require_few(open_ended[key], seen)
            for n, feature in enumerate(features):
                if feature.kind == VECTOR and (feature.width or 0) > WIDE_VECTOR:
                    entries = arrays.nonzero_entries(
                        batch[alias(n)], feature.width or 0, feature.name
                    )
                    nonzero[alias(n)] += len(entries.values)
        found = {key: list(seen) for key, seen in distinct.items()}
        return Findings(rows, store.rows - rows, found, nonzero)

    def merge(
        self,
        features: Sequence[Feature],
        findings: Sequence[Findings],
        sparse: bool | None,
        settled: bool,
    ) -> tuple[list[Feature], list[Label] | None]:
        """The finished features, and the classes."""
        rows = sum(found.rows for found in findings)
        if not rows:
            raise DataError("There are no rows to train on. Check the input's filters.")

        def vocabulary(key: str, name: str) -> list[Label]:
            values = {value for found in findings for value in found.distinct[key]}
            self._require_few(name, values)
            return sorted(values)

        finished = []
        for position, feature in enumerate(features):
            key, width = alias(position), feature.width or 0
            if key in findings[0].distinct:
                feature = replace(
                    feature, categories=tuple(map(str, vocabulary(key, feature.name)))
                )
            elif feature.kind == VECTOR and not settled:
                nonzero = sum(found.nonzero[key] for found in findings)
                thin = width > WIDE_VECTOR and nonzero < SPARSE_DENSITY * rows * width
                feature = replace(feature, zero_is_missing=thin if sparse is None else sparse)
            finished.append(feature)
        return finished, vocabulary(LABEL, self.roles[LABEL]) if self.classifies else None

    def _require_few(self, name: str, values: set[Label]) -> None:
        if len(values) > self.max_categories:
            raise DataError(
                f"Column {name!r} has more than {self.max_categories} distinct values. Leave it "
                "out if it is an id, group its rare values, or raise max_categories."
            )
