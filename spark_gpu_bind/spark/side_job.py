"""A job without SQL, which nobody waits for, on the Python workers of a session's UDFs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module

from pyspark.sql import SparkSession

from spark_gpu_bind.spark.driver_internals import jvm
from spark_gpu_bind.spark.version import spark_version

_TAGS, _DESCRIPTION = "spark.job.tags", "spark.job.description"


def submit(
    spark: SparkSession, work: Callable[[], None], tasks: int, variables: Mapping[str, str],
    tags: Sequence[str], description: str,
) -> None:  # fmt: skip
    """It is queued when this returns, in the calling thread's job group and scheduler pool."""

    def task(_: int, rows: Iterable[object]) -> list[object]:
        work()
        return list(rows)  # none, but Spark discards a worker that does not read to their end

    context = spark.sparkContext
    rdd = import_module("pyspark.core.rdd" if spark_version() >= (4, 0) else "pyspark.rdd")
    function = rdd._wrap_function(context, task, context.serializer, context.serializer)
    # Each environment has a daemon of its own, and by default SQL's differs in this one variable.
    if spark._jsparkSession.sessionState().conf().pysparkSimplifiedTraceback():
        variables = {**variables, "SPARK_SIMPLIFIED_TRACEBACK": "1"}
    for name, value in variables.items():
        function.envVars().put(name, value)
    empty = context._jsc.parallelize(jvm().java.util.ArrayList(), tasks)
    job = jvm().PythonRDD(empty.rdd(), function, False, False).asJavaRDD()
    before = {key: context.getLocalProperty(key) for key in (_TAGS, _DESCRIPTION)}
    try:
        context.setLocalProperty(_TAGS, ",".join(filter(None, [before[_TAGS], *tags])))
        context.setLocalProperty(_DESCRIPTION, description)
        job.countAsync()
    finally:
        for key, earlier in before.items():
            context._jsc.setLocalProperty(key, earlier)
