"""`on_gpu` without the hook, and leases on local[N], on a real GPU."""

import pytest
from harness import example, real_cluster

from spark_gpu_bind.xgboost import XGBRegressor

pytestmark = pytest.mark.hardware


@pytest.mark.parametrize("options", [{"hook": False}, {"master": "local[2]"}])
def test_the_wrappers_work_without_the_hook_and_on_one_machine(options):
    with real_cluster(**options) as spark:
        assert example("cupy_threads").main(spark)[3] == 14
        table = spark.range(0, 1000, 1, 2).selectExpr("id", "id / 1000 label")
        scored = XGBRegressor().fit(table).transform(table)
        assert scored.selectExpr("max(abs(prediction - label))").first()[0] < 0.02
