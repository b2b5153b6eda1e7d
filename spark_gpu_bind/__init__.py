"""Bind every PySpark task to the GPU that Spark assigned it, and keep the driver off all GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spark_gpu_bind.binding.assignment import Assignment, Device, assignment
    from spark_gpu_bind.binding.cache import cached
    from spark_gpu_bind.binding.launcher import bind_process
    from spark_gpu_bind.distributed.context import RankContext
    from spark_gpu_bind.distributed.gang import run
    from spark_gpu_bind.distributed.network import Network
    from spark_gpu_bind.distributed.predict import predict_udf
    from spark_gpu_bind.driver.audit import audit
    from spark_gpu_bind.driver.configure import configure
    from spark_gpu_bind.driver.guard import guard_driver
    from spark_gpu_bind.errors import GpuBindError
    from spark_gpu_bind.executor.decorator import on_gpu

__version__ = "0.1.0"
__all__ = [
    "Assignment",
    "Device",
    "GpuBindError",
    "Network",
    "RankContext",
    "assignment",
    "audit",
    "bind_process",
    "cached",
    "configure",
    "guard_driver",
    "on_gpu",
    "predict_udf",
    "run",
]

# Loaded on first use: the daemon imports this package, and must stay free of NumPy and Arrow.
_HOMES = {
    "Assignment": "binding.assignment",
    "Device": "binding.assignment",
    "GpuBindError": "errors",
    "Network": "distributed.network",
    "RankContext": "distributed.context",
    "assignment": "binding.assignment",
    "audit": "driver.audit",
    "bind_process": "binding.launcher",
    "cached": "binding.cache",
    "configure": "driver.configure",
    "guard_driver": "driver.guard",
    "on_gpu": "executor.decorator",
    "predict_udf": "distributed.predict",
    "run": "distributed.gang",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
