"""A hand-written XGBoost loop. The tracker runs beside the driver, and sees no GPU."""

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb
from spark_gpu_bind.xgboost import tracker


def main(spark, workers=2, device="cuda"):
    """Every rank returns the same error, measured over all rows."""
    table = spark.range(4000).selectExpr("array(rand(1), rand(2)) AS x")
    table = table.selectExpr("x", "x[0] * x[1] AS y")

    with tracker(workers) as running:
        arguments = running.worker_args()

        def train(ctx):
            import xgboost as xgb

            (rows,) = ctx.batches(4000, format="cupy" if ctx.device.is_gpu else "numpy")
            with xgb.collective.CommunicatorContext(**arguments, dmlc_task_id=str(ctx.rank)):
                matrix = xgb.QuantileDMatrix(rows["x"], rows["y"])
                booster = xgb.train({"device": str(ctx.device)}, matrix, num_boost_round=20)
                return float(booster.eval(matrix).split(":")[-1])

        return sgb.run(train, table, workers=workers, device=device)


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        print(main(spark))
