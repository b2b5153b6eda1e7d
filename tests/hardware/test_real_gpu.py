"""Real libraries under the hook, on a real GPU. The estimators' tests also run on one."""

import gc
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import each_task, example, gone, python, real_cluster, workers_inherit
from pyspark import TaskContext
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import FloatType

import spark_gpu_bind as sgb
from spark_gpu_bind.data.formats import Uploading
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.inventory import context_holders, read_inventory
from spark_gpu_bind.errors import DeviceMismatchError, GpuMemoryError
from spark_gpu_bind.testing import touch_gpu
from spark_gpu_bind.xgboost import XGBRegressor

pytestmark = pytest.mark.hardware


@pytest.fixture(scope="module")
def spark():
    conf = {"spark.task.maxFailures": 1, "spark.executorEnv.XLA_PYTHON_CLIENT_PREALLOCATE": False}
    with real_cluster(task_gpus=0.25, memory_mb=4096, conf=conf) as spark:
        yield spark


@pytest.fixture(scope="module")
def uuid():
    return read_inventory().cards[0].uuid


def with_cupy(ordinal):
    import cupy

    with cupy.cuda.Device(ordinal):
        return int(cupy.arange(4).sum())


def with_torch(ordinal):
    import torch

    torch.cuda.set_device(ordinal)
    return int(torch.arange(4, device="cuda").sum())


def with_numba(ordinal):
    from numba import cuda

    cuda.select_device(ordinal)
    return int(cuda.to_device(np.arange(4)).copy_to_host().sum())


def with_jax(ordinal):
    import jax

    return int(jax.device_put(np.arange(4), jax.devices("gpu")[ordinal]).sum())


