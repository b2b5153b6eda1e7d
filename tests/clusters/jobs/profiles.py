"""Run a stage in executors of a profile that changes only its tasks, and one that asks for more."""

import json
import os

from pyspark.resource import ExecutorResourceRequests, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()


def masks(profile):
    rows = spark.sparkContext.parallelize([0], 1).withResources(profile.build)
    return rows.map(lambda _: os.environ["_SPARK_GPU_BIND_JVM_MASK"]).collect()


def profile_of_tasks():
    return ResourceProfileBuilder().require(TaskResourceRequests().resource("gpu", 0.5))


seen = {"masks": masks(profile_of_tasks())}
larger = ExecutorResourceRequests().resource("gpu", 2, "./discover-gpus.sh")
try:
    masks(profile_of_tasks().require(larger))
except Exception as error:
    seen["refusal"] = str(error)[:1000]
print("\nSEEN", json.dumps(seen), flush=True)
spark.stop()
