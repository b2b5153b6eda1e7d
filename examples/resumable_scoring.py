"""Score a table so that the job can be killed: python resumable_scoring.py OUTPUT [ROWS]

Stop it at any moment and run it again, or run it with more rows. It scores only what is missing.
"""

import sys

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb


def load(device):
    """A costly network with random weights. A trained one goes in the same place."""
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(1, 1024), *(torch.nn.Linear(1024, 1024) for _ in range(8))]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 1)).to(device)
    return lambda amounts: network(amounts[:, None])[:, 0]


def main(spark, output, rows=20_000_000, device="cuda"):
    orders = spark.range(int(rows)).selectExpr("id order_id", "float(id % 977) amount")
    risk = sgb.predict_udf(load, returns="float", format="torch", device=device)
    return sgb.write_resumable(
        orders,
        lambda todo: risk.with_column(todo, "risk", "amount", error_col="error"),
        output,
        key="order_id",
        version="risk-1",
        commit_seconds=5,
    )


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        print(main(spark, *sys.argv[1:]))
