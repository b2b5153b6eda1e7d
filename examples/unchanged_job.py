"""An ordinary job that knows nothing of spark_gpu_bind. It prints the GPU that each task used.

spark-submit --master spark://MASTER:7077 --properties-file conf/standalone.conf unchanged_job.py
"""

import ctypes
import os
import uuid

from pyspark.sql import SparkSession


def use_default_gpu(_):
    """As any CUDA library does when nobody chooses a device: it takes number 0."""
    cuda, context, raw = (
        ctypes.CDLL("libcuda.so.1"),
        ctypes.c_void_p(),
        ctypes.create_string_buffer(16),
    )
    error = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    if error or (error := cuda.cuDeviceGetUuid(raw, 0)):
        raise RuntimeError(f"CUDA error {error}")
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


if __name__ == "__main__":
    with SparkSession.builder.getOrCreate() as spark:
        print("driver's mask:", repr(os.environ.get("CUDA_VISIBLE_DEVICES")))
        used = spark.sparkContext.range(32, numSlices=32).map(use_default_gpu).countByValue()
        for gpu, tasks in sorted(used.items()):
            print(gpu, "ran", tasks, "tasks")
