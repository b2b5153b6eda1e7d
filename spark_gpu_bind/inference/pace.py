"""How a model is called: with a batch or a row, how many times at once, and for how long."""

import inspect
from dataclasses import dataclass

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError

DEFAULT_ASYNC_ROWS = 64  # in flight
MOST_CONCURRENCY = 8192
_BATCHES_PAST_A_SLOW_ROW = 256


@dataclass(frozen=True)
class Pace:
    """`predict_udf` describes the first three fields."""

    each_row: bool = False
    concurrency: int | None = None
    timeout: float | None = None
    engine_room: int = 0  # the calls that the model could take, where that is known

    def calls_at_once(self, model: object) -> int:
        """0 for a model that the main thread calls itself."""
        if is_async(model):
            return self.concurrency or (DEFAULT_ASYNC_ROWS if self.each_row else 1)
        return self.concurrency or int(self.each_row)


def checked_pace(each_row: object, concurrency: object, timeout: object) -> Pace:
    at_once = None if concurrency is None else settings.count("concurrency", concurrency)
    if at_once and at_once > MOST_CONCURRENCY:
        raise SettingError(f"concurrency is {at_once}; use at most {MOST_CONCURRENCY}.")
    seconds = None if timeout is None else settings.seconds("timeout", timeout)
    return Pace(settings.flag("each_row", each_row), at_once, seconds)


def batches_at_once(calls: int) -> int:
    """For one task. Each call in flight may be the last of a batch."""
    return calls + _BATCHES_PAST_A_SLOW_ROW


def is_async(model: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (model, type(model).__call__)))
