"""Print what listens during a run and a fit. Arguments: a shared folder, the number of ranks."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import xgboost
from pyspark.sql import SparkSession

import spark_gpu_bind as sgb
from spark_gpu_bind.processes import lineage
from spark_gpu_bind.xgboost import XGBRegressor

folder, workers, driver = Path(tempfile.mkdtemp(dir=sys.argv[1])), int(sys.argv[2]), os.getpid()


def addresses(owns):
    table = subprocess.check_output(["ss", "-ltnpH"], text=True)
    found = re.findall(r"(\S+):\d+ .*pid=(\d+)", table)
    return [address for address, pid in found if owns(int(pid))]


def listeners():
    """Those of this rank and its children."""
    return {
        "host": socket.gethostname(),
        "own": addresses(lambda pid: os.getpid() in lineage(pid)),
        "driver": addresses(lambda pid: pid == driver),
    }


def rank(ctx):
    import torch.distributed

    torch.distributed.init_process_group("gloo")  # as a script for torchrun does
    torch.distributed.barrier()
    return listeners() | {"nccl": os.environ.get("NCCL_SOCKET_IFNAME")}


class Look(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        (folder / str(xgboost.collective.get_rank())).write_text(json.dumps(listeners()))
        return False


spark = SparkSession.builder.getOrCreate()
seen = {"run": sgb.run(rank, workers=workers, wait_for_slots=120)}
estimator = XGBRegressor(workers=workers, device="cpu", n_estimators=1, callbacks=[Look()])
estimator.fit(spark.range(100).selectExpr("id", "id label"))
seen["fit"] = [json.loads((folder / str(n)).read_text()) for n in range(workers)]
print("\nSEEN", json.dumps(seen), flush=True)
spark.stop()
