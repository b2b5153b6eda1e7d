"""The rows, the preparation and the models of models.py. Weights are random, and seeded."""

import functools
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

WORDS, TOKENS, DISTINCT = 20_000, 32, 64
NETWORKS = {"resnet50": "resnet50", "vit-l": "vit_large_patch16_224", "tiny": None}


def write_rows(work, folder, rows, files):
    made = map(_text, range(rows // files)) if work == "text" else _jpegs(rows // files)
    table, group = pa.table({"x": list(made)}), 4096 if work == "text" else 256
    pq.write_table(table, folder / "0.parquet", group, use_dictionary=False)
    for n in range(1, files):
        shutil.copy(folder / "0.parquet", folder / f"{n}.parquet")


def prepare(work, values):
    """An array with a row for each value."""
    if work == "text":
        return np.array([each.ids for each in _tokenizer().encode_batch(list(values))], np.int32)
    from PIL import Image

    pixels = np.empty((len(values), 224, 224, 3), np.uint8)
    for n, data in enumerate(values):
        smaller = Image.open(io.BytesIO(data)).convert("RGB").resize((341, 256), Image.BILINEAR)
        pixels[n] = smaller.crop((58, 16, 282, 240))
    return pixels


def load(work, device):
    """A function from a tensor on the device to another, with a vector for each row."""
    import torch

    torch.manual_seed(0)
    kind = torch.float32 if device == "cpu" else torch.float16
    with torch.device(device):
        network = _network(work).to(kind).eval().requires_grad_(False)
    if work == "text":
        return lambda ids: network(ids, ids > 0).last_hidden_state.mean(1).float()
    network.to(memory_format=torch.channels_last)
    return lambda pixels: network(pixels.permute(0, 3, 1, 2).to(kind) / 255).float()


def load_for_host_arrays(work, device):
    import torch

    model = load(work, device)
    return lambda rows: model(torch.from_numpy(rows).to(device)).cpu().numpy()


def _network(work):
    from torch import nn

    if work == "text":
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        return BertModel(BertConfig(**sizes))
    if work == "tiny":
        return nn.Sequential(nn.AvgPool2d(1, 32), nn.Flatten(), nn.Linear(147, 1000))
    import timm

    return timm.create_model(NETWORKS[work])


@functools.cache
def _tokenizer():
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    vocabulary = ["[PAD]", "[UNK]", *(f"word{n}" for n in range(WORDS))]
    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(vocabulary)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.enable_padding(length=TOKENS)
    return tokenizer


def _text(seed):
    random = np.random.default_rng(seed)
    return " ".join(f"Word{n}" for n in random.integers(WORDS, size=random.integers(8, TOKENS)))


def _jpegs(count):
    from PIL import Image

    def photograph(seed):
        random = np.random.default_rng(seed)
        shapes = Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8))
        grainy = np.asarray(shapes.resize((500, 375))) + random.normal(0, 12, (375, 500, 3))
        image = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    with ThreadPoolExecutor() as pool:
        distinct = list(pool.map(photograph, range(DISTINCT)))
    return [distinct[n % DISTINCT] for n in range(count)]
