"""Recordings of mixed lengths, their windows and features, and Whisper with random weights."""

import functools
import io
import wave

import numpy as np

RATE, SHORTEST_SECONDS, WINDOW = 16_000, 5, 30 * 16_000
FRAME, HOP, MELS, NEW_TOKENS = 400, 160, 80, 32
FEATURES = MELS, WINDOW // HOP


def recording(longest_seconds, seed, rank):
    """A WAV file, whose length is log-uniform as `rank` goes from 0 to 1. Its windows differ."""
    random = np.random.default_rng(seed)
    length = round(RATE * SHORTEST_SECONDS * (longest_seconds / SHORTEST_SECONDS) ** rank)
    second, parts = np.arange(RATE) / RATE, []
    for _ in range(0, length, WINDOW):
        tone = np.sin(2 * np.pi * random.integers(100, 4000) * second)
        sound = (tone + random.normal(0, 0.1, RATE)) * 10 ** random.uniform(1.5, 4)
        parts.append(np.resize(sound.astype(np.int16), WINDOW))
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(np.concatenate(parts)[:length].tobytes())
    return file.getvalue()


def windows(data):
    """The samples of each 30 seconds. The last window is shorter."""
    with wave.open(io.BytesIO(data)) as reader:
        while frames := reader.readframes(WINDOW):
            yield np.frombuffer(frames, np.int16)


def prepare(pieces):
    """Whisper's log-mel features, of shape (n, 80, 3000)."""
    from scipy import fft

    features = np.empty((len(pieces), *FEATURES), np.float16)
    taper = np.hanning(FRAME + 1)[:-1].astype(np.float32) / 2**15
    for n, samples in enumerate(pieces):
        padded = np.zeros(WINDOW + FRAME, np.float32)
        padded[FRAME // 2 :][: len(samples)] = samples
        frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:WINDOW:HOP]
        power = np.abs(fft.rfft(frames * taper)) ** 2
        levels = np.log10(np.maximum(_mel_filters() @ power.T, 1e-10))
        features[n] = np.maximum(levels, levels.max() - 8) / 4 + 1
    return features


@functools.cache
def _mel_filters():
    edges = np.geomspace(700, 700 + RATE / 2, MELS + 2) - 700
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    triangles = [np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(MELS)]
    return (triangles * (2 / (edges[2:] - edges[:-2]))[:, None]).astype(np.float32)


def loader(tiny, watched):
    def load(device):
        import torch
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        torch.manual_seed(0)
        width, layers, heads = (16, 1, 1) if tiny else (512, 6, 8)
        sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
        both = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
        # With smaller weights, the sound would hardly reach the result.
        shape = WhisperConfig(d_model=width, init_std=width**-0.5, **both)
        kind = torch.float32 if device == "cpu" else torch.float16
        with torch.device(device):
            network = WhisperForConditionalGeneration(shape).to(kind).eval().requires_grad_(False)
        # cuDNN's attention makes a plan for each new shape, and each step has its own.
        torch.backends.cuda.enable_cudnn_sdp(False)

        def transcribe(features):
            heard, cache, scores = network.model.encoder(features.to(kind)), None, []
            tokens = torch.full((len(features), 1), shape.decoder_start_token_id, device=device)
            for _ in range(2 if tiny else NEW_TOKENS):
                step = network(
                    encoder_outputs=heard,
                    decoder_input_ids=tokens,
                    past_key_values=cache,
                    use_cache=True,
                )
                (score, tokens), cache = step.logits.max(-1), step.past_key_values
                scores.append(score)
            # Rounding can turn a near tie, and with it all later scores. The first is comparable.
            return scores[0][:, 0].float()

        return watched(transcribe)

    return load
