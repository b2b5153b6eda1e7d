"""Transcribe a folder of recordings, of any length, with Whisper.

python transcription.py FOLDER
"""

import io
import sys

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_gpu_bind as sgb

MODEL, RATE, SECONDS = "openai/whisper-tiny", 16_000, 30


def windows(content):
    """One at a time, so that a recording of hours is never decoded whole."""
    import soundfile
    import soxr

    with soundfile.SoundFile(io.BytesIO(content)) as file:
        for block in file.blocks(SECONDS * file.samplerate, dtype="float32", always_2d=True):
            yield soxr.resample(block.mean(1), file.samplerate, RATE)


def features(batch):
    from transformers import WhisperFeatureExtractor

    extractor = sgb.cached("extractor", lambda: WhisperFeatureExtractor.from_pretrained(MODEL))
    return extractor(batch, sampling_rate=RATE, return_tensors="np").input_features


def load(device):
    from transformers import AutoTokenizer, WhisperForConditionalGeneration

    whisper = WhisperForConditionalGeneration.from_pretrained(MODEL).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def transcribe(batch):
        tokens = whisper.generate(batch.to(whisper.dtype), task="transcribe")
        return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    return transcribe


def main(spark, folder, device="cuda"):
    transcribe = sgb.predict_udf(
        load, "string", device=device, split=windows, prepare=features, ragged=True,
        batch_size=64, shared=True,
    )  # fmt: skip
    files = spark.read.format("binaryFile").load(folder)
    scored = transcribe.with_column(files, "windows", "content", error_col="error")
    text = F.array_join("windows", " ").alias("text")
    return scored.select("path", text, "windows", "error").orderBy("path")


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        main(spark, sys.argv[1]).drop("windows").show(truncate=False)
