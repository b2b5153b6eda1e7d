"""One file on the CPU. This defines the result that the GPU's decoder is held to."""

import contextlib
import importlib
import io
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from spark_gpu_bind.data.formats import import_library
from spark_gpu_bind.data.images import jpeg
from spark_gpu_bind.data.images.spec import Images
from spark_gpu_bind.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

# Some of Pillow's other formats start a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_PIXELS_AT_ONCE = 128 << 20  # for a process's threads together
_MOST_CROPS = 16  # in a resized image. Of a longer strip, only the crop is resized.
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270",
    7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip
_FILLER = bytes(range(1, 255)) * 8
_GREY = 128  # what decoders make of the blocks that a JPEG lacks


def require_pillow() -> None:
    """With its formats, which import each other, so threads must not load them at once."""
    import_library("PIL", "Images needs Pillow: install spark-gpu-bind's images extra.")
    importlib.import_module("PIL.Image").init()


def decoded(images: Images, file: memoryview | None) -> NDArray[np.uint8]:
    """Of shape (height, width, 3). Raises DataError for a bad file."""
    from PIL import Image

    if not file:
        raise DataError("The file is null." if file is None else "The file is empty.")
    try:
        with _decodes.strictly(), _opened(file) as image:
            if (pixels := image.width * image.height) > images.max_pixels:
                raise DataError(
                    f"The image has {image.width} x {image.height} pixels, and max_pixels is "
                    f"{images.max_pixels:,}. Raise that, or filter the row out."
                )
            with _decodes.room_for(pixels):
                if file[:2] == jpeg.START:
                    _require_all_blocks(image, file)
                return np.asarray(_framed(images, _upright_rgb(image)))
    except (DataError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise DataError(f"The image has more pixels than max_pixels allows. {error}") from None
    except Image.UnidentifiedImageError:
        raise DataError(
            f"The file is no image, or its header is damaged. It begins with {bytes(file[:16])!r}. "
            f"Use one of {', '.join(_FORMATS)}."
        ) from None
    except Exception as error:  # each of Pillow's formats has its own kinds
        raise DataError(f"The image is cut short or damaged: {error}") from None


def _opened(file: memoryview | bytes) -> "Image":
    from PIL import Image

    return Image.open(io.BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])


def _require_all_blocks(image: "Image", file: memoryview) -> None:
    """Pillow accepts a JPEG that was cut and then given its end. A whole one ignores more data."""
    corner = np.asarray(image.getpixel((image.width - 1, image.height - 1)))
    if file[-2:] == jpeg.END and np.isin(corner, (_GREY - 1, _GREY)).all():  # CMYK is inverted
        with _opened(b"".join([file[:-2], _FILLER, jpeg.END])) as longer:
            if longer.tobytes() != image.tobytes():
                raise OSError("its data ends before its last row")


def _upright_rgb(image: "Image") -> "Image":
    from PIL import Image

    image.load()  # which turns a TIFF itself
    # Not by exif_transpose, which also rewrites the tags, and raises for many cameras' odd ones.
    if turn := _TURNS.get(image.getexif().get(jpeg.ORIENTATION)):
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I;16"):  # `convert` would make all but the darkest values white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise DataError(
            "The image has 32-bit values, whose range is not known. Scale it in a `prepare` of "
            "your own."
        )
    image.info.pop("transparency", None)  # it is dropped, and a palette's would cause a warning
    return image if image.mode == "RGB" else image.convert("RGB")


def _framed(images: Images, image: "Image") -> "Image":
    from PIL import Image

    to, (height, width) = images.framing(image.height, image.width), images.crop
    method = Image.Resampling[images.interpolation.upper()]
    box = to.left, to.top, to.left + width, to.top + height
    if to.height * to.width <= _MOST_CROPS * height * width:
        return image.resize((to.width, to.height), method).crop(box)
    x, y = image.width / to.width, image.height / to.height
    right, bottom = min(box[2] * x, image.width), min(box[3] * y, image.height)
    return image.resize((width, height), method, (box[0] * x, box[1] * y, right, bottom))


class _Decodes:
    """Those of all of this process's threads."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = self._pixels = 0
        self._was_lenient = False

    @contextlib.contextmanager
    def strictly(self) -> Iterator[None]:
        """Many programs set this flag of Pillow's, which fills a cut file with grey."""
        from PIL import ImageFile

        with self._changed:
            self._was_lenient |= ImageFile.LOAD_TRUNCATED_IMAGES
            ImageFile.LOAD_TRUNCATED_IMAGES, self._count = False, self._count + 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                if self._was_lenient and not self._count:
                    ImageFile.LOAD_TRUNCATED_IMAGES, self._was_lenient = True, False

    @contextlib.contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._pixels or self._pixels + pixels <= _PIXELS_AT_ONCE
            )
            self._pixels += pixels
        try:
            yield
        finally:
            with self._changed:
                self._pixels -= pixels
                self._changed.notify_all()


_decodes = _Decodes()
