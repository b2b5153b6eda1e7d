"""How checkpoint_2 was made: by a fit that fails just after its first checkpoint.

Run from another folder, with commit fc57db8 first on PYTHONPATH: python make_checkpoint_2.py OUTPUT
"""

import contextlib
import sys
from pathlib import Path

from make import table
from spark_gpu_bind.storage.checkpoints import Checkpoints

from spark_gpu_bind.testing import embedded_cluster
from spark_gpu_bind.xgboost import XGBRegressor


def save_and_fail(self, data, save=Checkpoints.save):
    save(self, data)
    raise InterruptedError


Checkpoints.save = save_and_fail
unleased = {"spark.executorEnv.SPARK_GPU_BIND_LEASE": False}
with embedded_cluster([], master="local[2]", conf=unleased) as spark:
    estimator = XGBRegressor.load(Path(__file__).with_name("estimator"))
    estimator.setParams(checkpoint_dir=Path(sys.argv[1]).resolve(), checkpoint_interval=4)
    with contextlib.suppress(InterruptedError):
        estimator.fit(table(spark))
