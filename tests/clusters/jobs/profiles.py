"""Run a stage in executors of a profile with the default number of GPUs, and then with more."""

import json
import os

from pyspark.resource import ExecutorResourceRequests, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()


def masks(gpus):
    executors = (
        ExecutorResourceRequests().memory("600m").resource("gpu", gpus, "./discover-gpus.sh")
    )
    tasks = TaskResourceRequests().resource("gpu", 0.5)
    profile = ResourceProfileBuilder().require(executors).require(tasks).build
    rows = spark.sparkContext.parallelize([0], 1).withResources(profile)
    return rows.map(lambda _: os.environ["_SPARK_GPU_BIND_JVM_MASK"]).collect()


seen = {"masks": masks(gpus=1)}
try:
    masks(gpus=2)
except Exception as error:
    seen["refusal"] = str(error)[:1000]
print("\nSEEN", json.dumps(seen), flush=True)
spark.stop()
