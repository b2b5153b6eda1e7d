"""What a session's Spark settings say about its master, and about this package."""

import re
from collections.abc import Mapping

from spark_gpu_bind import settings

EXECUTOR_ENV = "spark.executorEnv."


def is_in_process(master: str) -> bool:
    """True for local and local[N], which cannot schedule GPUs."""
    return re.fullmatch(r"local(\[.*\])?", master.strip()) is not None


def executor_settings(conf: Mapping[str, str]) -> settings.Settings:
    """The settings that `conf` gives executors. Raises SettingError for a wrong one."""
    prefixed = {key: value for key, value in conf.items() if key.startswith(EXECUTOR_ENV)}
    return settings.load({key.removeprefix(EXECUTOR_ENV): v for key, v in prefixed.items()})


def gpu_resource(conf: Mapping[str, str]) -> str:
    """Spark's name for the GPUs."""
    return executor_settings(conf).resource_in_conf(conf)
