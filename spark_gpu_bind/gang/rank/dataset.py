"""A rank's rows as a PyTorch dataset, in one order with or without a DataLoader's workers."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from spark_gpu_bind import patches
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import TorchFormat
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.gang.rank.passes import DATASET, Loop
from spark_gpu_bind.gang.rank.split import Batch, Choice, Epochs, caller

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_serials = itertools.count(1)
_datasets: "weakref.WeakValueDictionary[int, RankDataset]" = weakref.WeakValueDictionary()


class RankDataset(IterableDataset):  # type: ignore[misc]
    """What `RankContext.dataset` returns. Its items are dictionaries, with tensors on the host."""

    def __init__(
        self, source: Epochs, choice: Choice, pad: Mapping[str, float], items: str
    ) -> None:
        self.source, self._choice, self._pad = source, choice, pad
        self._items = items  # "rows", "batches", or "lists" of rows for a trainer's own collator
        self.loop = self._new_loop()  # the latest
        # For workers: a loop's serial number and its epoch. Persistent ones read shared memory.
        self._told: list[int] | None = None
        self._told_again: torch.Tensor | None = None
        self._used_in_worker = self._fills = False
        _datasets[next(_serials)] = self

    def __len__(self) -> int:
        return self.source.split.store.rows if self._items == "rows" else self.source.steps

    def __iter__(self) -> Iterator[object]:
        self._require_equal_steps()
        if (worker := get_worker_info()) is None:
            return self._pass()
        tables = self.source.tables(self._epoch_in_worker())
        return self._converted(itertools.islice(tables, worker.id, None, worker.num_workers))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, which otherwise follows from the loops before it.

        Args:
            epoch: Its number, from 0.
        """
        if not caller("DataLoaderShard.__iter__"):  # whose own count starts at 0 after a resume
            self.source.set_epoch(epoch)
        self._told = [next(_serials), epoch]

    def collate(self, rows: Sequence[Batch]) -> Batch:
        """Join single rows into a batch, as a DataLoader's `collate_fn`.

        Args:
            rows: Items of this dataset.

        Returns:
            Numbers as one tensor, and text and bytes as lists. Ragged arrays are lists of tensors,
            or one tensor if `pad` names their column.
        """
        batch: Batch = {name: [row[name] for row in rows] for name in rows[0]}
        for name, values in batch.items():
            if torch.is_tensor(values[0]) and self._choice.names[name] not in self._choice.ragged:
                batch[name] = torch.stack(values)
        return self._padded(batch)

    def in_equal_steps(self, loader: DataLoader, drop_last: bool, fills: bool) -> DataLoader:
        """A loader like the given one of this dataset, with as many steps on every rank.

        Args:
            loader: It may batch the dataset's rows itself.
            drop_last: Whether such a loader serves only full batches.
            fills: Whether a step without rows gets a repeated one, which the caller leaves out.

        Raises:
            SettingError: Both batch the rows, in other sizes.
        """
        if (size := loader.batch_size) is None:
            return loader
        if self._items != "rows" and self.source.size != size:
            raise SettingError(
                f"The dataset's batch_size is {self.source.size}, and the trainer's {size}. "
                "Leave it out of ctx.dataset."
            )
        source = replace(self.source, size=size, drop_last=drop_last or self.source.drop_last)
        steps = RankDataset(source, self._choice, self._pad, "lists")
        steps._fills = fills and min(source.split.counts) > 0
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        return DataLoader(steps, batch_size=None, collate_fn=loader.collate_fn, **options)

    def _new_loop(self) -> Loop:
        loop = self.source.loop()
        return replace(loop, kind=loop.kind and DATASET, steps=sys.maxsize)

    def _pass(self) -> Iterator[object]:
        passes = self.source.split.passes
        with passes.looping(self._new_loop()) as loop:
            self.loop = loop
            for item in self._converted(self.source.tables(loop.first)):
                passes.took(loop)
                yield item
            loop.epoch = 1

    def _tell_workers(self, loop: Loop, loader: DataLoader) -> None:
        self.loop, self._told = loop, [next(_serials), loop.first]
        if self._items == "rows" and loader.dataset is self and loader.batch_size:
            self.source = replace(self.source, size=loader.batch_size)  # a worker's turn
        if loader.persistent_workers:
            if self._told_again is None:
                self._told_again = torch.zeros(2, dtype=torch.int64).share_memory_()
            self._told_again[:] = torch.tensor(self._told)

    def _epoch_in_worker(self) -> int:
        if self.source.seed is None:
            return 0
        if self._told is None:
            raise SettingError(
                "This loader's workers cannot know which epoch to shuffle for. Call the dataset's "
                "set_epoch(epoch) before each loop, or use torch.utils.data.DataLoader."
            )
        if self._used_in_worker:
            news = self._told if self._told_again is None else self._told_again.tolist()
            self._told = news if news[0] > self._told[0] else [self._told[0], self._told[1] + 1]
        self._used_in_worker = True
        return self._told[1]

    def _converted(self, tables: Iterator[pa.Table]) -> Iterator[object]:
        if self._fills:
            filling = pa.Table.from_batches([next(self.source.split.store.batches())[:1]])
            tables = (table if table.num_rows else filling for table in tables)
        batches = (self._choice.batch(table, TorchFormat(CPU)) for table in tables)
        if self._items == "batches":
            return map(self._padded, batches)
        lists = map(_rows, batches)
        return lists if self._items == "lists" else itertools.chain.from_iterable(lists)

    def _padded(self, batch: Batch) -> Batch:
        for name in self._pad.keys() & batch.keys():
            if any(row is None for row in batch[name]):
                raise DataError(
                    f"Column {name!r} has a null, which cannot be padded. Filter it out."
                )
            batch[name] = torch.nn.utils.rnn.pad_sequence(batch[name], True, self._pad[name])
        return batch

    def _require_equal_steps(self) -> None:
        counts = self.source.split.counts
        if self._items == "rows" and len(set(counts)) > 1:
            raise SettingError(
                f"The ranks hold {min(counts)} to {max(counts)} rows, so a DataLoader could give "
                "them different numbers of steps, and they would hang. Use "
                "DataLoader(ctx.dataset(batch_size=N), batch_size=None)."
            )
        if self._items != "rows" and min(counts) < len(self) and not self._fills:
            raise DataError(
                f"A rank holds {min(counts)} rows for {len(self)} steps, and a trainer cannot take "
                "an empty batch. Turn on drop_last, raise batch_size, or use fewer workers."
            )


