"""NVIDIA's JPEG decoder, called with arrays of addresses: a batch takes no Python for each file.

The Python packages around it make several objects for each, under the lock that the model's
thread needs to launch its kernels.
"""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_void_p

import numpy as np
from numpy.typing import NDArray

from spark_gpu_bind.errors import NoGpuError

REMEDY = "Install spark-gpu-bind's images-cu12 or images-cu13 extra, or pass Images(decoder='cpu')."
_BACKENDS = (3, 2)  # a card's JPEG engines; and kernels, for a card without them
_COLOURS_AS_IN_PILLOW, _RGB_INTERLEAVED = 1 << 5, 5
_NO_MEMORY, _NO_ENGINES, _OF_A_FILE = 5, 7, (2, 3, 4, 10)  # statuses


def library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise NoGpuError(f"Images decodes on the GPU, but nvJPEG is not here. {REMEDY}") from None


class Nvjpeg:
    """For one thread, whose device is set."""

    def __init__(self, stream: int, wait: Callable[[], None]) -> None:
        self._library, self._stream, self._wait = library(), c_void_p(stream), wait
        self._handle, self._state = c_void_p(), c_void_p()
        for backend in _BACKENDS:
            options = backend, None, None, _COLOURS_AS_IN_PILLOW
            if (
                status := self._library.nvjpegCreateEx(*options, byref(self._handle))
            ) != _NO_ENGINES:
                break
        _check(status)
        _check(self._library.nvjpegJpegStateCreate(self._handle, byref(self._state)))

    def decode(self, rows: NDArray[np.int64]) -> list[int]:
        """Returns the rows that it refuses.

        A row has a file's address and size on the host, and its pixels' address and pitch.
        """
        if not (count := len(rows)):
            return []
        files, sizes, outputs = rows[:, 0].copy(), rows[:, 1].copy(), np.zeros((count, 8), np.int64)
        outputs[:, 0], outputs[:, 4] = rows[:, 2], rows[:, 3]  # of four channels, each with a pitch
        own = self._handle, self._state
        _check(self._library.nvjpegDecodeBatchedInitialize(*own, count, 1, _RGB_INTERLEAVED))
        arrays = files.ctypes, sizes.ctypes, outputs.ctypes
        status = self._library.nvjpegDecodeBatched(*own, *arrays, self._stream)
        self._wait()
        if status not in _OF_A_FILE:
            _check(status)
            return []
        if not (half := count // 2):
            return [0]
        return self.decode(rows[:half]) + [half + row for row in self.decode(rows[half:])]


def _check(status: int) -> None:
    if status:
        cause = "CUDA out of memory" if status == _NO_MEMORY else f"status {status}"
        raise RuntimeError(f"nvJPEG failed: {cause}.")
