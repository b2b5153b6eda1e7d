"""Compares the routes on a Delta table with deletes on S3, where /dev/shm holds 64 MiB."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession

import spark_gpu_bind as sgb

sys.path.append(str(Path(__file__).parents[2]))
warnings.filterwarnings("error", "Rows go through Arrow")


def compare_on_delta(spark):
    from generated import PLANS, assert_routes_agree, random_table

    place = "s3a://bucket/table"
    table = random_table(spark, 7).selectExpr("*", "array(id + 0.5d, 2) pair", "string(id) text")
    plain = [name for name, kind in table.dtypes if kind != "vector"]
    writer = table.select(plain).write.format("delta")
    writer.option("delta.enableDeletionVectors", "true").save(place)
    spark.sql(f"delete from delta.`{place}` where id % 5 = 0")
    stored = spark.read.format("delta").load(place)
    assert_routes_agree(PLANS["joined"](stored), ["id", "pair", "text"])
    floats = f"array({', '.join(['float(id)'] * 9)}) x"
    last = sgb.predict_udf(lambda _: lambda x: x[:, -1], "double", "numpy", device="cpu")
    for most_fields in (1, 100):  # under the first, it counts as a wide table
        spark.conf.set("spark.sql.codegen.maxFields", most_fields)
        total = stored.selectExpr(floats).select(last("x").alias("y")).groupBy().sum("y")
        assert total.collect()[0][0] == sum(n for n in range(1200) if n % 5)
        assert "PackColumns" in total._jdf.queryExecution().executedPlan().toString()
    changes = spark.sql(f"describe history delta.`{place}` limit 1").first().operationMetrics
    return {"rows": stored.count(), "vectors": int(changes["numDeletionVectorsAdded"])}


def score_beside_a_straggler(spark):
    """The first attempt at one partition stops halfway, so only its twin can finish."""

    def model(rows):
        task = TaskContext.get()
        if task.partitionId() == 3 and not task.attemptNumber() and rows[0, 0] > 85_000:
            time.sleep(3600)
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        lane = next((link for link in links if "spark-gpu-bind-lane-" in link), None)
        return rows[:, -1], [lane] * len(rows), [task.attemptNumber()] * len(rows)

    returns = "y double, lane string, attempt int"
    score = sgb.predict_udf(lambda _: model, returns, "numpy", device="cpu", batch_size=1000)
    rows = spark.range(0, 100_000, 1, 4).selectExpr("id", "array_repeat(id + 0d, 500) x")
    scored = rows.select("id", score("x").alias("s")).select("id", "s.*")
    totals = ["count_if(y = id) right", "collect_set(lane) lanes", "max(attempt) attempt"]
    return scored.selectExpr(*totals).first().asDict()


if __name__ == "__main__":
    session = sgb.configure(SparkSession.builder).getOrCreate()
    seen = compare_on_delta(session) | score_beside_a_straggler(session)
    Path(sys.argv[1]).write_text(json.dumps(seen))
