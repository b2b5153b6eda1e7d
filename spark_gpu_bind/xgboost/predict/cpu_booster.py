"""A booster that scores on the CPU, and never makes its process open a CUDA context.

A CUDA build of XGBoost opens one in any call, even with device="cpu". So where a GPU is in sight,
the booster lives in a helper process that sees none.
"""

import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.masks import MASK
from spark_gpu_bind.errors import GpuBindError, NoGpuError
from spark_gpu_bind.helpers import Helper, HelperError, requests
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.predict.prediction import CONTRIBUTIONS, LEAVES, RAW, VALUE

if TYPE_CHECKING:
    from xgboost import Booster

Scores = dict[str, NDArray[np.float32]]
_ROWS_FOR_THREADS = 256  # with fewer, waking threads takes longer than the work


class Request(NamedTuple):
    matrix: Any  # NumPy's, or SciPy's sparse one
    margins: NDArray[np.float32] | None
    wanted: Sequence[str]


def cpu_booster(saved: bytes) -> Callable[[Request], Scores]:
    """Loads on first use. Threads may share it, and it survives a fork."""
    if os.environ.get(MASK) == "":
        return _Here(saved)
    try:
        libcuda.library()  # starts nothing
    except NoGpuError:
        return _Here(saved)
    by_process: dict[int, _InHelper] = {}
    return lambda request: by_process.setdefault(os.getpid(), _InHelper(saved))(request)


class _Here:
    def __init__(self, saved: bytes) -> None:
        self._saved = saved
        self._boosters: dict[int, Booster] = {}  # setting nthread would disturb other threads

    def __call__(self, request: Request) -> Scores:
        matrix, margins, wanted = request
        threads = 1 if matrix.shape[0] < _ROWS_FOR_THREADS else 0  # 0 is all
        if (booster := self._boosters.get(threads)) is None:
            booster = library.load_booster(self._saved)
            booster.set_param({"device": "cpu", "nthread": threads})
            self._boosters[threads] = booster
        scores = {
            name: booster.inplace_predict(
                matrix, predict_type=kind, base_margin=margins, validate_features=False
            )
            for name, kind in {VALUE: "value", RAW: "margin"}.items()
            if name in wanted
        }
        if others := [name for name in wanted if name not in scores]:
            types = {"feature_types": booster.feature_types, "enable_categorical": True}
            copied = library.xgboost().DMatrix(
                matrix, base_margin=margins, nthread=threads, **types
            )
        for name in others:
            scores[name] = booster.predict(
                copied,
                pred_contribs=name == CONTRIBUTIONS,
                pred_leaf=name == LEAVES,
                validate_features=False,
            )
        if LEAVES in scores:  # one tree's come back flat
            scores[LEAVES] = scores[LEAVES].reshape(matrix.shape[0], -1)
        return scores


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
    booster = _Here(saved)
    for request, _ in requests(Request):
        try:
            yield booster(request)
        except Exception as error:
            yield error
