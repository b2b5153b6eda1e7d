"""A run and a fit on two executors that dynamic allocation must start, and then remove."""

import json
import time

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb
from spark_gpu_bind.processes import enclosing_jvm
from spark_gpu_bind.spark.driver_internals import executor_count
from spark_gpu_bind.xgboost import XGBRegressor

spark = SparkSession.builder.getOrCreate()
table, at_first = spark.range(100).selectExpr("id % 2 x", "id % 2 label"), executor_count(spark)
options = {"workers": 2, "device": "cpu", "wait_for_slots": 300}
ranks = sgb.run(lambda ctx: [enclosing_jvm(), ctx.rows], table, **options)
scored = XGBRegressor(n_estimators=20, **options).fit(table).transform(table)
error = scored.selectExpr("max(abs(prediction - label))").first()[0]
deadline = time.monotonic() + 300
while executor_count(spark) and time.monotonic() < deadline:
    time.sleep(0.1)
seen = {"executors": [at_first, executor_count(spark)], "ranks": ranks, "error": error}
print("\nSEEN", json.dumps(seen), flush=True)
spark.stop()
