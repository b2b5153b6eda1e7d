"""A model's own event loop. It lasts as long as the model, whose clients are tied to it."""

import asyncio
import contextlib
import inspect
import os
import threading

from spark_gpu_bind import logs

_spare: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork cannot use one
log = logs.logger(__name__)


class EventLoop:
    """The main thread runs it for `load` and the clean-up, and a thread of its own for calls."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()
        self._thread: threading.Thread | None = None

    def awaited(self, value: object) -> object:
        return self.loop.run_until_complete(value) if inspect.isawaitable(value) else value

    def start(self) -> None:
        if not self.loop.is_running():  # `load` may have given it a thread
            self._thread = threading.Thread(None, self._run, "spark-gpu-bind-calls", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            try:
                return self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # asyncio lets these through from any task
                log.warning("A background task of the model tried to exit.", exc_info=True)

    def stop(self) -> None:
        if thread := self._thread:
            self._thread = None
            self.loop.call_soon_threadsafe(self.loop.stop)
            thread.join()

    def close(self) -> None:
        """Cancels the tasks that the model has left."""
        with contextlib.suppress(RuntimeError):  # the model has closed it, or still runs it
            if not self.loop.is_running():
                self._runner.close()


def leave_event_loop() -> None:
    """So that a later task's own code never finds a model's, which may be running or closed."""
    if (spare := _spare.get(os.getpid())) is None or spare.is_closed():
        spare = _spare[os.getpid()] = asyncio.new_event_loop()
    asyncio.set_event_loop(spare)
