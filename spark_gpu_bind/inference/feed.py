"""A queue that a thread of its own fills from an iterator."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
_RECHECK_SECONDS = 0.02  # room also depends on work that ends elsewhere


class Feed(Generic[T]):
    """It reads on while `has_room` says so of what waits. An error is raised in its turn."""

    def __init__(self, source: Iterator[T], has_room: Callable[[Sequence[T]], bool]) -> None:
        self._waiting: collections.deque[T] = collections.deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: BaseException | None = None
        name = "spark-gpu-bind-read"
        threading.Thread(None, self._fill, name, (source, has_room), daemon=True).start()

    def _fill(self, source: Iterator[T], has_room: Callable[[Sequence[T]], bool]) -> None:
        try:
            for item in source:
                with self._changed:
                    self._waiting.append(item)
                    self._changed.notify()
                    while not (self._ended or has_room(self._waiting)):
                        self._changed.wait(_RECHECK_SECONDS)
                if self._ended:
                    return
        except BaseException as error:
            self._error = error
        self.close()

    def __iter__(self) -> "Feed[T]":
        return self

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            if not self._waiting:
                raise self._error or StopIteration
            self._changed.notify()
            return self._waiting.popleft()

    def close(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()
