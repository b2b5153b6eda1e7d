"""Load the Java in rows/ into a session, which gives it the mapped route."""

import functools
import threading
import warnings
import weakref
from pathlib import Path

from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.jvm import compiler, scheduling
from spark_gpu_bind.spark import jars
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.spark.version import spark_version

CATALOG = "spark_gpu_bind"
_SETTING = f"spark.sql.catalog.{CATALOG}"
log = logs.logger(__name__)
_lock = threading.Lock()
_sessions: weakref.WeakKeyDictionary[SparkSession, str | None] = weakref.WeakKeyDictionary()
_applications: weakref.WeakSet[object] = weakref.WeakSet()
_built: list[Path] = []


def load(spark: SparkSession, warn: bool = True) -> bool:
    """Whether the session has the classes. If it cannot, the first call warns and says why."""
    with _lock:
        if spark not in _sessions:
            scheduling.leave_out_failed_gpus(spark)
            _sessions[spark] = obstacle = _try_to_load(spark)
            if obstacle and warn:
                warn_of_arrow_route(f"its Java could not be loaded ({obstacle})")
        return _sessions[spark] is None


def warn_of_arrow_route(cause: str) -> None:
    warnings.warn(
        f"Rows go through Arrow, which gives the same results and is slower than spark_gpu_bind's "
        f"mapped route: {cause}. Pass direct_read=False to choose that without a warning.",
        stacklevel=2,
    )


def _try_to_load(spark: SparkSession) -> str | None:
    try:
        if is_connect(spark):
            spark.addArtifact(str(_jar(compiler.in_new_jvm)))
        elif spark.sparkContext not in _applications:
            jars.add_jar(spark, _jar(functools.partial(jars.compile_in_driver, spark)))
            _applications.add(spark.sparkContext)
        if spark.conf.get(_SETTING, None) is None:
            spark.conf.set(_SETTING, "spark_gpu_bind.Catalog")
        spark.sql(f"select {CATALOG}.release(0L)").schema  # noqa: B018 (analysed, and not run)
    except Exception as error:  # a vendor's Spark, a locked server or a client without Java
        log.debug("The mapped route cannot be loaded.", exc_info=True)
        return " ".join(str(error).split("\n\tat ")[0].split("JVM stacktrace")[0].split())[:300]
    return None


def _jar(compile: compiler.Compile) -> Path:
    if not _built:
        newer = ["rows_spark4"] if spark_version() >= (4, 0) else []
        _built.append(compiler.build_jar(["rows", *newer], compile))
    return _built[0]
