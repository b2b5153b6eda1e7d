import gc
import os
import shlex
import sys
from pathlib import Path

import pyspark
import pytest
from hypothesis import settings
from pyspark import cloudpickle

import spark_gpu_bind.testing.cluster
from spark_gpu_bind.testing import SimulatedMachine, simulated_cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"

# From scripts/share-classes.py. A JVM that cannot use it ignores it.
CLASSES = Path(pyspark.__file__).with_name(f"classes-{pyspark.__version__}.jsa")
if CLASSES.exists() and shlex.quote(str(CLASSES)) == str(CLASSES):  # scripts split JVM options
    sharing = f" -Xlog:disable -XX:MetaspaceSize=256m -XX:SharedArchiveFile={CLASSES}"
    spark_gpu_bind.testing.cluster.QUICK_JVM += sharing
# For drivers in child programs, such as a Spark Connect server.
os.environ.setdefault("SPARK_SUBMIT_OPTS", spark_gpu_bind.testing.cluster.QUICK_JVM)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """XGBoost's files stay together, to share one session. Quick files go last, to fill the gaps."""
    with_spark = {item.path for item in items if {"spark", "cluster"} & set(item.fixturenames)}
    items.sort(key=lambda item: (item.path.parent.name != "xgb", item.path not in with_spark))


def pytest_collection_finish():
    """Dropping a cached model collects garbage, which would walk every imported library."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def send_test_code_by_value(request):
    """Executors cannot import the tests."""
    for module in (request.module, sys.modules.get("harness")):
        if module is not None and module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)


@pytest.fixture
def machine(tmp_path):
    return SimulatedMachine(tmp_path / "machine", 4)


@pytest.fixture(scope="module")
def cluster():
    """Tasks hold half a GPU, so each gang must ask for whole ones."""
    conf = {"spark.sql.execution.arrow.maxRecordsPerBatch": 100, "spark.task.maxFailures": 1}
    with simulated_cluster(2, task_gpus=0.5, conf=conf) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def spark(cluster):
    return cluster.spark
