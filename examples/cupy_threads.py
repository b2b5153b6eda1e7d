"""A mapPartitions job whose thread pool computes with CuPy, all on the task's own GPU."""

from concurrent.futures import ThreadPoolExecutor

from pyspark.sql import SparkSession

import spark_gpu_bind as sgb


def sum_of_squares(count):
    import cupy

    return int((cupy.arange(count) ** 2).sum())


def main(spark, work=sum_of_squares):
    @sgb.on_gpu  # needed only where the hook cannot be turned on
    def on_partition(counts):
        pool = sgb.cached("pool", lambda: ThreadPoolExecutor(4))
        yield from pool.map(work, counts)

    return spark.sparkContext.parallelize(range(1, 33), 8).mapPartitions(on_partition).collect()


if __name__ == "__main__":
    with sgb.configure(SparkSession.builder).getOrCreate() as spark:
        print(main(spark))
