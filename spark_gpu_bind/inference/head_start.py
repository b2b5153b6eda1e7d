"""What can begin as soon as a scorer is made, beside Spark's first query. Nothing depends on it."""

import weakref
from collections.abc import Callable
from functools import partial

from pyspark.sql import SparkSession

from spark_gpu_bind import logs, settings
from spark_gpu_bind.driver.guard import HOOK, HOOK_SETTING
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.driver.session_settings import executor_settings
from spark_gpu_bind.executor.pool.choice import GUEST_VARIABLE
from spark_gpu_bind.executor.protocol.header import HEAD_START_TAG, NO_EVICTION_TAG
from spark_gpu_bind.inference.early_task import start_resident
from spark_gpu_bind.inference.first_imports import first_imports
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.spark import driver_internals, side_job
from spark_gpu_bind.spark.version import KNOWN_VERSIONS, spark_version

DESCRIPTION = "spark_gpu_bind: start the shared model's process"
_begun: weakref.WeakKeyDictionary[object, set[bool]] = weakref.WeakKeyDictionary()
log = logs.logger(__name__)


def head_start(
    load: Callable[..., object], format: str, on_gpu: bool, shared: bool, decodes_on_gpu: bool
) -> None:
    """Takes `predict_udf`'s arguments. It waits for nothing, and a failure is only logged."""
    try:
        options = settings.load()
        if not (
            options.head_start and options.planner_rules and driver_internals.running_context()
        ):
            return
        if driver_internals.is_connect(spark := SparkSession.active()):
            return
        java_parts.compile_in_background(spark)
        begun = _begun.setdefault(spark.sparkContext, set())
        if shared and on_gpu not in begun:
            begun.add(on_gpu)
            _run_in_each_slot(
                spark, partial(start_resident, first_imports(load, format, decodes_on_gpu), on_gpu)
            )
    except Exception:
        log.debug("The scorer gets no head start.", exc_info=True)


def _run_in_each_slot(spark: SparkSession, work: Callable[[], None]) -> None:
    cluster, conf = Cluster(spark), dict(spark.sparkContext.getConf().getAll())
    has_pool = conf.get(HOOK_SETTING) == HOOK and spark_version() in KNOWN_VERSIONS
    has_pool = has_pool and conf.get("spark.python.use.daemon", "").strip().lower() != "false"
    # In select mode a task opens a context, and under dynamic allocation it asks for an executor.
    if not has_pool or executor_settings(conf).mode == "select" or cluster.allocates_dynamically():
        return
    if cluster.in_process and cluster.task_gpus:  # it would wait for ever
        return
    tasks = driver_internals.task_slots(spark) or cluster.executor_gpus or 1  # none has come yet
    tags = [HEAD_START_TAG, NO_EVICTION_TAG]
    side_job.submit(spark, work, tasks, {GUEST_VARIABLE: "1"}, tags, DESCRIPTION)
