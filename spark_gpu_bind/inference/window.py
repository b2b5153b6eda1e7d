"""A task's batches that are with the runner, or done and waiting for an earlier one."""

import collections
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Generic, TypeVar

T = TypeVar("T")
_UNSTARTED = 2  # so that one batch is staged while the calls of the one before begin
MOST_WAITING_BYTES = 128 << 20


class Window(Generic[T]):
    """It has room while the model could run dry, unless `width` batches or the bytes are reached.

    With calls in flight, an error is raised at once, and not after the slow rows before it.
    """

    def __init__(self, width: int, weigh: Callable[[T], int]) -> None:
        self._width, self._weigh = width, weigh
        self._batches: collections.deque[Future[T]] = collections.deque()
        self._unstarted: set[object] = set()
        self._done: dict[Future[T], int] = {}  # and their bytes
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def add(self, threads: Executor, work: Callable[[Callable[[], None]], T]) -> None:
        """`work` gets what to call once all of its batch's calls have begun."""

        def started() -> None:
            with self._changed:
                self._unstarted.discard(token)
                self._changed.notify()

        def finished(batch: Future[T]) -> None:
            error = None if batch.cancelled() else batch.exception()
            with self._changed:
                self._done[batch] = 0 if batch.cancelled() or error else self._weigh(batch.result())
                if self._width > _UNSTARTED:
                    self._error = self._error or error
                started()

        self._unstarted.add(token := object())
        self._batches.append(threads.submit(work, started))
        self._batches[-1].add_done_callback(finished)

    def results(self, until_empty: bool = False) -> Iterator[T]:
        """In order, until there is room for another batch."""
        while self._batches:
            with self._changed:
                while not (self._error or self._batches[0] in self._done):
                    if not until_empty and self._has_room():
                        return
                    self._changed.wait()
                if self._error:
                    raise self._error
                del self._done[self._batches[0]]
            yield self._batches.popleft().result()

    def _has_room(self) -> bool:
        return (
            len(self._unstarted) < _UNSTARTED
            and len(self._batches) < self._width
            and sum(self._done.values()) < MOST_WAITING_BYTES
        )
