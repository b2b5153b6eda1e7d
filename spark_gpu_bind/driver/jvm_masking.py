"""The Spark settings that mask the executors' JVMs, and guard the driver's, with a plugin."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from spark_gpu_bind.driver.shipping import extended, package_archive
from spark_gpu_bind.errors import CudaAlreadyStartedError, SettingError
from spark_gpu_bind.jvm.launcher import JAR
from spark_gpu_bind.spark import driver_jvm

PLUGINS_SETTING, PLUGIN = "spark.plugins.defaultList", "sparkgpubind.MaskPlugin"
LAUNCHER_SETTING, PYTHON_SETTING = "spark.gpuBind.launcher", "spark.gpuBind.python"
DRIVER_OPTIONS_SETTING = "spark.driver.defaultJavaOptions"
_ARCHIVES, _SHIPPED = "spark.yarn.dist.archives", "spark-gpu-bind"


def masks_jvms(conf: Mapping[str, str]) -> bool:
    """Whether these Spark settings turn the plugin on."""
    return any(PLUGIN in conf.get(key, "") for key in (PLUGINS_SETTING, "spark.plugins"))


def agent_option(jar: Path, hide_gpus: bool) -> str:
    """The Java option that loads the plugin's classes, quoted as Spark splits such options."""
    option = f"-javaagent:{jar}{'' if hide_gpus else '=classes-only'}"
    if not any(character in option for character in " \t\"'\\"):
        return option
    return '"' + option.replace("\\", "\\\\").replace('"', '\\"') + '"'


def for_unstarted_jvm(conf: Mapping[str, str]) -> dict[str, str]:
    """The settings for a local Spark Connect server, whose JVM Spark starts from them."""
    option = agent_option(JAR, hide_gpus=False)  # it inherits this process's guard
    options = f"{option} {conf.get(DRIVER_OPTIONS_SETTING, '')}".strip()
    return _plugin_settings(conf) | {DRIVER_OPTIONS_SETTING: options}


def for_running_jvm(conf: Mapping[str, str], hide_gpus: bool, ship: bool) -> dict[str, str]:
    """Load the plugin into the driver's JVM, and return the settings that turn it on.

    Args:
        conf: The session's settings so far.
        hide_gpus: Whether to empty the mask of the driver's JVM.
        ship: Whether to send the launcher along. Only YARN delivers files before a JVM starts,
            and only in client mode is there still time to add one.

    Raises:
        SettingError: The driver's copy of this package is not unpacked.
        CudaAlreadyStartedError: The driver's JVM can no longer be guarded.
    """
    added = _plugin_settings(conf)
    driver_jvm.add_to_class_path(JAR)
    if hide_gpus and (failure := driver_jvm.call("sparkgpubind.DriverGuard", "hide")):
        raise CudaAlreadyStartedError(failure)
    on_yarn = conf.get("spark.master") == "yarn"
    if ship and on_yarn and conf.get("spark.submit.deployMode") != "cluster":
        archive = f"{package_archive().as_uri()}#{_SHIPPED}"
        added[_ARCHIVES] = extended(conf.get(_ARCHIVES, ""), ",", archive)
        added[LAUNCHER_SETTING] = f"./{_SHIPPED}/spark_gpu_bind/jvm/home"
    return added


def _plugin_settings(conf: Mapping[str, str]) -> dict[str, str]:
    if not JAR.is_file():
        raise SettingError(
            f"Masking needs the file {JAR}. Install spark-gpu-bind for the driver's Python, or "
            "send it in a packed environment, in place of a zip file."
        )
    added = {}
    if not masks_jvms(conf):  # first, so that it can refuse before another plugin starts CUDA
        added[PLUGINS_SETTING] = ",".join(filter(None, [PLUGIN, conf.get(PLUGINS_SETTING)]))
    named = {PYTHON_SETTING, "spark.pyspark.python"} & conf.keys() or "PYSPARK_PYTHON" in os.environ
    if not named:
        added[PYTHON_SETTING] = sys.executable
    return added
