import pytest

from spark_gpu_bind.testing import simulated_cluster


@pytest.fixture(scope="module")
def cluster():
    """Tasks hold half a GPU, so each gang must ask for whole ones."""
    conf = {"spark.sql.execution.arrow.maxRecordsPerBatch": 100, "spark.task.maxFailures": 1}
    with simulated_cluster(2, task_gpus=0.5, conf=conf) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def spark(cluster):
    return cluster.spark
