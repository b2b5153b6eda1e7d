"""`Images`: what a column of image files is to become."""

import copy
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError

DEFAULT_MAX_PIXELS, _MOST_PIXELS = 89_000_000, 178_000_000  # where Pillow warns, and refuses
_LONGEST_SIDE = 8192
_Size = int | Sequence[int]
_Channels = float | Sequence[float]


class Framing(NamedTuple):
    """The size that an upright image is resized to, and where the crop begins in that."""

    height: int
    width: int
    top: int
    left: int


class Images:
    """For `prepare`: turns a column of image files into one array, of shape (n, 3, height, width).

    Each file is turned upright by its EXIF orientation, made RGB, resized, and cropped around its
    centre. The array is uint8, or float32 with `mean` or `std`.

    Args:
        resize: The length of the shorter side, or (height, width), which may stretch the image.
            By default, the least that covers `crop`.
        crop: The side of a square, or (height, width). It is needed unless `resize` is a pair.
        mean: What to subtract from each channel, once its values are scaled to between 0 and 1.
        std: What to divide each channel by after that.
        interpolation: Pillow's "bilinear" or "bicubic" filter.
        max_pixels: A file with more is an error. At most 178 million.
        decoder: "auto" shares JPEGs between the GPU and idle cores. "gpu" leaves the cores only
            what the GPU cannot decode, and "cpu" leaves them all. With either of those, a file
            gives the same values in every run.

    Raises:
        SettingError: An argument is not valid.
    """

    def __init__(
        self,
        resize: _Size | None = None,
        crop: _Size | None = None,
        *,
        mean: _Channels | None = None,
        std: _Channels | None = None,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        max_pixels: int = DEFAULT_MAX_PIXELS,
        decoder: Literal["auto", "gpu", "cpu"] = "auto",
    ) -> None:
        self._keeps_shape = not isinstance(resize, tuple | list)
        if crop is None and self._keeps_shape:
            raise SettingError(
                "A batch needs images of one size. Give Images a `crop`, or resize=(height, width)."
            )
        self.crop = _size("resize", resize) if crop is None else _size("crop", crop)
        self._resize = self.crop if resize is None else _size("resize", resize)
        if self.crop[0] > self._resize[0] or self.crop[1] > self._resize[1]:
            raise SettingError(f"crop is {crop}, which is larger than resize, {resize}. Lower it.")
        self.levels = None if mean is None and std is None else _levels(mean, std)
        self.interpolation = settings.choice(
            "interpolation", interpolation, ("bilinear", "bicubic")
        )
        self.decoder = settings.choice("decoder", decoder, ("auto", "gpu", "cpu"))
        self.max_pixels = settings.count("max_pixels", max_pixels)
        if self.max_pixels > _MOST_PIXELS:
            raise SettingError(f"max_pixels is {max_pixels:,}; use at most {_MOST_PIXELS:,}.")

    @property
    def uses_gpu(self) -> bool:
        """Whether a GPU may decode some of the files."""
        return self.decoder != "cpu"

    @property
    def dtype(self) -> type[np.uint8 | np.float32]:
        """The type of a batch's values."""
        return np.uint8 if self.levels is None else np.float32

    @property
    def row_bytes(self) -> int:
        """What one image takes in a batch."""
        return 3 * self.crop[0] * self.crop[1] * np.dtype(self.dtype).itemsize

    def framing(self, height: int, width: int) -> Framing:
        """How an image is resized and cropped. It rounds as torchvision's transforms do.

        Args:
            height: The upright image's, in pixels.
            width: The same.
        """
        tall, wide = self._resize
        if self._keeps_shape:
            tall, wide = max(tall, wide * height // width), max(wide, tall * width // height)
        return Framing(
            tall, wide, round((tall - self.crop[0]) / 2), round((wide - self.crop[1]) / 2)
        )


def placed(images: Images, on_gpu: bool, takes_gpu_arrays: bool) -> Images:
    """The same, with the cores as its decoder unless its batches go to a GPU."""
    if on_gpu and takes_gpu_arrays:
        return images
    if on_gpu and images.decoder == "gpu":
        raise SettingError(
            "Images(decoder='gpu') makes whole batches on the GPU. Pass format='torch' or 'cupy', "
            "and no each_row; or leave `decoder` out."
        )
    (on_cores := copy.copy(images)).decoder = "cpu"
    return on_cores


def _size(name: str, value: object) -> tuple[int, int]:
    sides = value if isinstance(value, tuple | list) else [value] * 2
    if len(sides) != 2:
        raise SettingError(f"{name} is {value!r:.80}; give a number, or (height, width).")
    height, width = (settings.count(name, side) for side in sides)
    if max(height, width) > _LONGEST_SIDE:
        raise SettingError(f"{name} is {value!r:.80}; use at most {_LONGEST_SIDE} for a side.")
    return height, width


def _levels(mean: object, std: object) -> NDArray[np.float32]:
    """For each channel, what each of a byte's values becomes. So all decoders scale alike."""
    centre = _channels("mean", 0 if mean is None else mean)
    spread = _channels("std", 1 if std is None else std)
    if not spread.all():
        raise SettingError(f"std is {std!r:.80}; values cannot be divided by 0.")
    return np.asarray((np.arange(256, dtype=np.float32) / 255 - centre) / spread, np.float32)


def _channels(name: str, value: object) -> NDArray[np.float32]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    each: Sequence[Any] = listed if isinstance(listed, tuple | list) else [listed] * 3
    if len(each) != 3 or not all(isinstance(v, Real) and math.isfinite(v) for v in each):
        raise SettingError(f"{name} is {value!r:.80}; give a number, or three for R, G and B.")
    if not all(0 <= v <= 1 for v in each):
        raise SettingError(
            f"{name} is {value!r:.80}, but applies to values from 0 to 1. If it is meant for "
            "values up to 255, divide it by 255."
        )
    return np.array(each, np.float32)[:, None]
