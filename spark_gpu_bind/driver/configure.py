"""Turn the hook and the guard on for a session that is about to be built."""

import os
import sys
import warnings
from collections.abc import Mapping

from pyspark.sql import SparkSession

from spark_gpu_bind import patches, settings
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import MASK, inherited_mask, require_usable_gpus
from spark_gpu_bind.driver import jvm_libraries, rapids, submitted
from spark_gpu_bind.driver.guard import HOOK, HOOK_SETTING, guard_driver
from spark_gpu_bind.driver.session_settings import (
    EXECUTOR_ENV,
    executor_settings,
    gpu_resource,
    is_in_process,
)
from spark_gpu_bind.driver.shipping import shipping_settings
from spark_gpu_bind.errors import NoGpuError, SettingError
from spark_gpu_bind.jvm import scheduling
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.spark.version import KNOWN_VERSIONS, spark_version

WORKER_SETTING, WORKER = "spark.python.worker.module", "spark_gpu_bind.worker"
_SETTING = EXECUTOR_ENV + settings.PREFIX
_OURS = (_SETTING, f"{EXECUTOR_ENV}_{settings.PREFIX}")
_EXTERNAL_WORKERS = "spark.sql.execution.udf.unified.execution.enabled"


def configure(
    builder: SparkSession.Builder,
    *,
    guard: bool = True,
    ship: bool = False,
    jvm: bool | None = None,
) -> SparkSession.Builder:
    """Add the executor hook to `builder`, keeping its own settings, and guard the driver.

    The settings are completed by `getOrCreate`, once the master is known. On local[N], which
    cannot schedule GPUs, each task leases one. Under spark-rapids, its pool is held to
    `spark.gpuBind.rapidsShare` of each card, which is half by default.

    Args:
        builder: The builder of a session that has not started yet.
        guard: Whether to hide every GPU from this process, at once, as `guard_driver` does.
        ship: Whether to send this package to executors where it is not installed.
        jvm: Whether each executor's JVM should see only that executor's GPUs, for JVM libraries
            such as xgboost4j. With `guard`, the driver's JVM then sees none, except on local[N].
            By default they are masked on YARN, under spark-rapids and with xgboost4j's GPU build.

    Returns:
        The same builder.

    Raises:
        SettingError: `builder` is no builder, or its settings are wrong. `getOrCreate` raises it
            too, if a session that lacks the hook, or the masking of JVMs, is already running.
        CudaAlreadyStartedError: CUDA has started in this process, so it cannot be guarded.
        NoGpuError: From `getOrCreate`, if GPUs are asked for on local[N] and there are none.
    """
    if not hasattr(builder, "getOrCreate") or isinstance(builder, SparkSession):
        raise SettingError(
            "configure() takes a builder, since a running session cannot get the hook: "
            "configure(SparkSession.builder).getOrCreate()."
        )
    options = driver_internals.builder_options(builder)
    executor_settings(options)
    jvm = None if jvm is None else settings.flag("jvm", jvm)
    if guard:
        guard_driver()
    if _is_for_remote_server(options, jvm):
        return builder
    options |= _hook_settings(options)
    create = builder.getOrCreate

    # The master and other settings may still come, from the caller or from spark-submit.
    def complete_then_create() -> SparkSession:
        if context := driver_internals.running_context():
            _require_hook(conf := dict(context.getConf().getAll()), jvm)
            rapids.refuse_python_support(conf | options)
        elif not _is_for_remote_server(options, jvm):
            options.update(_completed(options, guard, ship, jvm))
        scheduling.leave_out_failed_gpus(spark := create())
        return spark

    patches.install("pyspark.sql.SparkSession.Builder.getOrCreate", builder, complete_then_create)
    return builder


def _is_for_remote_server(options: Mapping[str, str], jvm: bool | None) -> bool:
    remote = options.get("spark.remote", os.environ.get("SPARK_REMOTE", "")).startswith("sc://")
    if remote and jvm:
        raise SettingError(
            "A Spark Connect client cannot mask the server's JVMs. Start the server with the "
            "settings of `spark-gpu-bind conf PLATFORM --jvm`, and leave out jvm=True."
        )
    if remote:
        warnings.warn(
            f"A Spark Connect client cannot set the hook: start the server with {HOOK_SETTING}="
            f"{HOOK}. Without it, only on_gpu and this package's wrappers bind tasks.",
            stacklevel=3,
        )
    return remote


