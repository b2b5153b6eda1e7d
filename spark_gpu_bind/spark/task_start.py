"""The moment in Spark's worker after the TaskContext is set and before anything is unpickled."""

import functools
import importlib
from collections.abc import Callable

from pyspark import TaskContext
from pyspark.resource import ResourceInformation
from pyspark.serializers import SpecialLengths

from spark_gpu_bind import patches
from spark_gpu_bind.errors import ProtocolError
from spark_gpu_bind.spark.version import spark_version

_pending: list[Callable[[TaskContext], None]] = []
_resources_read: dict[str, ResourceInformation] = {}


def at_next_task_start(action: Callable[[TaskContext], None]) -> None:
    """An exception from `action` fails the task."""
    _install()
    _resources_read.clear()
    _pending[:] = [action]


def forbid_reuse() -> None:
    """Let the running task succeed, and have Spark discard this worker afterwards."""
    # The worker then misses the closing marker, and tells the JVM not to reuse it.
    patches.install("pyspark.serializers.SpecialLengths.END_OF_STREAM", SpecialLengths, 0)


def reuse_is_forbidden() -> bool:
    return SpecialLengths.END_OF_STREAM == 0


@functools.cache
def _install() -> None:
    name = "pyspark.worker_util" if spark_version() >= (4, 0) else "pyspark.worker"
    try:
        home = importlib.import_module(name)
        add_path = home.add_path
    except (ImportError, AttributeError):
        raise ProtocolError(
            f"This PySpark has no {name}.add_path, so tasks cannot be bound before user code "
            "runs. Upgrade spark-gpu-bind, or remove the hook and use @spark_gpu_bind.on_gpu."
        ) from None
    construct = ResourceInformation.__init__

    def remember(information: ResourceInformation, name: str, addresses: list[str]) -> None:
        construct(information, name, addresses)
        _resources_read[name] = information

    def start_then_add_path(path: str) -> object:
        if _pending and (context := TaskContext.get()):
            # Spark 3.5 to 4.1 keep only the last resource type that they read.
            context._resources = _resources_read | (context.resources() or {})
            _pending.pop()(context)
        return add_path(path)

    patches.install("pyspark.resource.ResourceInformation.__init__", ResourceInformation, remember)
    patches.install(f"{name}.add_path", home, start_then_add_path)
