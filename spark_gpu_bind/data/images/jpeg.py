"""Which files the GPU may decode. complete.cu then checks their data."""

import io
import struct
from typing import NamedTuple

START, END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _CODES, _SCAN, _EXIF_OR_XMP, _ADOBE = 0xFFC0, 0xFFC4, 0xFFDA, 0xFFE1, 0xFFEE
_HARMLESS = frozenset({_CODES, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)})  # tables and notes
_SEGMENT, _FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")
# Each component's sampling: grey, 4:4:4, 4:2:2, 4:4:0 and 4:2:0.
_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11")
_NUMBERINGS = (b"\x01", b"\x01\x02\x03")  # with other names, components may be R, G and B
_ADOBE_TRANSFORM, _YCBCR, ORIENTATION = 15, b"\x01", 0x0112
_LEAST_SIDE, _MOST_SIDE, MOST_BYTES = 64, 16384, 192 << 20  # of a file, and of its pixels


class Header(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int  # as in EXIF, from 1 to 8

    @property
    def upright(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def plain_header(file: memoryview) -> Header | None:
    """For a baseline JPEG, in grey or YCbCr, that has its end. Pillow judges all other files.

    Pillow's own reading of a header is slower, and does not tell all of this.
    """
    if file[:2] != START or file[-2:] != END:
        return None
    at, size, markers = 2, None, set()
    try:
        while (segment := _SEGMENT.unpack_from(file, at))[0] != _SCAN:
            if (marker := segment[0]) == _BASELINE and not size:
                bits, *size, count = _FRAME.unpack_from(file, at + 4)
                components = bytes(file[at + 10 : at + 10 + 3 * count])
            elif marker not in _HARMLESS or (
                marker == _ADOBE and file[at + _ADOBE_TRANSFORM :][:1] != _YCBCR
            ):
                return None
            markers.add(marker)
            at += 2 + segment[1]
    except struct.error:
        return None
    if not size or bits != 8 or file[at + 4 : at + 5] != bytes([count]):  # one scan has them all
        return None
    if _CODES not in markers:  # as in a video's frame
        return None
    if components[::3] not in _NUMBERINGS or components[1::3] not in _SAMPLINGS:
        return None
    if (
        min(size) < _LEAST_SIDE
        or max(size) > _MOST_SIDE
        or max(3 * size[0] * size[1], len(file)) > MOST_BYTES
    ):
        return None
    orientation = _orientation(file[: at + 2 + segment[1]]) if _EXIF_OR_XMP in markers else 1
    return Header(size[0], size[1], orientation) if orientation else None


def _orientation(header: memoryview) -> int | None:
    from PIL import JpegImagePlugin

    try:
        value = JpegImagePlugin.JpegImageFile(io.BytesIO(header)).getexif().get(ORIENTATION, 1)
    except Exception:
        return None
    return int(value) if value in range(1, 9) else 1
