"""Cut a folder of text files into chunks that fit the model, and embed each.

python document_embeddings.py FOLDER
"""

import sys

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_gpu_bind as sgb

MODEL, TOKENS, OVERLAP = "sentence-transformers/all-MiniLM-L6-v2", 200, 20


def tokenizer():
    from transformers import AutoTokenizer

    return sgb.cached("tokenizer", lambda: AutoTokenizer.from_pretrained(MODEL))


def chunks(text):
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    places = tokenizer()(text, **options).offset_mapping
    for first in range(0, len(places), TOKENS - OVERLAP):
        own = places[first : first + TOKENS]
        yield text[own[0][0] : own[-1][1]]
        if own[-1] == places[-1]:
            break


def tokenize(texts):
    tokens = tokenizer()(texts, padding=True, return_tensors="np")
    return {"text": texts, "ids": tokens.input_ids, "mask": tokens.attention_mask}


def load(device):
    import torch
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(MODEL).to(device)

    def embed(text, ids, mask):
        sums = (encoder(ids, mask).last_hidden_state * mask[..., None]).sum(1)  # without padding
        return {"chunk": text, "embedding": torch.nn.functional.normalize(sums)}

    return embed


def main(spark, folder, device="cuda"):
    embed = sgb.predict_udf(
        load, "chunk string, embedding array<float>", device=device, split=chunks,
        prepare=tokenize, group_by_length=True, shared=True,
    )  # fmt: skip
    documents = spark.read.text(folder, wholetext=True).select("_metadata.file_name", "value")
    scored = embed.with_column(documents, "chunks", "value")
    numbered = scored.select("file_name", F.posexplode("chunks").alias("number", "piece"))
    return numbered.select("file_name", "number", "piece.*")


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        main(spark, sys.argv[1]).show()