def _require_hook(conf: Mapping[str, str], jvm: bool | None) -> None:
    jvm_libraries.check_running_session(conf, jvm)
    if conf.get(HOOK_SETTING) != HOOK:
        raise SettingError(
            "A Spark session without the hook is already running, and cannot get it now. Stop it "
            f"first, start Spark with {HOOK_SETTING}={HOOK}, or use @spark_gpu_bind.on_gpu."
        )


def _hook_settings(conf: Mapping[str, str]) -> dict[str, str]:
    rapids.refuse_python_support(conf)
    added = {HOOK_SETTING: HOOK}
    if (daemon := conf.get(HOOK_SETTING, HOOK).strip()) not in (HOOK, "pyspark.daemon"):
        added[_SETTING + "CHAIN_DAEMON"] = daemon
    if conf.get(_EXTERNAL_WORKERS, "").strip().lower() == "true":
        raise SettingError(
            f"With {_EXTERNAL_WORKERS}, Spark starts Python workers without the hook, so their "
            "tasks would not be bound to their GPUs. Remove the setting."
        )
    if conf.get("spark.python.use.daemon", "true").strip().lower() == "false":
        added[WORKER_SETTING] = WORKER
        if (worker := conf.get(WORKER_SETTING, WORKER).strip()) not in (WORKER, "pyspark.worker"):
            added[_SETTING + "CHAIN_WORKER"] = worker
    return added


def _completed(
    options: dict[str, str], guard: bool, ship: bool, jvm: bool | None
) -> dict[str, str]:
    local_server = options.get("spark.remote", os.environ.get("SPARK_REMOTE"))
    if local_server:
        conf = options | {"spark.master": local_server}
    else:
        own = {key: value for key, value in options.items() if (key, value) != (HOOK_SETTING, HOOK)}
        submitted.undo()
        conf = driver_internals.launch_settings(own)
    master = conf.get("spark.master", "local")
    resource = gpu_resource(conf)
    added = _hook_settings(conf)
    if master.startswith("local") and "spark.pyspark.python" not in conf:
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # the one that has this package
    if is_in_process(master):
        added |= _lease_settings(conf, resource)
    elif not executor_settings(conf).task_gpus:
        added |= _share_settings(conf.get(f"spark.task.resource.{resource}.amount", ""))
    if ship:
        added |= shipping_settings(conf, is_in_process(master))
    added |= jvm_libraries.for_new_session(conf, jvm, guard, ship)
    if rapids.uses_gpus(conf):
        rapids.refuse_python_support_later()
    if spark_version() not in KNOWN_VERSIONS:
        warnings.warn(
            "This spark-gpu-bind does not know this version of Spark. Tasks are bound safely, but "
            "each starts a new process. Upgrade spark-gpu-bind to keep workers warm.",
            stacklevel=3,
        )
        added["spark.python.worker.reuse"] = "false"
    if local_server:  # its workers get nothing from spark.executorEnv, only what the JVM inherits
        ours = {key: value for key, value in (conf | added).items() if key.startswith(_OURS)}
        os.environ.update({key.removeprefix(EXECUTOR_ENV): value for key, value in ours.items()})
    return added


def _share_settings(amount: str) -> dict[str, str]:
    """Spark does not tell an RDD task how much of a GPU it holds."""
    try:
        return {_SETTING + "TASK_GPUS": str(min(max(float(amount), 0), 1))}
    except ValueError:  # there is none, or Spark will refuse it
        return {}


def _lease_settings(conf: Mapping[str, str], resource: str) -> dict[str, str]:
    # With an amount, local[N] would wait for ever for a GPU that it cannot offer.
    amounts = [f"spark.{owner}.resource.{resource}.amount" for owner in ("task", "executor")]
    added = {key: "0" for key in amounts if key in conf}
    if float(conf.get(amounts[0], "0")) > 1:
        raise SettingError(
            f"{amounts[0]} is {conf[amounts[0]]}, but on local[N] each task leases one GPU. "
            "Remove the setting, or use a standalone or local-cluster master."
        )
    if _SETTING + "LEASE" in conf or settings.PREFIX + "LEASE" in os.environ:
        return added
    mask = conf.get(EXECUTOR_ENV + MASK, inherited_mask())
    try:
        require_usable_gpus(mask, read_inventory(mask))
    except NoGpuError as error:
        if added:
            raise
        warnings.warn(f"Tasks will have no GPU. {error}", stacklevel=4)
        return added
    return added | {_SETTING + "LEASE": "true"}
