"""This package's loggers. Python shows their warnings, and SPARK_GPU_BIND_LOG shows more."""

import fcntl
import logging
import os

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError

_FORMAT = "%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s"


def logger(module: str) -> logging.Logger:
    """The logger of a module, given its `__name__`."""
    return logging.getLogger(module)


def _follow_the_setting() -> None:
    package = logging.getLogger("spark_gpu_bind")
    try:
        level = settings.load().log
    except SettingError:
        return  # whoever reads the settings next reports it
    if level == "off":
        return
    try:
        # Its own descriptor: a rank copies standard error to the driver, and Spark may replace it.
        # Above 2, so that it never stands in for a closed standard stream.
        descriptor = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 3)
    except OSError:
        return  # standard error is closed
    handler = logging.StreamHandler(os.fdopen(descriptor, "w", errors="backslashreplace"))
    handler.setFormatter(logging.Formatter(_FORMAT))
    package.addHandler(handler)
    package.setLevel(level.upper())
    package.propagate = False  # Spark's worker logging would store these as the job's own


_follow_the_setting()
