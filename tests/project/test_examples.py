"""The examples, on one cluster. Several download a small model from the Hugging Face hub."""

from pathlib import Path

import numpy as np
import pytest
from harness import example

import spark_gpu_bind as sgb
from spark_gpu_bind.testing import touch_gpu

pytestmark = pytest.mark.torch


def test_ddp_training(spark):
    first, second = example("ddp_training").main(spark, device="cpu")
    assert first == second == pytest.approx([3, -1], abs=0.01)


def test_embeddings(spark):
    first, same_words, other = np.array(example("embeddings").main(spark, device="cpu"))
    assert first @ same_words == pytest.approx(1) and first @ other < 0.9


def test_resumable_scoring(spark, tmp_path):
    main = example("resumable_scoring").main
    summaries = [main(spark, tmp_path / "out", rows, device="cpu") for rows in (200, 250)]
    assert [(each.written, each.skipped) for each in summaries] == [(200, 0), (50, 200)]
    assert spark.read.parquet(str(tmp_path / "out")).where("risk is not null").count() == 250


def test_cupy_threads(spark):
    def on_own_gpu(_):  # the simulator cannot compute; the hardware tests run the CuPy
        return touch_gpu() == sgb.assignment().device.uuid

    assert example("cupy_threads").main(spark, on_own_gpu) == [True] * 32


def test_xgboost_by_hand(spark):
    first, second = example("xgboost_by_hand").main(spark, device="cpu")
    assert first == second < 0.02


def test_sentence_embeddings(spark):
    *vectors, absent = example("sentence_embeddings").main(spark, device="cpu")
    cat, kitten, rates = np.array(vectors)
    assert absent is None and cat.shape == (384,) and cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_image_classifier(spark, tmp_path):
    from sklearn import datasets

    pagoda = Path(datasets.__file__).with_name("images").joinpath("china.jpg").read_bytes()
    (tmp_path / "cut short.jpg").write_bytes(pagoda[:5000])
    (tmp_path / "pagoda.jpg").write_bytes(pagoda)
    broken, whole = example("image_classifier").main(spark, str(tmp_path), device="cpu").collect()
    assert broken.label is None and "cut short" in broken.error
    assert (whole.label, whole.error) == ("bell cote, bell cot", None)


def test_transcription(spark, tmp_path):
    import soundfile
    import soxr

    # Each is one sentence, synthesised by eSpeak NG.
    speech = Path(__file__).with_name("speech")
    (weather, rate), (station, _) = (
        soundfile.read(speech / f"{n}.ogg") for n in ("weather", "station")
    )
    long = soxr.resample(
        np.concatenate([np.pad(station, (0, 30 * rate - len(station))), weather]), rate, 44_100
    )
    soundfile.write(tmp_path / "a long.flac", np.stack([long, long], 1) / 2, 44_100)
    soundfile.write(tmp_path / "b short.wav", weather, rate)
    (tmp_path / "c page.wav").write_text("<html>")
    long, short, bad = example("transcription").main(spark, str(tmp_path), device="cpu").collect()
    assert len(long.windows) == 2 and "station" in long.windows[0] and "today" in long.windows[1]
    assert (
        short.text.strip(".").endswith("today")
        and bad.text is None
        and "not recognised" in bad.error
    )


def test_document_embeddings(spark, tmp_path):
    cats, rates = "The cat sleeps on the warm sofa. ", "Interest rates rose again this year. "
    for name, text in {
        "long": cats * 45 + rates * 60,
        "short": "A kitten is napping.",
        "blank": " ",
    }.items():
        (tmp_path / name).write_text(text)
    rows = example("document_embeddings").main(spark, str(tmp_path), device="cpu").collect()
    *long, short = sorted(rows)
    assert [(row.file_name, row.number) for row in long] == [("long", n) for n in range(5)]
    assert long[0].chunk.startswith(cats) and long[-1].chunk.endswith(rates.strip())
    first, *_, last = (np.dot(row.embedding, short.embedding) for row in long)
    assert short.chunk == "A kitten is napping." and first > 0.25 > 0.1 > last


def test_extraction(spark):
    rows = example("extraction").main(spark, engine="transformers", device="cpu")
    assert [(row.age, row.city, row.error) for row in rows] == [
        (34, "Lisbon", None),
        (58, "Osaka", None),
        (None, None, None),
    ]


def test_fine_tuning(spark, tmp_path):
    assert example("fine_tuning").main(spark, str(tmp_path), device="cpu") == [0, 1]
