"""Resumable writes under the URI that is the argument. It needs the tests' folder on its path."""

import json
import sys
import tempfile
from pathlib import Path

import resuming
from pyspark.sql import SparkSession

import spark_gpu_bind as sgb

builder = SparkSession.builder.config("spark.sql.execution.arrow.maxRecordsPerBatch", 20)
spark = sgb.configure(builder).getOrCreate()
files = {}
checks = [*resuming.CHECKS[1:], *resuming.FOLDER_CHECKS]
for check in [*checks, resuming.check_large_pieces, resuming.check_a_hundred_commits]:
    path = f"{sys.argv[1]}/{check.__name__}"
    target = resuming.Target(spark, lambda path=path: spark.read.parquet(path), path=path)
    check(target, resuming.Model(Path(tempfile.mkdtemp())))
    files[check.__name__] = len(target.read().inputFiles())
print("SEEN", json.dumps(files))
