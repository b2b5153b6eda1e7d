"""Complete the settings of a program under spark-submit, which may never call `configure`.

No file from `conf` can know what spark-submit's own arguments add, such as spark-rapids.
"""

import json
import os

from spark_gpu_bind.driver import jvm_libraries, jvm_masking
from spark_gpu_bind.driver.guard import HOOK, HOOK_SETTING
from spark_gpu_bind.driver.shipping import package_archive
from spark_gpu_bind.spark import driver_internals, driver_jvm

_REPLACED = "_SPARK_GPU_BIND_REPLACED_SETTINGS"


def complete(guard: bool) -> None:
    """For the process that spark-submit starts, before it becomes the program.

    Raises:
        GpuBindError: The settings cannot work.
    """
    if _REPLACED in os.environ:
        return
    conf = driver_internals.launch_settings({})
    if conf.get(HOOK_SETTING, "").strip() != HOOK and not jvm_masking.masks_jvms(conf):
        return  # the program wants only the guard
    added = jvm_libraries.for_new_session(conf, jvm=None, guard=guard, ship=False)
    if package_archive.cache_info().currsize:  # this process will run no exit handlers
        driver_jvm.delete_on_exit(package_archive().parent, package_archive())
    driver_jvm.set_properties(added)
    os.environ[_REPLACED] = json.dumps({key: conf.get(key) for key in added})


def undo() -> None:
    """`configure` decides again, since the builder's settings and its own arguments count too."""
    if replaced := json.loads(os.environ.pop(_REPLACED, "{}")):
        driver_internals.launch_settings({})
        driver_jvm.set_properties(replaced)
