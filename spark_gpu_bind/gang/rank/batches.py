"""What `RankContext.batches` returns."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterable

import pyarrow as pa

from spark_gpu_bind.gang.rank import sites
from spark_gpu_bind.gang.rank.split import Batch, Epochs

Pass = Generator[Batch, None, None]
Convert = Callable[[Iterable[pa.Table]], Iterable[Batch]]  # it may read ahead


class Batches:
    """A rank's batches. Like a DataLoader, it has a length, and each loop is a new pass.

    `next(iter(batches))` looks at a batch. `next(batches)` takes one from a pass that the following
    loop finishes, unless the program's opening `load_checkpoint` comes between them.
    """

    def __init__(
        self,
        source: Epochs,
        epochs: int,
        convert: Convert,
        report: Callable[[int, int], None],
    ) -> None:
        source.split.require_own_process()
        self._source, self._epochs, self._passes = source, epochs, source.split.passes
        self._spent = threading.Event()
        self._new_pass = functools.partial(_new_pass, source, epochs, convert, report, self._spent)
        self._by_hand: dict[bool, Pass] = {}  # by whether the checkpoint had been loaded
        # Weak, so that a pass ends when the user's loop does.
        self._latest: Callable[[], Pass | None] = lambda: None

    def __len__(self) -> int:
        return self._source.steps * self._epochs

    def __iter__(self) -> Pass:
        self._passes.cycled |= self._source.split.name == "train" and sites.calls_cycle()
        begun = self._by_hand.get(self._passes.loaded)
        latest = begun if begun and not self._spent.is_set() else self._new_pass()
        self._by_hand, self._latest = {}, weakref.ref(latest)
        self._spent.clear()
        return latest

    def __next__(self) -> Batch:
        if self._spent.is_set():
            raise StopIteration
        if not (latest := self._latest() or self._by_hand.get(self._passes.loaded)):
            latest = self._by_hand[self._passes.loaded] = self._new_pass()
        return next(latest)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, which otherwise follows from the loops before it.

        Args:
            epoch: Its number, from 0.
        """
        self._source.set_epoch(epoch)


def _new_pass(
    source: Epochs,
    epochs: int,
    convert: Convert,
    report: Callable[[int, int], None],
    spent: threading.Event,
) -> Pass:
    """No method, since a pass that held its Batches would outlive a dropped look."""
    passes = source.split.passes
    source.split.require_own_process()
    with passes.looping(source.loop(epochs)) as loop:
        while not loop.finished:
            tables = itertools.islice(source.tables(loop.first + loop.epoch), loop.step, None)
            for batch in convert(tables):
                passes.took(loop)
                # First: a trainer that knows the length stops at the yield.
                report(loop.epoch * loop.steps + loop.step, epochs * loop.steps)
                yield batch
            loop.epoch, loop.step = loop.epoch + 1, 0
    spent.set()
