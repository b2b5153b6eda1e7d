"""Python threads and pools take the device of the thread that gave them work."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any, ParamSpec, TypeVar

from spark_gpu_bind import patches
from spark_gpu_bind.binding import assignment
from spark_gpu_bind.devices import libcuda

P = ParamSpec("P")
T = TypeVar("T")
_POOL_METHODS = (
    "apply_async",
    "imap",
    "imap_unordered",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
)


def _misplaced_by_earlier_task() -> int | None:
    """The ordinal that this thread should move to, if it is not on one of the task's GPUs."""
    bound = assignment.current()
    if bound is None or bound.mode != "select" or not bound.devices:
        return None
    if not libcuda.started():  # a forked child, which has no GPU but may well have threads
        return None
    if libcuda.current_ordinal() in [device.ordinal for device in bound.devices]:
        return None
    return bound.device.ordinal


def _on_callers_device(work: Callable[P, T]) -> Callable[P, T]:
    if assignment.current() is None:
        return work
    ordinal = _misplaced_by_earlier_task()
    if ordinal is None and (ordinal := libcuda.current_ordinal()) is None:
        return work

    def placed(*arguments: P.args, **options: P.kwargs) -> T:
        libcuda.make_current(ordinal)
        return work(*arguments, **options)

    return placed


def _placing_submitted_work(owner: type, name: str) -> Callable[..., object]:
    submit = getattr(owner, name)

    @functools.wraps(submit)
    def placed_submit(pool: object, /, *arguments: Any, **options: Any) -> object:
        if arguments:
            arguments = (_on_callers_device(arguments[0]), *arguments[1:])
        elif "func" in options:
            options["func"] = _on_callers_device(options["func"])
        return submit(pool, *arguments, **options)

    return placed_submit


@functools.cache
def inherit_devices() -> None:
    """Patch the standard library's ways to hand work to a thread. Lasts for the process."""
    start, get = threading.Thread.start, queue.Queue.get

    @functools.wraps(start)
    def placed_start(thread: threading.Thread) -> None:
        run = _on_callers_device(thread.run)

        def run_once() -> None:
            del vars(thread)["run"]  # a cycle would keep the thread's arguments alive
            run()

        vars(thread)["run"] = run_once
        start(thread)

    @functools.wraps(get)
    def placed_get(self: queue.Queue[T], block: bool = True, timeout: float | None = None) -> T:
        item = get(self, block, timeout)
        if (ordinal := _misplaced_by_earlier_task()) is not None:
            libcuda.make_current(ordinal)
        return item

    patches.install("threading.Thread.start", threading.Thread, placed_start)
    patches.install("queue.Queue.get", queue.Queue, placed_get)
    submit = _placing_submitted_work(ThreadPoolExecutor, "submit")
    patches.install("concurrent.futures.ThreadPoolExecutor.submit", ThreadPoolExecutor, submit)
    for name in _POOL_METHODS:
        method = _placing_submitted_work(ThreadPool, name)
        patches.install(f"multiprocessing.pool.ThreadPool.{name}", ThreadPool, method)
