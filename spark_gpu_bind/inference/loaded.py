"""A user's loaded code, with all that ends with it: its processes, loop and values of `cached`."""

import asyncio
import atexit
import functools
import inspect
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator

from spark_gpu_bind import logs, processes
from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.offspring import Offspring
from spark_gpu_bind.inference.event_loop import EventLoop, leave_event_loop

log = logs.logger(__name__)


class Loaded(cache.Resource):
    at_work: "Loaded | None" = None

    def __init__(self, load: Callable[[], object], check: Callable[[object], object] = id) -> None:
        super().__init__()
        self._cache, self._offspring, self.events = cache.Cache(), Offspring(), EventLoop()
        self._rest: Iterator[object] | AsyncIterator[object] | None = None
        self._value: object = None
        try:
            self.enter()
            self._value = rest = self.events.awaited(load())
            if inspect.isgenerator(rest) or inspect.isasyncgen(rest):
                self._value, self._rest = self._next(rest), rest
                _close_when_asked_to_end(os.getpid())
            check(self._value)
        except BaseException:
            self.close()
            raise

    def enter(self) -> object:
        """The code. What this process starts or caches from now on belongs to it."""
        Loaded.at_work = self
        cache.use(self._cache)
        self._offspring.claim()
        asyncio.set_event_loop(self.events.loop)
        return self._value

    def _next(self, rest: Iterator[object] | AsyncIterator[object]) -> object:
        if isinstance(rest, Iterator):
            return next(rest, None)
        return self.events.awaited(anext(rest, None))

    def close(self) -> None:
        other = None if Loaded.at_work is self else Loaded.at_work  # which needs this one's memory
        try:
            self.events.stop()
            if self._rest:
                self.enter()
                self._next(self._rest)
        except Exception:
            log.warning("The code after load's yield raised.", exc_info=True)
        finally:
            self._value = self._rest = None
            self.events.close()
            other.enter() if other else leave()
            self._offspring.end()
            self._cache.shrink_to(0)


def leave() -> None:
    Loaded.at_work = None
    cache.use(cache.of_process)
    processes.set_mark()
    leave_event_loop()


@functools.cache
def _close_when_asked_to_end(pid: int) -> None:
    def end(number: int, _: object) -> None:
        for each in handled:
            signal.signal(each, signal.SIG_IGN)  # the daemon and the keeper may both ask
        if os.getpid() == pid:  # and not a child that the model forked
            cache.of_process.close_resources()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    atexit.register(cache.of_process.close_resources)
    handled = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in handled if threading.current_thread() is threading.main_thread() else ():
        signal.signal(number, end)
