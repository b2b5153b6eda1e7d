"""Collect a worker's garbage after each task, as Spark does, but without walking its libraries.

With PyTorch or XGBoost imported that walk takes over 0.1 s, for which the next task would wait.
"""

import gc
import time

_SLOW_SECONDS = 0.02
_THOROUGH_EVERY_SECONDS = 10.0
_OLDEST_GENERATION = 2


class Collector:
    """What outlives a task is set aside, until anyone else asks for a full collection."""

    def __init__(self) -> None:
        self._collecting = False
        self._set_aside()
        gc.callbacks.append(self._before_collection)

    def after_task(self) -> None:
        start, self._collecting = time.monotonic(), True
        if thorough := start > self._thorough_due:
            gc.unfreeze()
        gc.collect()
        if thorough:
            self._set_aside()
        elif time.monotonic() - start > _SLOW_SECONDS:
            gc.freeze()
        self._collecting = False

    def _set_aside(self) -> None:
        gc.freeze()
        self._thorough_due = time.monotonic() + _THOROUGH_EVERY_SECONDS

    def _before_collection(self, phase: str, facts: dict[str, int]) -> None:
        # As in `del model; gc.collect()`, which must free a model of an earlier task.
        if phase == "start" and facts["generation"] == _OLDEST_GENERATION and not self._collecting:
            gc.unfreeze()
            self._thorough_due = 0.0
