"""The work of the helper process that runs XGBoost's tracker."""

import sys
from collections.abc import Iterator


def track(workers: int, host: str, port: int, timeout: int) -> Iterator[dict[str, int | str]]:
    """Yields the workers' arguments, and ends when they have all left."""
    sys.modules["sklearn"] = None  # type: ignore[assignment]  # XGBoost would load it, for 1 s
    from xgboost.tracker import RabitTracker

    tracker = RabitTracker(workers, host, port, sortby="task", timeout=timeout)
    tracker.start()
    yield tracker.worker_args()
    tracker.wait_for()
