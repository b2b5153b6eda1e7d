"""One thread's work on the GPU: complete.cu checks, nvJPEG decodes, and resize.cu does the rest."""

import ctypes
import functools
import importlib
import threading
from importlib import resources
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spark_gpu_bind import logs
from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import CupyFormat
from spark_gpu_bind.data.images import jpeg, nvjpeg, pillow
from spark_gpu_bind.data.images.staging import DECODED, Pictures, as_batch
from spark_gpu_bind.data.protocols import CupyArray, HostArray
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.errors import NoGpuError

LIBRARIES = ("cupy", "cuda.pathfinder")
_MOST_IMAGES, _THREADS, _ALIGNMENT = 1024, 256, 256
_Numbers = NDArray[np.int64]
_compiling = threading.Lock()
log = logs.logger(__name__)


def libraries() -> ModuleType:
    """CuPy, once all are loaded. Raises NoGpuError if one is missing."""
    try:
        cupy, _ = map(importlib.import_module, LIBRARIES)
    except ModuleNotFoundError as error:
        raise NoGpuError(
            f"Images decodes on the GPU, but {error.name} is not installed here. {nvjpeg.REMEDY}"
        ) from None
    nvjpeg.library()
    pillow.require_pillow()
    return cupy


class Codec:
    def __init__(self, device: Device) -> None:
        self._cupy = libraries()
        self._cupy.cuda.Device(device.ordinal).use()
        # Ahead of the model's kernels, which would otherwise leave these short ones no gap.
        self._stream = self._cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._stream.use()
        self._host = CupyFormat(device)
        self._done = self._cupy.cuda.Event(block=True, disable_timing=True)
        with _compiling:  # the other threads then find them in CuPy's cache
            self._complete, self._resize = map(self._kernel, ("complete", "resize"))
        self._nvjpeg = nvjpeg.Nvjpeg(self._stream.ptr, self._wait)

    def __call__(self, pictures: Pictures) -> CupyArray:
        """The batch, complete. Raises DataError for a file that turns out to be bad."""
        try:
            return self._batch(pictures)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        cache.empty_pools()  # PyTorch keeps all that the model has ever needed
        return self._batch(pictures)

    def _batch(self, pictures: Pictures) -> CupyArray:
        images, table, files = pictures.images, pictures.table, pictures.addresses()
        batch: CupyArray = self._cupy.empty((len(table), 3, *images.crop), images.dtype)
        try:
            ready, levels = self._uploaded(pictures.pixels), self._uploaded(images.levels)
            needs = np.maximum(3 * table[:, 3] * table[:, 4], files[:, 1])
            for start, end in _chunks(needs.tolist()):
                plans = table[start:end].copy()
                refused, held = self._decode(plans, files[start:end], ready)
                height, width = images.crop
                plans[refused] = held.ptr, 3, 0, 1, 1, 1, height, width, 0, 0  # any one pixel
                numbers = map(np.int32, (height, width, images.interpolation == "bicubic"))
                arguments = self._uploaded(plans), *numbers, levels, batch[start:end]
                self._resize((-(-height * width // _THREADS), end - start), (_THREADS,), arguments)
                del held  # its next use is queued after the kernel
                for row in refused:
                    pixels = pillow.decoded(images, pictures.file(start + row).data)
                    batch[start + row :][:1].set(as_batch(images, pixels[None]))
                    _warn_of_refusal()
        finally:
            self._wait()
        return batch

    def _decode(self, plans: _Numbers, files: _Numbers, ready: Any) -> tuple[list[int], Any]:
        """Writes the place of each row's pixels in its plan. Returns the rows that are left to
        Pillow, and the memory of the others."""
        is_ready, pitches = plans[:, 0] == DECODED, 3 * plans[:, 4]
        encoded, sizes = np.flatnonzero(~is_ready), pitches * plans[:, 3]
        pinned, _host = self._gathered(files[encoded])
        is_whole = self._are_complete(pinned)
        starts, held = self._room_for(np.where(is_ready, 0, sizes + -sizes % _ALIGNMENT))
        if is_ready.any():
            starts[is_ready] = (ready.data.ptr + plans[:, 1] * sizes)[is_ready]
        plans[:, 0], plans[:, 1], whole = starts, pitches, encoded[is_whole]
        refused = self._nvjpeg.decode(np.hstack([pinned[is_whole], plans[whole, :2]]))
        return [*encoded[~is_whole].tolist(), *whole[refused].tolist()], held

    def _gathered(self, files: _Numbers) -> tuple[_Numbers, HostArray]:
        """End to end, in pinned memory. A copy from other memory holds up the model's launches."""
        sources, sizes = files.T
        host = self._host.staging((_rounded(int(sizes.sum())),), np.uint8)
        copies = host.ctypes.data + np.cumsum(sizes) - sizes
        firsts = np.flatnonzero(sources != np.append(0, sources + sizes)[:-1])
        spans = copies[firsts], sources[firsts], np.add.reduceat(sizes, firsts)
        for span in np.stack(spans, 1).tolist():  # neighbours go in one copy
            ctypes.memmove(*span)
        return np.stack([copies, sizes], 1), host

    def _are_complete(self, files: _Numbers) -> NDArray[np.bool_]:
        if not len(files):
            return np.zeros(0, bool)
        copies, held = self._room_for(sizes := files[:, 1])
        held.copy_from_host_async(int(files[0, 0]), int(sizes.sum()), self._stream)
        verdicts = self._cupy.empty(len(files), bool)
        arguments = self._uploaded(np.stack([copies, sizes], 1)), verdicts
        self._complete((len(files),), (_THREADS,), arguments)
        self._wait()
        return np.asarray(verdicts.get())

    def _room_for(self, sizes: _Numbers) -> tuple[_Numbers, Any]:
        """An address on the device for each, and their memory."""
        held = self._cupy.cuda.alloc(_rounded(int(sizes.sum())))
        return held.ptr + np.cumsum(sizes) - sizes, held

    def _uploaded(self, host: HostArray | None) -> Any:
        if host is None or not host.size:
            return np.uint64(0)  # a null pointer
        (array := self._cupy.empty(host.shape, host.dtype)).set(host)
        return array

    def _wait(self) -> None:
        """Asleep: a stream's own wait would keep a core busy."""
        self._done.record(self._stream)
        self._done.synchronize()

    def _kernel(self, name: str) -> Any:
        source = (resources.files(__package__) / f"{name}.cu").read_text()
        (kernel := self._cupy.RawKernel(source, name)).compile()
        return kernel


def _rounded(size: int) -> int:
    """Up to one of few sizes, whose memory a pool can use again."""
    return min(1 << max(size.bit_length(), 20), max(size, jpeg.MOST_BYTES))


def _chunks(needs: list[int]) -> list[tuple[int, int]]:
    """Runs of rows that are decoded at once, so that large images take no more memory."""
    starts, total = [0], 0
    for row, size in enumerate(needs):
        size += -size % _ALIGNMENT
        if total and (total + size > jpeg.MOST_BYTES or row - starts[-1] == _MOST_IMAGES):
            starts.append(row)
            total = 0
        total += size
    return list(zip(starts, [*starts[1:], len(needs)], strict=True))


@functools.cache
def _warn_of_refusal() -> None:
    log.warning(
        "The GPU refused a JPEG, so the model's process decodes it on the CPU. If many files are "
        "like it, Images(decoder='cpu') is faster."
    )
