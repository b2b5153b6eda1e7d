"""A booster that scores on the CPU, and never makes its process open a CUDA context.

A CUDA build of XGBoost opens one in any call, even with device="cpu". So where a GPU is in sight,
the booster lives in a helper process that sees none.
"""

import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.masks import MASK
from spark_gpu_bind.errors import GpuBindError, NoGpuError
from spark_gpu_bind.helpers import Helper, HelperError, requests
from spark_gpu_bind.xgboost.predict.predictor import Predictor, Request, Scores

_ROWS_FOR_THREADS = 256  # with fewer, waking threads takes longer than the work


def cpu_booster(saved: bytes) -> Callable[[Request], Scores]:
    """Loads on first use. Threads may share it, and it survives a fork."""
    if os.environ.get(MASK) == "":
        return _here(saved)
    try:
        libcuda.library()  # starts nothing
    except NoGpuError:
        return _here(saved)
    by_process: dict[int, _InHelper] = {}
    return lambda request: by_process.setdefault(os.getpid(), _InHelper(saved))(request)


def _here(saved: bytes) -> Callable[[Request], Scores]:
    # One for each number of threads, since setting it would disturb a call that is under way.
    using = functools.cache(lambda threads: Predictor(saved, CPU, threads))
    return lambda request: using(1 if request.matrix.shape[0] < _ROWS_FOR_THREADS else 0)(request)


class _InHelper:
    def __init__(self, saved: bytes) -> None:
        self._saved, self._turn = saved, threading.Lock()
        self._helper: Helper[Scores | Exception] | None = None
        self._stop: Callable[[], object] = lambda: None

    def __call__(self, request: Request) -> Scores:
        with self._turn:
            # Kept only once it has answered: after an interrupt, it would answer the wrong call.
            helper, self._helper = self._helper, None
            if helper is None or helper.process.poll() is not None:
                helper = self._start()
            try:
                answer = helper.ask(request)
            except HelperError as error:
                raise GpuBindError(
                    f"The process that keeps XGBoost off the GPUs failed: {error}. If memory ran "
                    f"out, lower batch_size. With an empty {MASK}, predict needs no such process."
                ) from None
            self._helper = helper
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> "Helper[Scores | Exception]":
        self._stop()
        helper = Helper(functools.partial(_serve, self._saved), {MASK: ""})
        self._stop = weakref.finalize(self, helper.close)
        return helper


def _serve(saved: bytes) -> Iterator[Scores | Exception]:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    sys.modules["sklearn"] = None  # type: ignore[assignment]  # XGBoost would load it, for 1 s
    booster = _here(saved)
    for request, _ in requests(Request):
        try:
            yield booster(request)
        except Exception as error:
            yield error
