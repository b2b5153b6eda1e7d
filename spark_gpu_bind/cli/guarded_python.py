"""spark-gpu-bind-python: this environment's Python with no GPU, for spark.pyspark.driver.python."""

import os
import sys

from spark_gpu_bind import settings
from spark_gpu_bind.binding.mask.enforcement import guard_variables
from spark_gpu_bind.cli.launch import become
from spark_gpu_bind.driver.guard import guard_python_of_running_jvm
from spark_gpu_bind.errors import GpuBindError, SettingError


def main() -> int:
    try:
        guard = settings.load().driver_guard
    except SettingError as error:
        raise SystemExit(f"spark-gpu-bind-python: {error}") from None
    if guard:
        os.environ.update(guard_variables())
        guard_python_of_running_jvm()
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        from spark_gpu_bind.driver import submitted  # which imports PySpark

        try:
            submitted.complete(guard)
        except GpuBindError as error:
            raise SystemExit(f"spark-gpu-bind-python: {error}") from None
    # Given as spark.pyspark.python, this command would hide the executors' GPUs too.
    if os.path.basename(os.environ.get("PYSPARK_PYTHON", "")) == os.path.basename(sys.argv[0]):
        os.environ["PYSPARK_PYTHON"] = sys.executable
    return become([sys.executable, *sys.argv[1:]])
