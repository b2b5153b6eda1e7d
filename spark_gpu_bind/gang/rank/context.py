"""What a rank's function is given."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import import_library, open_format
from spark_gpu_bind.data.images.spec import Images
from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.gang.messages import Progress
from spark_gpu_bind.gang.placement import Peer
from spark_gpu_bind.gang.rank import torch_group
from spark_gpu_bind.gang.rank.batches import Batches, Convert
from spark_gpu_bind.gang.rank.checkpoints import RankCheckpoints
from spark_gpu_bind.gang.rank.image_columns import ImageColumns
from spark_gpu_bind.gang.rank.passes import Passes
from spark_gpu_bind.gang.rank.reporter import Reporter
from spark_gpu_bind.gang.rank.split import Epochs, Split

if TYPE_CHECKING:
    from spark_gpu_bind.gang.rank.dataset import RankDataset

SplitName = Literal["train", "validation"]
_PROGRESS_SECONDS = 0.1
_ROWS_AT_ONCE = 256  # that are converted together, where a dataset serves rows singly
# A collective outwaits the driver's own timeout, which can name the rank that is late.
_COLLECTIVE_MARGIN_SECONDS = 10


class RankContext:
    """One rank's place in the gang, its device and its rows. `run` makes it for your function.

    Attributes:
        rank: This rank's number, from 0.
        world_size: The number of ranks.
        local_rank: This rank's number among those on its host. It is not a CUDA ordinal.
        local_world_size: The number of ranks on this host.
        device: The rank's GPU, whose context is current, or the CPU. `model.to(device)` works.
    """

    def __init__(
        self,
        rank: int,
        peers: Sequence[Peer],
        device: Device,
        stores: Sequence[RowStore],
        reporter: Reporter,
        timeout: float,
        even_out: bool,
    ) -> None:
        self.rank, self.world_size, self.device = rank, len(peers), device
        neighbours = [n for n, peer in enumerate(peers) if peer.machine == peers[rank].machine]
        self.local_rank, self.local_world_size = neighbours.index(rank), len(neighbours)
        self.peers, self.store, self.reporter = peers, stores[0], reporter
        self.collective_timeout = timeout + _COLLECTIVE_MARGIN_SECONDS
        # Not run after a failure: closing a communicator would wait for the other ranks.
        self.on_success = contextlib.ExitStack()
        self.checkpoints: RankCheckpoints | None = None
        shapes = {name: s for peer in reversed(peers) for name, s in peer.shapes.items()}
        counts = [peer.rows for peer in peers], [peer.validation_rows for peer in peers]
        passes, gather = Passes(), self.all_gather if even_out else None
        self._splits = {
            name: Split(name, store, rank, rows, shapes, passes, gather)
            for name, store, rows in zip(get_args(SplitName), stores, counts, strict=False)
        }
        self.training = self._splits["train"]
        self._last_progress = -math.inf
        self._own_progress = False

    @property
    def rows(self) -> int:
        """The number of the DataFrame's rows that this rank holds."""
        return self.store.rows

    def settle_rows(self) -> None:
        """Fix the rows' shares and order. `run` does so before it calls your function."""
        for split in self._splits.values():
            split.settle()

    def batches(
        self,
        size: int,
        format: Literal["torch", "cupy", "numpy"] = "torch",
        *,
        columns: Sequence[str] | None = None,
        epochs: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        ragged: bool | Sequence[str] = False,
        split: SplitName = "train",
        drop_last: bool = False,
        prepare: Mapping[str, Images] | None = None,
    ) -> Batches:
        """This rank's rows as {column: array on the device}, in as many steps as every rank.

        A rank with fewer rows gets smaller batches, and empty ones if it has fewer rows than steps.

        Args:
            size: The most rows in a batch.
            format: The library whose arrays to make. NumPy's stay on the host.
            columns: The columns to serve; all by default.
            epochs: How many times one pass goes over the rows.
            shuffle: Whether to serve the rows in a new random order in each epoch.
            seed: Fixes the sequence of those orders.
            ragged: The array columns whose rows may differ in length, or True for all of them.
                Each arrives as a list with an array for each row, and None for a null.
            split: "validation" serves the rows that `run` was given by that name.
            drop_last: Whether to serve only full batches, as many as every rank can fill.
            prepare: For each column of image files, the `Images` that decodes it. A bad file
                raises DataError in the loop.

        Returns:
            An iterable with a length, which can be looped over many times and given to `next`.

        Raises:
            DataError: A column is absent, or has rows that one array cannot hold.
            SettingError: An argument is out of range, or the caller is a child of the rank.
        """
        size, epochs = settings.count("size", size), settings.count("epochs", epochs)
        rows, target = self._split(split), open_format(format, self.device)
        choice = rows.choose(columns, ragged)
        convert: Convert = functools.partial(map, functools.partial(choice.batch, target=target))
        if prepare:
            cores = max(len(os.sched_getaffinity(0)) // self.local_world_size, 1)
            convert = ImageColumns(prepare, rows, choice, target, cores).batches

        def report(done: int, total: int) -> None:
            self.reporter.note_activity()
            if rows is self.training and not self._own_progress:
                self._report(done, total, {})

        return Batches(_epochs(rows, size, shuffle, seed, drop_last), epochs, convert, report)

    def dataset(
        self,
        batch_size: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        ragged: bool | Sequence[str] = False,
        pad: Mapping[str, float] | None = None,
        split: SplitName = "train",
        drop_last: bool = False,
    ) -> "RankDataset":
        """This rank's rows as a PyTorch dataset, which no trainer will shard again.

        Args:
            batch_size: Makes each item a batch, for `DataLoader(dataset, batch_size=None)`. Leave
                it out for Transformers' Trainer: items are then rows, for `dataset.collate`.
            columns: As for `batches`.
            shuffle: As for `batches`.
            seed: As for `batches`.
            ragged: As for `batches`.
            pad: Ragged columns to make one tensor of, each with the value that fills it.
            split: As for `batches`.
            drop_last: As for `batches`. It needs `batch_size`.

        Returns:
            An IterableDataset with a length, whose tensors are on the host.

        Raises:
            DataError: A column is absent.
            SettingError: An argument is out of range.
        """
        import_library("torch", "Install it on the executors.")
        from spark_gpu_bind.gang.rank.dataset import RankDataset, count_epochs_outside_workers

        rows, pad = self._split(split), pad or {}
        if drop_last and batch_size is None:
            raise SettingError("drop_last needs batch_size. Or give it to the loader or trainer.")
        size = _ROWS_AT_ONCE if batch_size is None else settings.count("batch_size", batch_size)
        choice = rows.choose(columns, ragged)
        choice.ragged.update(rows.choose(columns, list(pad)).ragged)
        count_epochs_outside_workers()
        source = _epochs(rows, size, shuffle, seed, drop_last)
        return RankDataset(source, choice, pad, "rows" if batch_size is None else "batches")

    def save_checkpoint(self, state: object) -> None:
        """Save this rank's state, and where its `batches` stand. Every rank must call it.

        Args:
            state: Anything that can be pickled, with tensors on any device and of any size.

        Raises:
            ModelFileError: It cannot be written. The checkpoint before it is unchanged.
            SettingError: There is no `checkpoint_dir`, or its checkpoint has not been loaded.
        """
        if self.checkpoints is None:
            raise SettingError(
                "There is nowhere to save a checkpoint. Pass checkpoint_dir to run()."
            )
        self.checkpoints.save(state)

    def load_checkpoint(self) -> Any:
        """Return the state that this rank saved last, or None. `batches` then goes on from there.

        Raises:
            ModelFileError: It cannot be read.
        """
        self.training.passes.note_load()
        return self.checkpoints.load() if self.checkpoints else None

    def init_torch(self, backend: Literal["nccl", "gloo"] | None = None) -> None:
        """Start torch.distributed's default group. It is closed when the function returns.

        Args:
            backend: By default NCCL on a GPU, and Gloo on the CPU.

        Raises:
            PreflightError: NCCL is missing, or the ranks are on MIG instances or WSL2.
        """
        torch_group.start(backend, self.rank, self.peers, self.device, self.collective_timeout)

    def all_gather(self, value: Any) -> list[Any]:
        """Exchange a small value with the other ranks, through the driver. All must call it.

        Args:
            value: Anything that JSON can hold; a tuple comes back as a list.

        Returns:
            Every rank's value, in rank order.

        Raises:
            TypeError: JSON cannot hold the value.
        """
        return self.reporter.all_gather(value, self.world_size)

    def log(self, *words: object) -> None:
        """Print a line on the driver, after this rank's number. `print` does the same.

        Args:
            *words: Joined by spaces.
        """
        print(*words, file=sys.stderr)

    def progress(self, done: int, total: int, **metrics: float) -> None:
        """Move the driver's progress bar, in place of the count of batches.

        Args:
            done: The steps that this rank has taken. The bar follows the slowest rank.
            total: The steps that it will take.
            **metrics: Numbers to show beside the bar, such as `loss=0.25`.
        """
        self._own_progress = True
        self._report(int(done), int(total), metrics)

    def _report(self, done: int, total: int, metrics: dict[str, float]) -> None:
        self.reporter.note_activity()
        if done >= total or time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            shown = {name: f"{float(value):.5g}" for name, value in metrics.items()}
            self.reporter.send(Progress(done, total, shown))

    def _split(self, name: str) -> Split:
        if split := self._splits.get(settings.choice("split", name, get_args(SplitName))):
            return split
        raise DataError("There are no validation rows. Pass validation=DataFrame to run().")


def _epochs(rows: Split, size: int, shuffle: bool, seed: int, drop_last: bool) -> Epochs:
    return Epochs(rows, size, settings.count("seed", seed, least=0) if shuffle else None, drop_last)
