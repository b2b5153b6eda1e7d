import os
import signal

import pytest
import xgboost as xgb

from spark_gpu_bind.processes import enclosing_jvm
from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.xgboost import XGBRegressor


@pytest.mark.slow
def test_a_fit_resumes_after_its_executor_is_killed(tmp_path):
    log = tmp_path / "rounds"

    class KillOwnExecutorOnce(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if xgb.collective.get_rank() == 1:
                with open(log, "a") as file:
                    print(model.num_boosted_rounds(), file=file)
                if len(log.read_text().split()) == 6:
                    os.kill(enclosing_jvm(), signal.SIGKILL)
                    signal.pause()
            return False

    values = {"checkpoint_dir": tmp_path / "checkpoints", "checkpoint_interval": 4}
    with simulated_cluster(2) as cluster, pytest.warns(UserWarning, match="Resuming"):
        estimator = XGBRegressor(
            workers=2, device="cpu", n_estimators=8, callbacks=[KillOwnExecutorOnce()], **values
        )
        model = estimator.fit(cluster.spark.range(500).selectExpr("id", "id % 7 label"))
    assert log.read_text().split() == list("1234565678")
    assert model.description.rounds == 8
