"""One thread's work on the GPU: nvImageCodec decodes, and resize.cu makes the batch."""

import functools
import importlib
import os
from importlib import resources
from types import ModuleType
from typing import Any

import numpy as np

from spark_gpu_bind import logs
from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.images import jpeg, pillow
from spark_gpu_bind.data.images.staging import DECODED, Pictures, as_batch
from spark_gpu_bind.data.protocols import CupyArray
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.errors import NoGpuError

LIBRARIES = ("cupy", "nvidia.nvimgcodec")
_MOST_IMAGES, _BLOCK, _MOST_THREADS = 1024, 256, 4
_DECODED_BYTES = 3 * jpeg.MOST_PIXELS
log = logs.logger(__name__)


def libraries() -> list[ModuleType]:
    try:
        return list(map(importlib.import_module, LIBRARIES))
    except ModuleNotFoundError as error:
        raise NoGpuError(
            f"Images decodes on the GPU, but {error.name} is not installed here. Install "
            "spark-gpu-bind's images-cu12 or images-cu13 extra, or pass Images(decoder='cpu')."
        ) from None


class Codec:
    def __init__(self, device: Device) -> None:
        self._cupy, library = libraries()
        self._cupy.cuda.Device(device.ordinal).use()
        # Ahead of the model's kernels, which would otherwise leave these short ones no gap.
        self._stream = self._cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._stream.use()
        kinds = library.BackendKind
        self._decoder = library.Decoder(
            device_id=device.ordinal,
            max_num_cpu_threads=min(len(os.sched_getaffinity(0)), _MOST_THREADS),
            backends=[library.Backend(k) for k in (kinds.HW_GPU_ONLY, kinds.HYBRID_CPU_GPU)],
            options=":fancy_upsampling=1",  # of colours, as in Pillow
        )
        self._as_stored = library.DecodeParams(apply_exif_orientation=False)
        source = (resources.files(__package__) / "resize.cu").read_text()
        self._resize = self._cupy.RawKernel(source, "resize")
        self._resize.compile()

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
        images, table = pictures.images, pictures.table
        batch: CupyArray = self._cupy.empty((len(table), 3, *images.crop), images.dtype)
        try:
            ready, levels = self._uploaded(pictures.pixels), self._uploaded(images.levels)
            for start, end in _chunks((table[:, 3] * table[:, 4]).tolist()):
                for row in self._fill(batch[start:end], pictures, start, ready, levels):
                    pixels = pillow.decoded(images, pictures.file(start + row).data)
                    batch[start + row :][:1].set(as_batch(images, pixels[None]))
        finally:
            self._stream.synchronize()
        return batch

    def _fill(
        self, batch: Any, pictures: Pictures, start: int, ready: Any, levels: Any
    ) -> list[int]:
        """Returns the rows on which Pillow must have the last word."""
        plans = pictures.table[start : start + len(batch)].copy()
        is_ready, (height, width) = plans[:, 0] == DECODED, pictures.images.crop
        encoded = np.flatnonzero(~is_ready).tolist()
        if is_ready.any():
            plans[is_ready, 0] = ready.data.ptr + plans[is_ready, 1] * height * width * 3
            plans[is_ready, 1] = 3 * width
        decoded = self._decoded([pictures.file(start + row) for row in encoded])
        corners = self._cupy.empty((len(batch), 3), np.uint8)
        refused = []
        for row, image, size in zip(encoded, decoded, plans[encoded, 3:5].tolist(), strict=True):
            if image is not None and (seen := image.__cuda_array_interface__)["shape"] == (
                *size,
                3,
            ):
                plans[row, :2] = seen["data"][0], (seen["strides"] or [3 * size[1]])[0]
            else:
                plans[row] = corners.data.ptr, 3, 0, 1, 1, 1, height, width, 0, 0  # any one pixel
                refused.append(row)
        if refused:
            # The library tells no cause. On a full GPU this raises, and the batch is halved.
            runtime = self._cupy.cuda.runtime
            runtime.free(runtime.malloc(_DECODED_BYTES))
            _warn_of_refusal()
        cubic = pictures.images.interpolation == "bicubic"
        numbers = map(np.int32, (height, width, cubic))
        arguments = self._uploaded(plans), *numbers, levels, batch, corners
        self._resize((-(-height * width // _BLOCK), len(batch)), (_BLOCK,), arguments)
        is_grey = (corners.get() == pillow.GREY).all(1) & ~is_ready  # `get` waits for the kernel
        return sorted({*refused, *np.flatnonzero(is_grey).tolist()})

    def _decoded(self, files: list[Any]) -> list[Any]:
        if not files:
            return []
        stream = self._stream.ptr
        return list(self._decoder.decode(files, params=self._as_stored, cuda_stream=stream))

    def _uploaded(self, host: Any) -> Any:
        if host is None or not host.size:
            return np.uint64(0)  # a null pointer
        (array := self._cupy.empty(host.shape, host.dtype)).set(host)
        return array


def _chunks(pixels: list[int]) -> list[tuple[int, int]]:
    """Runs of rows that are decoded at once, so that large images take no more memory."""
    starts, total = [0], 0
    for row, count in enumerate(pixels):
        if total and (total + count > jpeg.MOST_PIXELS or row - starts[-1] == _MOST_IMAGES):
            starts.append(row)
            total = 0
        total += count
    return list(zip(starts, [*starts[1:], len(pixels)], strict=True))


@functools.cache
def _warn_of_refusal() -> None:
    log.warning(
        "The GPU refused a JPEG, so the model's process decodes it on the CPU. If many files are "
        "like it, Images(decoder='cpu') is faster."
    )
