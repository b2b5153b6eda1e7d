"""What the driver needs from Spark's private API."""

import functools
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from spark_gpu_bind import patches
from spark_gpu_bind.spark.java import JavaObject


def is_connect(spark: SparkSession) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def builder_options(builder: SparkSession.Builder) -> dict[str, str]:
    """The builder's own dictionary: changes to it count."""
    return builder._options


def running_context() -> SparkContext | None:
    return SparkContext._active_spark_context


def after_each_context_starts(action: Callable[[SparkContext], None]) -> None:
    construct = SparkContext.__init__

    @functools.wraps(construct)
    def construct_then_act(context: SparkContext, *arguments: Any, **options: Any) -> None:
        construct(context, *arguments, **options)
        action(context)

    patches.install("pyspark.SparkContext.__init__", SparkContext, construct_then_act)


def worker_variables(context: SparkContext) -> dict[str, str]:
    """What Spark adds to the environment of Python workers. Changes count for later jobs."""
    return context.environment


def launch_settings(options: Mapping[str, object]) -> dict[str, str]:
    """Start the JVM as getOrCreate would; add what spark-submit and spark-defaults.conf set."""
    given = {key: str(value) for key, value in options.items()}
    SparkContext._ensure_initialized(conf=SparkConf().setAll(list(given.items())))
    return dict(SparkConf().getAll()) | given


def jvm_is_running() -> bool:
    return SparkContext._gateway is not None


def stop_jvm() -> None:
    """End the JVM that this process started, so that the next one gets a new environment."""
    gateway = SparkContext._gateway
    if gateway is None or gateway.proc is None:
        return
    gateway.shutdown()
    gateway.proc.stdin.close()
    try:
        gateway.proc.wait(30)
    except subprocess.TimeoutExpired:
        gateway.proc.kill()
        gateway.proc.wait()
    SparkContext._gateway = SparkContext._jvm = None


def detach_from_jvm(error: BaseException | None) -> None:
    """Keep an error and its causes readable: Py4J's and PySpark's ask the JVM for their text."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (kind := type(error)).__module__.startswith(("py4j", "pyspark")):
            try:
                text = str(error)
            except Exception:  # the JVM has already died
                text = f"{kind.__name__}, whose text was lost with the JVM"
            members = {"__str__": lambda _, text=text: text, "__module__": kind.__module__}
            error.__class__ = type(kind.__name__, (kind,), members)
        error = error.__cause__ or error.__context__


def jvm() -> JavaObject:
    view: JavaObject | None = SparkContext._jvm
    assert view is not None
    return view


def conf_keys(spark: SparkSession) -> list[str]:
    """The names of the session's settings, in one round trip."""
    if not is_connect(spark):
        return str(spark._jsparkSession.conf().getAll().keys().mkString("\0")).split("\0")
    if hasattr(type(spark.conf), "getAll"):
        return list(spark.conf.getAll)
    return [row.key for row in spark.sql("SET").collect()]  # Spark 3.5


def driver_pids(spark: SparkSession) -> list[int]:
    if is_connect(spark):
        return [os.getpid()]
    runtime = jvm().java.lang.management.ManagementFactory.getRuntimeMXBean()
    return [os.getpid(), int(str(runtime.getName()).partition("@")[0])]  # Java 8 has no getPid


def task_slots(spark: SparkSession) -> int:
    """How many tasks of the default resource profile can run at once."""
    context = spark.sparkContext._jsc.sc()
    profile = context.resourceProfileManager().defaultResourceProfile()
    return int(context.maxNumConcurrentTasks(profile))


def executor_count(spark: SparkSession) -> int:
    context = spark.sparkContext._jsc.sc()
    return 1 if context.isLocal() else int(context.getExecutorIds().size())


def hadoop_configuration(spark: SparkSession) -> JavaObject:
    session: JavaObject = spark._jsparkSession
    return session.sessionState().newHadoopConf()
