"""The hook for spark.python.use.daemon=false: spark.python.worker.module=spark_gpu_bind.worker."""

from spark_gpu_bind.executor.in_place import run_worker

if __name__ == "__main__":
    run_worker()
