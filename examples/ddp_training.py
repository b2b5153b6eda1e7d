"""PyTorch DistributedDataParallel over a DataFrame, one rank for each GPU."""

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb


def train(ctx):
    import torch

    ctx.init_torch()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in ctx.batches(128, format="torch", epochs=5, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"])
        loss.backward()
        optimizer.step()
    print(f"last loss {loss.item():.2g}")
    return model.module.weight.detach().cpu()[0].tolist()


def main(spark, workers=2, **options):
    """Learn y = 3 x[0] - x[1]. Every rank returns the same weights."""
    table = spark.range(4096).selectExpr("array(float(randn(1)), float(randn(2))) AS x")
    table = table.selectExpr("x", "float(3 * x[0] - x[1]) AS y")
    return sgb.run(train, table, workers=workers, **options)


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        print(main(spark))
