"""Start a gang again when a rank or its executor is lost, whatever the ranks are computing."""

import itertools
import warnings
from collections.abc import Callable
from typing import TypeVar

from spark_gpu_bind import logs
from spark_gpu_bind.errors import GpuFailedError, RankError

log = logs.logger(__name__)
T = TypeVar("T")
_REFUSED_STARTS = 4


def with_restarts(
    attempt: Callable[[int], T], max_restarts: int, has_checkpoints: bool = True
) -> T:
    """Call `attempt` until it succeeds, with a warning before each new start.

    Args:
        attempt: Launches the gang from its last checkpoint, given the number of restarts so far.
            It must plan its rows anew, since Spark may have lost their shuffle with an executor.
        max_restarts: How many deaths are forgiven.
        has_checkpoints: Whether there is a checkpoint_dir to resume from.

    Returns:
        What `attempt` returns.

    Raises:
        RankError: A rank raised or stalled, which it would do again; or died once too often.
        GpuFailedError: Spark keeps giving a rank a GPU that has failed.
    """
    what_next = (
        "Resuming from the last checkpoint, if one was saved."
        if has_checkpoints
        else "Starting the function again from the beginning, since there is no checkpoint_dir."
    )
    for restarts in itertools.count():
        try:
            return _on_working_gpus(attempt, restarts)
        except RankError as error:
            if error.kind != "died" or restarts >= max_restarts:
                raise
            log.debug("Restart %d of %d: rank %s died", restarts + 1, max_restarts, error.rank)
            warnings.warn(f"{what_next} {error}", stacklevel=2)
    raise AssertionError("unreachable")


def _on_working_gpus(attempt: Callable[[int], T], restarts: int) -> T:
    """A refused start is no restart: no rank's work begins before all ranks have met."""
    for _ in range(_REFUSED_STARTS - 1):
        try:
            return attempt(restarts)
        except GpuFailedError as error:
            warnings.warn(f"Starting the ranks again. {error}", stacklevel=3)
    return attempt(restarts)
