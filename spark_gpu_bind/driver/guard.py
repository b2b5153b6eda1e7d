"""Keep the driver, its threads and its children off every GPU."""

import functools
import os
import warnings

from spark_gpu_bind import settings
from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import MASK, hiding_variables, inherited_mask, is_guarded
from spark_gpu_bind.errors import CudaAlreadyStartedError, NoGpuError, SettingError
from spark_gpu_bind.spark import jvm_environment

HOOK_SETTING, HOOK = "spark.python.daemon.module", "spark_gpu_bind.daemon"


def guard_driver() -> None:
    """Keep this process off every GPU, by emptying CUDA_VISIBLE_DEVICES and keeping it empty.

    The guard covers this process's threads and children, and the Python that the driver's JVM
    starts for planning. Later writes of the variable are ignored with a warning. Executors keep
    their GPUs, local ones too. With SPARK_GPU_BIND_DRIVER_GUARD=false, the call does nothing.

    Raises:
        CudaAlreadyStartedError: This process has already started CUDA.
        SettingError: The call is inside a task, or a setting is invalid.
    """
    from pyspark import TaskContext

    if not settings.load().driver_guard:
        return
    if TaskContext.get() is not None:
        raise SettingError(
            "guard_driver() was called inside a task, probably by a module that the task "
            "imports. Move the call under `if __name__ == '__main__':`."
        )
    if libcuda.started():
        raise CudaAlreadyStartedError(
            "CUDA has already started in the driver, so its GPUs can no longer be hidden. Move "
            "guard_driver() or configure() above the first GPU call, or move that call into a "
            "task; torch.cuda.is_available(), a CuPy array and xgboost.train all count. In a "
            "notebook, restart the kernel. To let the driver use GPUs, pass guard=False to "
            "configure() or set SPARK_GPU_BIND_DRIVER_GUARD=false."
        )
    os.environ.update(hiding_variables())
    enforcement.confine(enforcement.DRIVER_RULE)
    _keep_gpus_for_local_executors()
    guard_python_of_running_jvm()


def guard_python_of_running_jvm() -> None:
    """Under spark-submit the JVM came first, and its children would inherit its own mask."""
    try:
        with jvm_environment.of_running_jvm() as variables:
            if variables is not None:
                path = variables.get("PYTHONPATH") or ""
                variables.update(enforcement.variables_for_running_jvm(path))
    except jvm_environment.UnreachableError as error:
        warnings.warn(
            "Python that the driver's JVM starts, as for a Python data source's planning, cannot "
            f"be kept off the GPUs ({error}). Start the JVM with an empty {MASK}.",
            stacklevel=3,
        )


@functools.cache
def _keep_gpus_for_local_executors() -> None:
    """Local executors inherit the empty mask. The hook sees through it; stock workers cannot."""
    from pyspark import SparkContext

    from spark_gpu_bind.spark import driver_internals

    def restore(context: SparkContext) -> None:
        hooked = context.getConf().get(HOOK_SETTING) == HOOK
        if is_guarded() and str(context.master).startswith("local") and not hooked:
            variables = driver_internals.worker_variables(context)
            variables.setdefault(MASK, _mask_that_shows_inherited_gpus())

    driver_internals.after_each_context_starts(restore)


def _mask_that_shows_inherited_gpus() -> str:
    if (mask := inherited_mask()) is not None:
        return mask
    try:  # Spark can set a worker's variable, but not unset it
        return ",".join(card.uuid for card in read_inventory().cards)
    except NoGpuError:
        return ""
