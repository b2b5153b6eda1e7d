"""Text embeddings with predict_udf. The model is loaded once for each worker and GPU."""

import zlib

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb

BUCKETS = 4096


def load(device):
    """A bag of hashed words. A pretrained encoder goes in the same place."""
    import torch

    torch.manual_seed(0)
    words = torch.nn.Embedding(BUCKETS, 64).to(device)

    def embed(texts):  # strings arrive as a list; numbers would arrive on the device
        ids = [[zlib.crc32(word.encode()) % BUCKETS for word in text.split()] for text in texts]
        means = [words(torch.tensor(row, device=device)).mean(0) for row in ids]
        return torch.nn.functional.normalize(torch.stack(means))

    return embed


def main(spark, device="cuda"):
    texts = ["each task has a gpu", "a gpu has each task", "something else entirely"]
    table = spark.createDataFrame([(text,) for text in texts], "text string")
    embed = sgb.predict_udf(load, returns="array<float>", format="torch", device=device)
    return [row.embedding for row in table.withColumn("embedding", embed("text")).collect()]


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        print(main(spark))
