"""Peers that refuse fractions of a GPU, and `on_gpu` without the hook, on a real GPU."""

import os

import pytest
from harness import example, real_cluster

from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.xgboost import XGBRegressor

pytestmark = pytest.mark.hardware


def test_torch_distributor_works_under_the_hook():
    from pyspark.ml.torch.distributor import TorchDistributor

    def train():
        import torch

        return f"GPU-{torch.cuda.get_device_properties(int(os.environ['LOCAL_RANK'])).uuid}"

    with real_cluster():
        used = TorchDistributor(num_processes=1, local_mode=False, use_gpu=True).run(train)
    assert used == read_inventory().cards[0].uuid


@pytest.mark.parametrize("options", [{"hook": False}, {"master": "local[2]"}])
def test_the_wrappers_work_without_the_hook_and_on_one_machine(options):
    with real_cluster(**options) as spark:
        assert example("cupy_threads").main(spark)[3] == 14
        table = spark.range(0, 1000, 1, 2).selectExpr("id", "id / 1000 label")
        scored = XGBRegressor().fit(table).transform(table)
        assert scored.selectExpr("max(abs(prediction - label))").first()[0] < 0.02
