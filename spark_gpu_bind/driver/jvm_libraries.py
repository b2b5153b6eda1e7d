"""Whether a session's JVMs are to be masked, and all that its JVM libraries need beside that."""

import contextlib
import glob
import re
import warnings
from collections.abc import Mapping

from spark_gpu_bind import settings
from spark_gpu_bind.devices.gpu import admits_one_process
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import MASK, inherited_mask, require_usable_gpus
from spark_gpu_bind.devices.rapids_pool import SHARING_VARIABLE, exclusive_refusal
from spark_gpu_bind.driver import jvm_masking, rapids
from spark_gpu_bind.driver.session_settings import EXECUTOR_ENV, gpu_resource, is_in_process
from spark_gpu_bind.errors import NoGpuError, SettingError
from spark_gpu_bind.jvm.launcher import JAR
from spark_gpu_bind.spark import driver_internals, driver_jvm

Conf = Mapping[str, str]
CHOICE_SETTING = "spark.gpuBind.jvm"
ON_YARN = "unless YARN isolates GPUs, the executors of one node would share the same ones"
_XGBOOST_JAR = re.compile(r"xgboost4j(-spark)?-gpu")
_XGBOOST_CLASS = "ml/dmlc/xgboost4j/scala/spark/GpuXGBoostPlugin.class"
_JAR_LISTS = (
    *("spark.jars", "spark.jars.packages", "spark.yarn.dist.jars"),
    *("spark.driver.extraClassPath", "spark.executor.extraClassPath"),
)


def has_xgboost(conf: Conf) -> bool:
    """Whether xgboost4j's GPU build is there: by a jar's name, or inside any of the driver's."""
    names = [name.strip() for key in _JAR_LISTS for name in re.split("[,:]", conf.get(key, ""))]
    names += [jar for name in names if name.endswith("*") for jar in glob.glob(name)]
    names += [jar.name for jar in driver_jvm.installed_jars()]
    if any(map(_XGBOOST_JAR.search, names)):
        return True
    return driver_internals.jvm_is_running() and driver_jvm.has_resource(_XGBOOST_CLASS)


def why_masked(conf: Conf) -> str:
    """What would go wrong if the JVMs were not masked. Empty if nothing would."""
    master = conf.get("spark.master", "").strip()
    amount = conf.get(f"spark.executor.resource.{gpu_resource(conf)}.amount", "")
    has_gpus = is_in_process(master) or bool(amount.strip().strip("0"))
    if rapids.uses_gpus(conf) or (has_gpus and rapids.is_on(conf)):
        return "threads of spark-rapids could open another executor's GPU"
    if has_gpus and has_xgboost(conf):
        return "threads of xgboost4j could open another executor's GPU"
    return ON_YARN if has_gpus and master == "yarn" else ""


def choice(conf: Conf, jvm: bool | None) -> bool | None:
    """What the user has asked for: by the argument, or else by the setting."""
    if jvm is None and conf.get(CHOICE_SETTING, "").strip():
        return settings.flag(CHOICE_SETTING, conf[CHOICE_SETTING])
    return jvm


def for_new_session(conf: Conf, jvm: bool | None, guard: bool, ship: bool) -> dict[str, str]:
    """The settings to add. The arguments are those of `configure`.

    Raises:
        SettingError: The settings cannot work, or the JVMs cannot be masked and must be.
        CudaAlreadyStartedError: The driver's JVM can no longer be guarded.
    """
    in_process = is_in_process(conf.get("spark.master", "local"))
    added = {CHOICE_SETTING: "false"} if jvm is False else {}
    if (masked := choice(conf, jvm)) is None:
        reason = why_masked(conf)
        masked = _can_mask(reason) and not (reason == ON_YARN and jvm_masking.masks_jvms(conf))
        guard = guard and reason != ON_YARN  # nothing in the driver's JVM would use a GPU
        # Nobody was told to install the package at the driver's path on YARN's nodes.
        ship = ship or not (jvm_masking.LAUNCHER_SETTING in conf or jvm_masking.masks_jvms(conf))
    rapids.refuse_python_support(conf)
    added |= rapids.division(conf)
    if not in_process:
        rapids.require_one_gpu(conf, gpu_resource(conf), masked or jvm_masking.masks_jvms(conf))
    if rapids.leaves_room(conf) and not has_xgboost(conf):  # which shares the JVM's context
        added[EXECUTOR_ENV + SHARING_VARIABLE] = "true"
        if in_process:
            _require_shared_card(conf.get(EXECUTOR_ENV + MASK, inherited_mask()))
    if masked and not driver_internals.jvm_is_running():
        added |= jvm_masking.for_unstarted_jvm(conf)
    elif masked:
        added |= jvm_masking.for_running_jvm(conf, hide_gpus=guard and not in_process, ship=ship)
    return added


def check_running_session(conf: Conf, jvm: bool | None) -> None:
    """Raises SettingError if it lacks what `for_new_session` would have added."""
    remedy = "Stop it first, or start Spark with the settings of `spark-gpu-bind conf PLATFORM"
    masked = choice(conf, jvm)
    if masked is not False and not jvm_masking.masks_jvms(conf):
        problem = "A Spark session whose JVMs are not masked is already running"
        if masked:
            raise SettingError(f"{problem}. {remedy} --jvm`.")
        if reason := why_masked(conf):
            _object(f"{problem}, so {reason}. {remedy} --jvm`.", reason)
    if not rapids.is_divided(conf):
        raise SettingError(
            "A Spark session is already running, in which spark-rapids holds all of each GPU's "
            f"memory. {remedy} --rapids-share {rapids.DEFAULT_SHARE}`."
        )


def _can_mask(reason: str) -> bool:
    if reason and not JAR.is_file():
        _object(
            f"The JVMs cannot be masked without the file {JAR}, so {reason}. Install "
            "spark-gpu-bind for the driver's Python, or send it in a packed environment, in place "
            "of a zip file.",
            reason,
        )
        return False
    return bool(reason)


def _object(message: str, reason: str) -> None:
    """The driver cannot tell whether YARN isolates GPUs, and where it does, nothing is wrong."""
    message += " To go on unmasked, pass jvm=False."
    if reason != ON_YARN:
        raise SettingError(message)
    warnings.warn(message, stacklevel=2)


def _require_shared_card(mask: str | None) -> None:
    with contextlib.suppress(NoGpuError):  # spark-rapids reports that itself
        first = require_usable_gpus(mask, read_inventory(mask))[0]  # which spark-rapids takes
        if admits_one_process(first):
            raise SettingError(exclusive_refusal(first))