@pytest.mark.parametrize("compute", [with_cupy, with_torch, with_numba, with_jax])
def test_libraries_compute_on_the_assigned_gpu(spark, uuid, compute):
    pytest.importorskip(compute.__name__.removeprefix("with_"))

    def task():
        address = TaskContext.get().resources()["gpu"].addresses[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = address
        with ThreadPoolExecutor(1) as pool:
            total = pool.submit(compute, int(address)).result()
        return total, os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

    with workers_inherit(spark, FRESH=compute.__name__):
        ((total, mask, pid),) = each_task(spark, task, 1)
    assert (total, mask) == (6, uuid)
    assert pid in dict(context_holders()[uuid])


@pytest.mark.parametrize(
    "variables", [{"SPARK_GPU_BIND_MODE": "select"}, {"SPARK_GPU_BIND_MASK_STYLE": "index"}]
)
def test_other_modes_and_children_work(spark, variables):
    def task():
        child = [sys.executable, "-c", "import cupy; print(cupy.cuda.runtime.getDeviceCount())"]
        return with_cupy(sgb.assignment().device.ordinal), int(subprocess.check_output(child))

    with workers_inherit(spark, **variables):
        assert each_task(spark, task, 1) == [(6, 1)]


def test_stock_xgboost_spark_and_predict_batch_udf_work_under_the_hook(spark):
    from xgboost.spark import SparkXGBRegressor

    def make():
        import cupy

        return lambda x: (cupy.asarray(x) * 2).get()

    table = spark.range(2000).selectExpr("array(id / 2000d) features", "id / 1000d label")
    theirs = SparkXGBRegressor(device="cuda", n_estimators=20, verbose=False).fit(table)
    assert theirs.transform(table).selectExpr("max(abs(prediction - label))").first()[0] < 0.05
    doubled = predict_batch_udf(make, return_type=FloatType(), batch_size=100)
    assert spark.range(10).select(doubled("id").alias("y")).groupBy().sum("y").first()[0] == 90


@pytest.mark.parametrize("format", ["cupy", "torch"])
@pytest.mark.parametrize("pinned", ["true", "false"])
def test_predict_udf_computes_on_the_gpu(spark, format, pinned):
    def load(device):
        def model(number, pair):
            assert "0" in str(pair.device) and str(device) == "cuda:0"
            return {"sum": number + pair[:, 1], "pair": pair * 2}

        return model

    score = sgb.predict_udf(load, "sum double, pair array<float>", format, batch_size=3000)
    table = spark.range(0, 20_000, 1, 2).selectExpr("id", "array(1f, float(id)) pair")
    with workers_inherit(spark, SPARK_GPU_BIND_PINNED_MEMORY=pinned):
        rows = table.select(score("id", "pair")).collect()
    assert [tuple(row[0]) for row in rows] == [(2 * n, [2, 2 * n]) for n in range(20_000)]


@pytest.mark.parametrize("format", ["cupy", "torch"])
def test_ragged_rows_reach_the_gpu_and_come_back_as_lists_of_its_arrays(spark, format):
    def model(rows):
        assert all("0" in str(row.device) for row in rows if row is not None)
        return [None if row is None else {"all": row * 2, "sum": row.sum()} for row in rows]

    score = sgb.predict_udf(lambda _: model, "all array<long>, sum long", format, ragged=True)
    table = spark.range(0, 900, 1, 1).selectExpr("if(id % 5 = 0, null, sequence(0, id % 40)) x")
    for given, result in table.select("x", score("x")).collect():
        assert result == (given and ([2 * n for n in given], sum(given)))


@pytest.mark.parametrize("format", ["cupy", "torch"])
@pytest.mark.parametrize("shared", [True, False])
def test_prepared_rows_reach_the_gpu(spark, format, shared):
    def model(twice, words):
        assert "0" in str(twice.device)
        return {"sum": twice + 1, "word": words}

    def prepare(ids):
        return {"twice": ids * 2, "words": list(map(str, ids))}

    returns = "sum long, word string"
    score = sgb.predict_udf(lambda _: model, returns, format, prepare=prepare, shared=shared)
    rows = spark.range(0, 5000, 1, 4).select(score("id")).collect()
    assert [tuple(row[0]) for row in rows] == [(2 * n + 1, str(n)) for n in range(5000)]


@pytest.mark.parametrize("shared", [True, False])
def test_bfloat16_from_prepare_reaches_the_gpu(spark, shared):
    def prepare(ids):
        import torch

        return torch.tensor(ids % 200, dtype=torch.bfloat16)

    def model(values):
        assert (str(values.dtype), values.is_cuda) == ("torch.bfloat16", True)
        return values

    score = sgb.predict_udf(lambda _: model, "long", prepare=prepare, shared=shared)
    assert spark.range(0, 5000, 1, 2).select(score("id")).collect() == [
        (n % 200,) for n in range(5000)
    ]


@pytest.mark.parametrize("shared", [True, False])
def test_a_models_engine_frees_the_gpu_when_its_process_is_killed(spark, shared):
    def load(_):
        hold = "import cupy, time; held = cupy.zeros(1); print(flush=True); time.sleep(300)"
        engine = subprocess.Popen(
            [sys.executable, "-c", hold], stdout=subprocess.PIPE, start_new_session=True
        )
        assert engine.stdout.readline()
        return lambda _: [[os.getpid(), engine.pid]]

    score = sgb.predict_udf(load, "array<long>", "numpy", shared=shared)
    own, engine = spark.range(0, 1, 1, 1).select(score("id")).first()[0]
    os.kill(own, signal.SIGKILL)
    assert gone(own, engine)


@pytest.mark.parametrize("format", ["cupy", "torch"])
def test_a_shared_model_gets_the_right_rows_while_the_next_are_copied(spark, format):
    """The model is slow, so batches wait; it writes over its input, and counts the copies ahead."""

    def load(_):
        def model(wide):
            time.sleep(0.02)
            ahead = sum(type(each) is Uploading for each in gc.get_objects())
            low, high = wide[:, 0] + 0, wide[:, -1] + 0
            wide[:] = -1
            return {"low": low, "high": high, "ahead": np.full(len(wide), ahead)}

        return model

    def widen(ids):
        return np.repeat(ids[:, None], 20_000, 1)

    returns = "low long, high long, ahead long"
    score = sgb.predict_udf(load, returns, format, batch_size=64, prepare=widen, shared=True)
    rows = [row[0] for row in spark.range(0, 2048, 1, 4).select(score("id")).collect()]
    assert [(row.low, row.high) for row in rows] == [(n, n) for n in range(2048)]
    assert max(row.ahead for row in rows) == 2  # the batch in hand, and one more


def test_a_model_or_result_on_the_wrong_side_is_refused(spark):
    import torch

    on_cpu = sgb.predict_udf(lambda _: torch.nn.Linear(1, 1), "float")
    with pytest.raises(Exception, match="The model is on cpu, but the task's data is on cuda:0"):
        spark.range(0, 2, 1, 1).select(on_cpu("id")).collect()
    with pytest.raises(DeviceMismatchError, match="the driver has no GPU"):
        sgb.run(lambda ctx: {"weights": torch.ones(1, device=ctx.device)})


def test_the_examples_run_on_the_gpu(spark):
    assert example("cupy_threads").main(spark) == [
        sum(n * n for n in range(c)) for c in range(1, 33)
    ]
    first, same_words, _ = np.array(example("embeddings").main(spark))
    assert first @ same_words == pytest.approx(1)
    assert example("xgboost_by_hand").main(spark, workers=1)[0] < 0.02


def test_running_out_of_gpu_memory_gives_sizes_and_remedies(spark):
    def take_everything(predictions, matrix):
        import cupy

        cupy.empty(1 << 40, "uint8")

    table = spark.range(100).selectExpr("id", "id label")
    with pytest.raises(
        GpuMemoryError, match=r"\d+ of \d+ MiB free.*100 rows.*external_memory=True"
    ):
        XGBRegressor(obj=take_everything).fit(table)


def test_predictions_equal_plain_xgboosts_and_the_driver_holds_no_context(spark, uuid, tmp_path):
    table = spark.range(50_000).selectExpr("float(rand(1)) a", "float(rand(2)) b")
    model = XGBRegressor().fit(table.selectExpr("*", "a * b label"))
    rows = np.array(model.transform(table).collect())
    model.save(tmp_path / "model")
    np.save(tmp_path / "rows.npy", rows)
    python(f"""
        import cupy, numpy, os, pandas, xgboost
        from spark_gpu_bind.devices import libcuda
        from spark_gpu_bind.xgboost import XGBModel
        model = XGBModel.load({str(tmp_path / "model")!r})
        model.feature_importances(); model.save({str(tmp_path / "copy")!r})
        XGBModel.from_booster({str(tmp_path / "model/model.ubj")!r}, ["a", "b"])
        rows = numpy.load({str(tmp_path / "rows.npy")!r})
        served = model.predict(pandas.DataFrame(rows[:, :2], columns=["a", "b"]))
        assert numpy.allclose(served["prediction"], rows[:, 2], atol=1e-6)
        assert not libcuda.started()
        booster = model.get_booster()
        booster.set_param(dict(device="cuda"))
        assert (booster.inplace_predict(cupy.asarray(rows[:, :2], "f4")).get() == rows[:, 2]).all()
    """)
    assert not libcuda.started() and os.getpid() not in dict(context_holders()[uuid])


def test_the_audit_finds_a_worker_and_nothing_amiss(spark):
    """Any other program on the GPU is a finding, so this needs the card to itself."""
    (pid,) = each_task(spark, lambda: with_cupy(0) and os.getpid(), 1)
    report = sgb.audit(spark)
    report.check(unknown_ok=False)
    roles = {holder.pid: holder.role for holder in report.executors[0].gpus[0].holders}
    assert roles[pid] == "worker"


def test_bind_process_makes_the_context_current(uuid):
    code = "import spark_gpu_bind as s, cupy; d = s.bind_process().device; print(d.uuid, cupy.cuda.driver.ctxGetDevice())"
    assert python(code).stdout.split() == [uuid, "0"]


def test_a_process_that_vllm_starts_in_a_rank_can_use_the_gpu(spark, uuid):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM")

    def start_engine(_):
        from vllm.utils.system_utils import get_mp_context

        with get_mp_context().Pool(1) as engine:
            return engine.apply(touch_gpu)

    assert sgb.run(start_engine) == [uuid]
