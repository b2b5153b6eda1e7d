"""JPEGs of mixed sizes, their decoding by hand, and ResNet-50 with seeded random weights."""

import contextlib
import io
import math

import numpy as np

RESIZE, CROP = 256, 224
ASPECTS = [4 / 3, 3 / 4, 3 / 2, 2 / 3, 4 / 3, 16 / 9, 1, 3 / 2]


def photograph(pixels, grain, seed, _rank):
    """A JPEG of between half and one and a half times `pixels`. Grain decides its bytes."""
    from PIL import Image

    random = np.random.default_rng(seed)
    aspect = ASPECTS[seed % len(ASPECTS)] * random.uniform(0.95, 1.05)
    height = round(math.sqrt(pixels * random.uniform(0.5, 1.5) / aspect))
    width = round(height * aspect)
    shapes = random.integers(128, size=(12, 16, 3)) + random.integers(128, size=3)
    smooth = np.asarray(Image.fromarray(shapes.astype(np.uint8)).resize((width, height)))
    grainy = smooth + random.integers(-grain, grain + 1, (height, width, 1), np.int16)
    image = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def framing(height, width):
    """The resized height and width, and the crop's top and left, as in torchvision."""
    tall, wide = (RESIZE * side // min(height, width) for side in (height, width))
    return tall, wide, round((tall - CROP) / 2), round((wide - CROP) / 2)


def prepare(files):
    """Pixels of shape (n, height, width, 3), from Pillow."""
    from PIL import Image

    pixels = np.empty((len(files), CROP, CROP, 3), np.uint8)
    for n, data in enumerate(files):
        image = Image.open(io.BytesIO(data))
        image = image if image.mode == "RGB" else image.convert("RGB")
        tall, wide, top, left = framing(image.height, image.width)
        smaller = image.resize((wide, tall), Image.BILINEAR)
        pixels[n] = smaller.crop((left, top, left + CROP, top + CROP))
    return pixels


def device_decoder(device):
    """A function from files to pixels on the device, as `prepare` shapes them."""
    import torch

    decoded = _pillow_decoded if device == "cpu" else _nvimgcodec_decoder()
    kind = torch.float32 if device == "cpu" else torch.float16

    def framed(image):
        tall, wide, top, left = framing(*image.shape[:2])
        planes = image.permute(2, 0, 1)[None].to(kind, memory_format=torch.contiguous_format)
        smaller = torch.nn.functional.interpolate(
            planes, (tall, wide), mode="bilinear", antialias=True
        )
        return smaller[0, :, top : top + CROP, left : left + CROP]

    def pixels(files):
        with decoded(files) as images:
            batch = torch.stack([framed(torch.as_tensor(each, device=device)) for each in images])
        return batch.permute(0, 2, 3, 1)

    return pixels


def _nvimgcodec_decoder():
    import torch
    from nvidia import nvimgcodec

    stream, decoder = torch.cuda.Stream(), nvimgcodec.Decoder(max_num_cpu_threads=4)

    @contextlib.contextmanager
    def decoded(files):
        with torch.cuda.stream(stream):
            yield decoder.decode(files, cuda_stream=stream.cuda_stream)
        stream.synchronize()

    return decoded


@contextlib.contextmanager
def _pillow_decoded(files):
    from PIL import Image

    yield [np.array(Image.open(io.BytesIO(data))) for data in files]


def loader(tiny, watched):
    def load(device):
        import timm
        import torch

        torch.manual_seed(0)
        kind = torch.float32 if device == "cpu" else torch.float16
        with torch.device(device):
            network = timm.create_model("test_resnet" if tiny else "resnet50")
        network.to(kind, memory_format=torch.channels_last).eval().requires_grad_(False)

        def classify(pixels):
            if pixels.shape[-1] == 3:  # Pillow's order. The model takes it without a copy.
                pixels = pixels.permute(0, 3, 1, 2)
            return network(pixels.to(kind, memory_format=torch.channels_last) / 255).float()

        return watched(classify)

    return load
