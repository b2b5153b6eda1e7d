"""Where a rank's loops over its rows stand, so that a checkpoint can continue them."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

from spark_gpu_bind.errors import SettingError


@dataclass(eq=False)
class LoopPosition:
    """In one loop over `batches`."""

    epochs: int
    earlier_loops: int = 0  # of its kind, that ran to their end
    epoch: int = 0
    step: int = 0  # batches of this epoch that have been served
    served: int = 0  # the same, in all epochs
    order: int = 0  # seeds this epoch's shuffle; 0 until it begins

    @property
    def finished(self) -> bool:
        return self.epoch >= self.epochs

    def end_epoch(self) -> None:
        self.epoch, self.step, self.order = self.epoch + 1, 0, 0


class Passes:
    """Loops are told apart by their kind (size, shuffle and seed), so each has its position."""

    def __init__(self) -> None:
        self._orders = 0
        self._latest: dict[str, LoopPosition] = {}
        # Kept until a loop ends or is saved, so that a look at one batch does not use them up.
        self._restored: dict[str, LoopPosition] = {}
        self._none_continued = False
        self._running: list[tuple[str, LoopPosition, LoopPosition]] = []  # each with where it began

    @contextlib.contextmanager
    def looping(self, kind: str, epochs: int) -> Iterator[LoopPosition]:
        position = self._begin(kind, epochs)
        self._running.append(loop := (kind, position, replace(position)))
        try:
            yield position
        finally:
            self._running.remove(loop)
        self._restored.pop(kind, None)

    def _begin(self, kind: str, epochs: int) -> LoopPosition:
        saved, latest = self._restored.get(kind), self._latest.get(kind)
        if saved is None and self._none_continued:
            raise SettingError(
                f"The checkpoint was saved in batches({' or '.join(self._restored)}), so "
                f"batches({kind}) cannot continue it. Use the same arguments."
            )
        self._none_continued = False
        # A first loop of several epochs is the whole job. Any other is one turn of the user's own.
        if saved and (not saved.finished or (saved.epochs > 1 and not saved.earlier_loops)):
            position = replace(saved, epochs=epochs)
        else:
            position = LoopPosition(epochs, latest.earlier_loops + latest.finished if latest else 0)
        self._latest[kind] = position
        return position

    def order_of(self, position: LoopPosition) -> int:
        if not position.order:
            position.order = self._orders = self._orders + 1
        return position.order

    def save(self) -> Any:
        self._restored, self._none_continued = {}, False
        for kind, position, start in reversed(
            self._running
        ):  # a loop counts, and not one inside it
            if position.served - start.served > 1:  # or else it may be a look at one batch
                self._latest[kind] = position
        return [self._orders, {kind: astuple(position) for kind, position in self._latest.items()}]

    def restore(self, saved: Any) -> None:
        self._orders, positions = saved
        self._latest = {kind: LoopPosition(*position) for kind, position in positions.items()}
        self._restored = dict(self._latest)
        self._none_continued = not all(position.finished for position in self._latest.values())
