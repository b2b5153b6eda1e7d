"""Save the classes that a Spark job loads, beside PySpark. Test JVMs map them, and start sooner."""

import fcntl
import os
import sys
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession

from spark_gpu_bind.testing.cluster import QUICK_JVM

ARCHIVE = Path(pyspark.__file__).with_name(f"classes-{pyspark.__version__}.jsa")

fcntl.flock(os.open(ARCHIVE.parent, os.O_RDONLY), fcntl.LOCK_EX)  # CI runs two targets at once
if not ARCHIVE.exists():
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    partial = ARCHIVE.with_suffix(".partial")
    options = f"{QUICK_JVM} -Xlog:disable '-XX:ArchiveClassesAtExit={partial}'"
    conf = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": options,
        "spark.log.level": "ERROR",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with SparkSession.builder.config(map=conf).getOrCreate() as spark:
        spark.range(9).repartition(2, "id").mapInArrow(lambda rows: rows, "id long").collect()
        jvm = spark.sparkContext._gateway.proc
    jvm.communicate()  # it exits when its input ends, and writes the archive then
    if partial.exists():  # some JVMs cannot, and the tests are then only slower
        partial.rename(ARCHIVE)
