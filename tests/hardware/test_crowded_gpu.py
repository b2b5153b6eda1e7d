"""Fitting and scoring on a card that has too little free memory."""

import numpy as np
import pytest
from harness import real_cluster, started
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.errors import GpuMemoryError
from spark_gpu_bind.xgboost import XGBRegressor

pytestmark = pytest.mark.hardware
ROWS, WIDTH = 5_000_000, 512  # 9.5 GiB as float32, and 2.4 GiB at a byte for each value
LEFT_FREE = 2 << 30  # of which the rank's own context takes a quarter
HOLD = f"""
import cupy
held = cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - {LEFT_FREE})
print(cupy.cuda.runtime.memGetInfo()[0])
input()
"""


def noise(spark, rows):
    def fill(batches):
        import pyarrow as pa

        for batch in batches:
            random = np.random.default_rng(batch["id"][0].as_py())
            values = random.random((len(batch), WIDTH), np.float32)
            starts = np.arange(0, values.size + 1, WIDTH, dtype=np.int32)
            features = pa.ListArray.from_arrays(starts, values.ravel())
            yield pa.record_batch([features, values[:, 0] * 2 - values[:, -1]], ["x", "label"])

    return spark.range(0, rows, 1, 16).mapInArrow(fill, "x array<float>, label float")


def test_rows_that_exceed_the_free_memory_go_to_external_memory():
    def name_matrix(_, matrix):
        return type(matrix).__name__, 0.0

    values = {"n_estimators": 12, "max_depth": 5, "progress": False}
    card = read_inventory().cards[0].uuid
    with (
        started(HOLD, CUDA_VISIBLE_DEVICES=card) as holder,
        real_cluster(task_gpus=0.125, memory_mb=8192) as spark,
    ):
        assert int(holder.stdout.readline()) < ROWS * WIDTH
        with pytest.raises(GpuMemoryError, match="pass external_memory=True"):
            XGBRegressor(external_memory=False, **values).fit(noise(spark, ROWS))
        model = XGBRegressor(custom_metric=name_matrix, **values).fit(noise(spark, ROWS))
        holder.kill()
        holder.wait()
        assert "ExtMemQuantileDMatrix" in model.evals_result["train"]
        sample = noise(spark, 200_000)
        in_memory = XGBRegressor(**values).fit(sample).evals_result["train"]["rmse"]
        np.testing.assert_allclose(model.evals_result["train"]["rmse"], in_memory, rtol=0.1)
        error = model.transform(sample).select(F.avg(F.abs(F.col("prediction") - F.col("label"))))
        assert error.first()[0] < 0.05


def test_transform_halves_a_batch_that_does_not_fit():
    card = read_inventory().cards[0].uuid
    with started(HOLD, CUDA_VISIBLE_DEVICES=card) as holder, real_cluster(memory_mb=16384) as spark:
        assert int(holder.stdout.readline()) <= LEFT_FREE
        model = XGBRegressor(n_estimators=12, progress=False).fit(noise(spark, 20_000))
        rows = noise(spark, 1_000_000).coalesce(1)  # 1.9 GiB, beside a context
        scored = model.transform(rows, batch_size=1_000_000)
        assert scored.select(F.avg(F.abs(F.col("prediction") - F.col("label")))).first()[0] < 0.1


@pytest.mark.parametrize("shared", [False, True])
def test_a_card_too_full_for_a_context_gives_its_holders(shared):
    score = sgb.predict_udf(lambda _: lambda ids: ids + 1, "long", "cupy", shared=shared)
    nearly_all = HOLD.replace(str(LEFT_FREE), str(100 << 20))
    with (
        started(nearly_all, CUDA_VISIBLE_DEVICES=read_inventory().cards[0].uuid) as holder,
        real_cluster(task_gpus=1 / 16) as spark,
    ):
        assert holder.stdout.readline()
        with pytest.raises(Exception, match=r"(?s)GpuMemoryError: .* MiB in use"):
            spark.range(0, 160_000, 1, 16).select(score("id")).collect()
