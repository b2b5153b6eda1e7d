"""The order in which a rank serves its rows. Every rule here is part of the checkpoints' format.

Spark has sorted the rows by their contents and dealt them out (driver/rows.py). The ranks then even
out their shares. An epoch's shuffle moves whole stretches of rows, and then the rows within a
window, so that it also suits rows that lie on disk.
"""

import base64
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_gpu_bind.data import contents
from spark_gpu_bind.data.regroup import joined
from spark_gpu_bind.data.store import RowStore, deserialize, serialize

STRETCH_BYTES, WINDOW_BYTES = 8 << 20, 256 << 20
MOST_MOVED_BYTES = 16 << 20  # between all ranks, since it goes through the driver to each
_BY_CONTENTS = "contents:"
Gather = Callable[[list[str] | None], Sequence[list[str] | None]]


def even_out(store: RowStore, rank: int, counts: list[int], gather: Gather) -> list[int]:
    """Hand the last few rows of the fuller ranks to the others. Returns the new counts."""
    share, extra = divmod(sum(counts), len(counts))
    wanted = [share + (each < extra) for each in range(len(counts))]
    if wanted == counts:
        return counts
    surplus = store.pop(max(counts[rank] - wanted[rank], 0))
    size = sum(contents.row_bytes(batch).sum() for batch in surplus)
    fits = size * len(counts) <= MOST_MOVED_BYTES
    offers = gather([base64.b64encode(serialize(b)).decode() for b in surplus] if fits else None)
    if None in offers:
        store.extend(surplus)
        return counts
    offered = [deserialize(base64.b64decode(text)) for offer in offers for text in offer or ()]
    missing = [max(want - has, 0) for want, has in zip(wanted, counts, strict=True)]
    store.extend(joined(offered).slice(sum(missing[:rank]), missing[rank]).to_batches())
    return wanted


@dataclass
class _Stretch:
    size: int = 0
    parts: list[tuple[int, slice]] = field(default_factory=list)  # of the store's blocks


class Order(NamedTuple):
    store: RowStore
    stretches: list[_Stretch]
    by_contents: bool

    def batches(self, shuffle_by: list[int] | None) -> Iterator[pa.RecordBatch]:
        if shuffle_by is None:
            yield from self.store.batches()
            return
        random = np.random.default_rng(shuffle_by)
        stretches = [self.stretches[n] for n in random.permutation(len(self.stretches))]
        windows = np.cumsum([stretch.size for stretch in stretches]) // WINDOW_BYTES
        for _, window in itertools.groupby(zip(windows, stretches, strict=True), lambda s: s[0]):
            parts = (part for _, stretch in window for part in stretch.parts)
            table = joined([self.store.read(block)[rows] for block, rows in parts])
            yield from table.take(random.permutation(table.num_rows)).to_batches()

    def digest(self) -> str:
        """Equal for orders that serve the same rows, shuffled or not."""
        if self.by_contents:
            return _BY_CONTENTS + contents.digest(self.store.batches())
        digest = hashlib.sha256()
        for stretch, batch in zip(self.stretches, self.store.batches(), strict=True):
            digest.update(stretch.size.to_bytes(8) + serialize(batch).to_pybytes())
        return digest.hexdigest()


def by_contents(store: RowStore) -> Order:
    """Stretches that end at the same rows whatever the route, and however it cut its blocks."""
    stretches: dict[int, _Stretch] = {}
    before = 0
    for block in sorted(store.sizes):
        sizes = contents.row_bytes(store.read(block))
        numbers = (before + sizes.cumsum() - sizes) // STRETCH_BYTES
        found, starts = np.unique(numbers, return_index=True)
        for number, edges in zip(found, itertools.pairwise([*starts, len(sizes)]), strict=True):
            stretch = stretches.setdefault(int(number), _Stretch())
            stretch.size += int(sizes[slice(*edges)].sum())
            stretch.parts.append((block, slice(*edges)))
        before += int(sizes.sum())
    return Order(store, list(stretches.values()), True)


def is_of_format_1(digest: str) -> bool:
    return not digest.startswith(_BY_CONTENTS)


def of_format_1(store: RowStore) -> Order:
    """A job keeps the order that it began with. In format 1, each block is a stretch."""
    blocks = sorted(store.sizes.items())
    return Order(store, [_Stretch(size, [(n, slice(None))]) for n, size in blocks], False)
