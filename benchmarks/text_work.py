"""Texts of mixed lengths, their tokens, and an encoder of MiniLM's shape with random weights."""

import functools

import numpy as np

WORDS, FEWEST_TOKENS, MOST_TOKENS = 20_000, 5, 512


def text(seed, rank):
    """Its length is log-uniform, as `rank` goes from 0 to 1. Each word is one token."""
    length = round(FEWEST_TOKENS * (MOST_TOKENS / FEWEST_TOKENS) ** rank)
    numbers = np.random.default_rng(seed).integers(WORDS, size=length)
    return " ".join([f"W{number}" for number in numbers.tolist()])


def prepare(texts):
    """Tokens, padded with zeros to the longest of these texts."""
    rows = [each.ids for each in _tokenizer().encode_batch_fast(list(texts))]
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return tokens


@functools.cache
def _tokenizer():
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    vocabulary = ["[PAD]", "[UNK]", *(f"w{n}" for n in range(WORDS))]
    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(vocabulary)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def loader(tiny, watched):
    def load(device):
        import torch
        from transformers import BertConfig, BertModel

        torch.manual_seed(0)
        width, layers, heads = (16, 1, 1) if tiny else (384, 6, 12)
        shape = BertConfig(
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=4 * width,
        )
        with torch.device(device):
            network = BertModel(shape, add_pooling_layer=False).eval().requires_grad_(False)
        network.to(torch.float32 if device == "cpu" else torch.float16)
        # cuDNN's attention makes a plan for each new shape, and here most batches have their own.
        torch.backends.cuda.enable_cudnn_sdp(False)

        def embed(tokens):
            mask = tokens > 0
            states = network(input_ids=tokens, attention_mask=mask).last_hidden_state
            return (states * mask[..., None]).sum(1, dtype=torch.float32) / mask.sum(1, True)

        return watched(embed)

    return load
