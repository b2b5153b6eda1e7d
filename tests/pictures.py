"""Image files as people have them, and what Pillow makes of each."""

import functools
import io
import random
from importlib import resources

import numpy as np
from PIL import Image, ImageOps

ORIENTATION = 0x0112
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


@functools.cache
def photograph(name="china.jpg"):
    """From scikit-learn, whose images/README.txt has the credits."""
    return Image.open(
        io.BytesIO((resources.files("sklearn.datasets.images") / name).read_bytes())
    ).convert("RGB")


def saved(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(orientation):
    (exif := Image.Exif())[ORIENTATION] = orientation
    return {"exif": exif}


@functools.cache
def for_the_gpu():
    photo = photograph().resize((333, 251))
    files = {f"turned {n}": saved(photo, **turned(n)) for n in range(10)}
    files |= {name: saved(photo, subsampling=name) for name in ("4:4:4", "4:2:2", "4:2:0")}
    sizes = (64, 64), (65, 700), (1601, 1203), (3000, 70), (256, 256)
    files |= {f"size {size}": saved(photograph("flower.jpg").resize(size)) for size in sizes}
    grey_corner = ImageOps.expand(photo, 40, (128, 128, 128))
    return files | {
        "grey": saved(photo.convert("L")),
        "grey corner": saved(grey_corner),
        "turned by XMP": saved(photo, xmp=XMP),
        "restarts": saved(photo, restart_marker_rows=1, optimize=True, comment="a note"),
        "two pictures": saved(photo, "MPO", save_all=True, append_images=[photo.rotate(90)]),
    }


@functools.cache
def for_the_cores():
    photo = photograph().resize((301, 201))
    (clear := photo.copy()).putalpha(Image.linear_gradient("L").resize(photo.size))
    return {
        "progressive": saved(photo, progressive=True, **turned(6)),
        "CMYK": saved(photo.convert("CMYK")),
        "RGB inside": saved(photo, keep_rgb=True),
        "with a trailer": saved(photo) + b"a phone's video",
        "tiny": saved(photo.resize((9, 7))),
        "one pixel": saved(photo.resize((1, 1)), "PNG"),
        "strip": saved(photo.resize((5, 300)), "PNG"),
        "alpha": saved(clear, "PNG"),
        "palette": saved(clear.quantize(), "PNG"),
        "turned PNG": saved(photo, "PNG", **turned(8)),
        "WebP": saved(clear, "WEBP", **turned(3)),
        "GIF": saved(photo, "GIF", save_all=True, append_images=[photo.rotate(180)]),
        "turned TIFF": saved(photo, "TIFF", **turned(6)),
        "AVIF": saved(photo, "AVIF", speed=10),
        "BMP": saved(photo, "BMP"),
        "TIFF": saved(photo.convert("1"), "TIFF"),
    }


def good():
    return for_the_gpu() | for_the_cores()


@functools.cache
def bad():
    """Each with some words of its error."""
    photo, cut = photograph(), "cut short"
    whole, png = saved(photo), saved(photo, "PNG")
    files = {
        "null": (None, "null"),
        "empty": (b"", "empty"),
        "a page": (b"<html>Not found</html>", "no image"),
        "PostScript": (saved(photo, "EPS"), "no image"),
        "only a header": (whole[:300], "damaged"),
        "half": (whole[: len(whole) // 2], cut),
        "all but 20 bytes": (whole[:-20], cut),
        "half, and zeros": (whole[: len(whole) // 2].ljust(len(whole), b"\0"), cut),
        "half a PNG": (png[: len(png) // 2], cut),
        "half a GIF": (saved(photo, "GIF")[:50_000], cut),
        "half a WebP": (saved(photo, "WEBP")[:9_000], "damaged"),
        "half a progressive": (saved(photo, progressive=True)[:20_000], cut),
        "floats": (saved(photo.convert("F"), "TIFF"), "32-bit"),
    }
    restarts, grey = saved(photo, restart_marker_rows=1), saved(photo.convert("L"))
    for name, file in {"plain": whole, "restarts": restarts, "grey": grey}.items():
        for share in (0.1, 0.5, 0.95):
            files[f"{share} of {name}, and an end"] = (
                file[: int(len(file) * share)] + b"\xff\xd9",
                cut,
            )
    size = whole.index(b"\xff\xc0") + 5
    for side in (10_000, 60_000):
        claims_more = whole[:size] + side.to_bytes(2) * 2 + whole[size + 4 :]
        files[f"{side} squared"] = claims_more, "max_pixels"
    return files


def damaged(count, seed=0):
    """JPEGs with some bytes changed, dropped or added, in the header or the data."""
    chance, files = random.Random(seed), for_the_gpu()
    for _ in range(count):
        file = bytearray(files[chance.choice(["4:2:0", "4:2:2", "4:4:4", "grey", "restarts"])])
        for _ in range(chance.choice([1, 1, 3])):
            at = chance.randrange(2, chance.choice([700, len(file) - 20, len(file) - 20]))
            file[at : at + chance.choice([1, 1, 9])] = chance.randbytes(chance.choice([0, 1, 1, 5]))
        yield bytes(file)


def by_pillow(file, resize=64, crop=56, method=Image.Resampling.BILINEAR):
    """Of shape (3, crop, crop), as torchvision's Resize and CenterCrop have Pillow make it."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA").convert("RGB")
    width, height = (int(resize * side / min(image.size)) for side in image.size)
    left, top = round((width - crop) / 2), round((height - crop) / 2)
    image = image.resize((width, height), method).crop((left, top, left + crop, top + crop))
    return np.asarray(image).transpose(2, 0, 1)
