"""A rank's training or validation rows, served in as many steps as every other rank takes."""

import math
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import pyarrow as pa

from spark_gpu_bind import settings
from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.data.regroup import regroup, step_sizes
from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.errors import DataError, SettingError, did_you_mean
from spark_gpu_bind.gang.rank import order
from spark_gpu_bind.gang.rank.passes import Loop, Passes, series_of

Batch = dict[str, Any]  # of NumPy, CuPy or PyTorch arrays, or lists
_SHARDERS = ("IterableDatasetShard.", "DataLoaderDispatcher.")  # Accelerate's


class Choice(NamedTuple):
    """Which columns to serve, and how."""

    names: dict[str, str]  # as asked for -> as stored
    ragged: set[str]
    shapes: dict[str, list[int]]

    def batch(self, table: pa.Table, target: NumpyFormat) -> Batch:
        return {
            asked: target.upload(
                target.stage(table[name], name, ragged=True)
                if name in self.ragged
                else target.stage(table[name], name, self.shapes.get(name))
            )
            for asked, name in self.names.items()
        }


@dataclass
class Split:
    name: str
    store: RowStore
    rank: int
    counts: list[int]  # each rank's rows
    shapes: dict[str, list[int]]
    passes: Passes
    even_out_by: order.Gather | None  # None to keep the shares as they came
    _order: order.Order | None = None
    _pid: int = field(default_factory=os.getpid)

    def settle(self, saved_digest: str | None = None) -> order.Order:
        """Fix the order, as a checkpoint's rows had it. All ranks make the first call together."""
        if self._order is None and saved_digest and order.is_of_format_1(saved_digest):
            self._order = order.of_format_1(self.store)
        elif self._order is None:
            if self.even_out_by:
                self.counts = order.even_out(self.store, self.rank, self.counts, self.even_out_by)
            self._order = order.by_contents(self.store)
        self.even_out_by = None  # a DataLoader may pickle this for its workers
        return self._order

    def choose(self, columns: Sequence[str] | None, ragged: bool | Sequence[str]) -> Choice:
        names = self._column_names(columns)
        lists = {field.name for field in self.store.schema if arrays.is_list(field.type)}
        if not ragged or ragged is True:
            return Choice(names, lists if ragged else set(), self.shapes)
        chosen = set(self._column_names(ragged).values())
        if others := chosen - lists:
            raise DataError(f"Column {min(others)!r} holds no arrays. Leave it out of `ragged`.")
        return Choice(names, chosen, self.shapes)

    def require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise SettingError(
                "ctx.batches was used in a child process, where every copy would repeat the "
                "same rows. Use it in the rank itself; for a DataLoader, use num_workers=0, or "
                "ctx.dataset."
            )

    def _column_names(self, columns: Sequence[str] | None) -> dict[str, str]:
        known = self.store.schema.names
        if not known:
            raise DataError("There are no rows to batch. Pass a DataFrame to run().")
        by_lower_case = {name.lower(): name for name in known}
        names = {}
        for asked in [columns] if isinstance(columns, str) else columns or known:
            names[asked] = asked if asked in known else by_lower_case.get(asked.strip().lower(), "")
            if not names[asked]:
                hint = did_you_mean(asked, known)
                raise DataError(f"Column {asked!r} is absent.{hint} Use: {', '.join(known)}.")
        return names


@dataclass(frozen=True)
class Epochs:
    """A split's rows in steps of at most `size`. With a seed, each epoch has its own order."""

    split: Split
    size: int
    seed: int | None
    drop_last: bool

    def __post_init__(self) -> None:
        self.split.passes.in_use = True

    @property
    def steps(self) -> int:
        counts = self.split.counts
        return min(counts) // self.size if self.drop_last else math.ceil(max(counts) / self.size)

    def sizes(self, rank: int) -> list[int]:
        if self.drop_last:
            return [self.size] * self.steps
        return step_sizes(self.split.counts[rank], self.steps, self.size)

    def tables(self, epoch: int) -> Iterator[pa.Table]:
        split, sizes = self.split, self.sizes(self.split.rank)
        if len(split.counts) > 1 and caller(*_SHARDERS):
            raise SettingError(
                "Accelerate, which Transformers' Trainer uses, would shard this rank's rows again, "
                "and most would never be trained on. Give it ctx.dataset(...) itself, unwrapped, "
                "and do other work on the rows in the collate function."
            )
        shuffle_by = None if self.seed is None else [self.seed, split.rank, epoch + 1]
        tables = regroup(split.settle().batches(shuffle_by), filter(None, sizes))
        return (next(tables) if rows else split.store.schema.empty_table() for rows in sizes)

    def loop(self, epochs: int = 1) -> Loop:
        kind = f"{self.size}" + (
            f", shuffle=True, seed={self.seed}" if self.seed is not None else ""
        )
        kind += ", drop_last=True" if self.drop_last else ""
        resumes = self.split.name == "train"
        return Loop(series_of(self.split.name, self.seed), kind * resumes, epochs, self.steps)

    def set_epoch(self, epoch: int) -> None:
        epoch = settings.count("epoch", epoch, least=0)
        self.split.passes.set_epoch(series_of(self.split.name, self.seed), epoch)


def caller(*functions: str) -> FrameType | None:
    """The innermost frame of a function whose qualified name begins with one of these."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code.co_qualname.startswith(functions)), None)
