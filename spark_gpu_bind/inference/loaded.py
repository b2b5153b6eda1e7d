"""A user's loaded code, with all that ends with it: its processes, and its values of `cached`."""

import atexit
import functools
import inspect
import os
import signal
import threading
from collections.abc import Callable

from spark_gpu_bind import logs, processes
from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.offspring import Offspring

log = logs.logger(__name__)


class Loaded(cache.Resource):
    at_work: "Loaded | None" = None

    def __init__(self, load: Callable[[], object], check: Callable[[object], object] = id) -> None:
        super().__init__()
        self._cache, self._offspring, self._rest = cache.Cache(), Offspring(), None
        self._value: object = None
        try:
            self.enter()
            self._value = load()
            if inspect.isgenerator(rest := self._value):
                self._value, self._rest = next(rest, None), rest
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
        return self._value

    def close(self) -> None:
        other = None if Loaded.at_work is self else Loaded.at_work  # which needs this one's memory
        try:
            if self._rest:
                self.enter()
                next(self._rest, None)
        except Exception:
            log.warning("The code after load's yield raised.", exc_info=True)
        finally:
            self._value = self._rest = None
            other.enter() if other else leave()
            self._offspring.end()
            self._cache.shrink_to(0)


def leave() -> None:
    Loaded.at_work = None
    cache.use(cache.of_process)
    processes.set_mark()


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