def _rows(batch: Batch) -> list[Batch]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


@functools.cache
def count_epochs_outside_workers() -> None:
    """A worker's copy of a dataset forgets its loops, so the loader's process counts them."""
    stock = DataLoader.__iter__

    def through_workers(loader: DataLoader, datasets: list[RankDataset]) -> Iterator[object]:
        passes, loops = datasets[0].source.split.passes, dict[str, Loop]()
        with contextlib.ExitStack() as running:
            for dataset in datasets:
                if (loop := dataset._new_loop()).series not in loops:
                    loops[loop.series] = running.enter_context(passes.looping(loop))
                dataset._tell_workers(loops[loop.series], loader)
            for item in stock(loader):
                for loop in loops.values():
                    passes.took(loop)
                yield item
            for loop in loops.values():
                loop.epoch = 1

    @functools.wraps(stock)
    def iterate(loader: DataLoader) -> object:
        given = loader.dataset
        held = [given, *getattr(given, "__dict__", {}).values()]
        # The user's own dataset may also reach any of ours in a way that cannot be seen.
        ours = [each for each in held if isinstance(each, RankDataset)] or list(_datasets.values())
        if ours and loader.num_workers and isinstance(given, IterableDataset):
            return through_workers(loader, ours)
        return stock(loader)

    patches.install("torch.utils.data.DataLoader.__iter__", DataLoader, iterate)
