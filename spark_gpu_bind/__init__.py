"""Bind every PySpark task to the GPU that Spark assigned it, and keep the driver off all GPUs."""

from typing import TYPE_CHECKING

from spark_gpu_bind.facade import lazy_attributes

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

__getattr__, __dir__ = lazy_attributes(
    globals(),
    {
        "binding.assignment": ("Assignment", "Device", "assignment"),
        "binding.cache": ("cached",),
        "binding.launcher": ("bind_process",),
        "distributed.context": ("RankContext",),
        "distributed.gang": ("run",),
        "distributed.network": ("Network",),
        "distributed.predict": ("predict_udf",),
        "driver.audit": ("audit",),
        "driver.configure": ("configure",),
        "driver.guard": ("guard_driver",),
        "errors": ("GpuBindError",),
        "executor.decorator": ("on_gpu",),
    },
)
