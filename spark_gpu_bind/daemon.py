"""The executor hook: spark.python.daemon.module=spark_gpu_bind.daemon."""

from spark_gpu_bind.executor.supervisor import main

if __name__ == "__main__":
    main()
