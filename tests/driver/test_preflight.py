import pytest

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import NoGpuError, PreflightError
from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.xgboost import XGBRegressor


def test_a_cluster_without_gpus_is_refused_before_any_executor_is_asked_for():
    with simulated_cluster(0, conf={"spark.dynamicAllocation.enabled": True}):
        with pytest.raises(NoGpuError, match="Spark gives tasks no GPU"):
            sgb.run(print)
        with pytest.raises(NoGpuError, match="Spark gives tasks no GPU"):
            sgb.predict_udf(print, "float")("id")


def test_plain_local_mode_leases_gpus_to_ranks_without_the_hook():
    with simulated_cluster(2, master="local[3]", hook=False) as cluster:
        used = sgb.run(lambda ctx: ctx.device.uuid, workers=2)
        assert set(used) == set(cluster.machine.uuids)
        with pytest.raises(PreflightError, match="were both given"):
            sgb.run(print, workers=3)
        with pytest.raises(PreflightError, match="slots for 3"):
            XGBRegressor(workers=4).fit(cluster.spark.range(9).selectExpr("id", "id label"))
