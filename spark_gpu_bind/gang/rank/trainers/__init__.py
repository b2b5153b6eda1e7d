"""Have trainers serve each of a rank's rows once an epoch, also when they resume by themselves."""

import functools

from spark_gpu_bind.gang.rank.passes import Passes
from spark_gpu_bind.gang.rank.trainers import accelerate, lightning
from spark_gpu_bind.import_watch import after_import


def adapt(rank: int, passes: Passes) -> None:
    after_import("accelerate.accelerator", functools.partial(accelerate.adapt, rank, passes))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.loops.fit_loop", functools.partial(lightning.adapt, passes))
