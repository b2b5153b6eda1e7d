"""Load plugin/FailedGpus.java into the driver, so that Spark stops handing out a failed GPU."""

import weakref
from importlib import resources

from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.spark import driver_internals, driver_jvm
from spark_gpu_bind.spark.java import JavaObject

log = logs.logger(__name__)
_listeners: weakref.WeakKeyDictionary[object, JavaObject | None] = weakref.WeakKeyDictionary()


def leave_out_failed_gpus(spark: SparkSession) -> None:
    """Where it cannot be done, a task on a failed GPU still fails with the cause."""
    if driver_internals.is_connect(spark) or spark.sparkContext in _listeners:
        return
    _listeners[spark.sparkContext] = None
    try:
        with resources.as_file(resources.files(__package__) / "home" / "plugin.jar") as jar:
            listener = driver_jvm.add_listener(spark.sparkContext, jar, "sparkgpubind.FailedGpus")
        _listeners[spark.sparkContext] = listener
    except Exception as error:  # a vendor's Spark, or a locked gateway
        log.warning("Spark will go on handing out a GPU that fails: %.300s", error)


def gpus_in_use(spark: SparkSession, resource: str) -> int | None:
    """How many GPUs Spark hands out, less those that have failed. None if that is unknown."""
    listener = _listeners.get(spark.sparkContext)
    return None if listener is None or (count := int(listener.count(resource))) < 0 else count
