"""Use the product on a cluster, and print what was seen. Arguments: a model's path, the steps."""

import json
import os
import socket
import subprocess
import sys
import warnings

from pyspark import BarrierTaskContext
from pyspark.sql import SparkSession

import spark_gpu_bind as sgb
from spark_gpu_bind.processes import lineage
from spark_gpu_bind.testing.touch import touch_gpu, touch_gpu_in_native_thread

warnings.filterwarnings("error", "Rows go through Arrow")
model_path, *steps = sys.argv[1:]
builder = SparkSession.builder
if "ship" in steps:
    builder = sgb.configure(builder, ship=True, jvm="jvm" in steps or None)
spark = builder.getOrCreate()


def jvm_mask():
    programs = ((pid, os.readlink(f"/proc/{pid}/exe")) for pid in lineage(os.getpid()))
    jvm = next(pid for pid, program in programs if program.endswith("/java"))
    with open(f"/proc/{jvm}/environ") as file:
        variables = dict(entry.partition("=")[::2] for entry in file.read().split("\0"))
    return variables.get("CUDA_VISIBLE_DEVICES")


def task(_):
    BarrierTaskContext.get().barrier()
    yield {
        "address": sgb.assignment().device.address,
        "gpu": touch_gpu_in_native_thread(),
        "host": socket.gethostname(),
        "jvm_mask": jvm_mask(),
        "python": sys.executable,
    }


def rank(ctx):
    if "fit" in steps:
        ctx.save_checkpoint(bytes([ctx.rank]) * 3_000_000)
    return {
        "loaded": list(set(ctx.load_checkpoint() or b"")),
        "gpu": touch_gpu(),
        "host": socket.gethostname(),
        "local": [ctx.local_rank, ctx.local_world_size],
        "ranks": ctx.all_gather(ctx.rank),
        "ids": [int(id) for batch in ctx.batches(64, "numpy") for id in batch["id"]],
    }


def fit():
    from spark_gpu_bind.xgboost import XGBModel, XGBRegressor

    table = spark.range(2000).selectExpr("rand(1) x").selectExpr("x", "2 * x label")
    model = XGBRegressor(workers=workers, device="cpu", n_estimators=20).fit(table)
    model.save(model_path)
    loaded = XGBModel.load(model_path)
    return {
        "error": loaded.transform(table).selectExpr("max(abs(prediction - label))").first()[0],
        "same": loaded.get_booster().save_raw() == model.get_booster().save_raw(),
        "listed": [row.path for row in spark.read.format("binaryFile").load(model_path).collect()],
    }


workers = int(spark.conf.get("spark.tour.gpus"))
child = [sys.executable, "-c", "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"]
seen = {
    "site": spark.conf.get("spark.tour.site", None),
    "driver": {
        "mask": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "jvm_mask": spark._jvm.System.getenv("CUDA_VISIBLE_DEVICES"),
        "cuInit": int(subprocess.check_output(child)),
    },
    "tasks": spark.sparkContext.parallelize([], workers).barrier().mapPartitions(task).collect(),
}
if "run" in steps:
    folder = f"{model_path}-checkpoints" if "fit" in steps else None
    seen["ranks"] = sgb.run(
        rank, spark.range(300), workers, wait_for_slots=120, checkpoint_dir=folder
    )
if "fit" in steps:
    seen["fit"] = fit()
    seen["checkpoint"] = sgb.load_checkpoint(folder, rank=1) == b"\1" * 3_000_000
seen["audit"] = sgb.audit(spark).to_dict()
print("\nSEEN", json.dumps(seen), flush=True)
spark.stop()
