"""Binding outside Spark: by the launcher's local rank, or else by lease."""

import os
import sys

from spark_gpu_bind import settings
from spark_gpu_bind.binding import assignment, leases
from spark_gpu_bind.binding.assignment import Assignment
from spark_gpu_bind.binding.isolate import isolate
from spark_gpu_bind.binding.select import enter
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import HIDDEN_MASK, MASK, require_usable_gpus
from spark_gpu_bind.errors import NoGpuError, NotBoundError, SettingError

# The innermost launcher comes first: torchrun may run under mpirun, and mpirun under Slurm.
LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
_LEASED = "_SPARK_GPU_BIND_LEASED"
_held: list[leases.Lease] = []


def local_rank() -> int | None:
    for name in LOCAL_RANK_VARIABLES:
        if text := os.environ.get(name, "").strip():
            if not (text.isascii() and text.isdigit()):
                raise SettingError(f"{name} is {text!r}; a local rank is a number from 0 up.")
            # A batch script has SLURM_LOCALID=0 too, and so has every program that it starts.
            in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
            if name != "SLURM_LOCALID" or not in_batch_script or int(text):
                return int(text)
    return None


def mask_process(share: bool = False) -> tuple[Assignment, leases.Lease | None]:
    """Choose this process's GPU and mask it, without starting CUDA."""
    options, mask, rank = settings.load(), os.environ.get(MASK), local_rank()
    if mask == "" and HIDDEN_MASK in os.environ:
        raise NoGpuError(
            "The driver guard keeps this process off the GPUs. Bind inside a task, or turn the "
            "guard off with SPARK_GPU_BIND_DRIVER_GUARD=false."
        )
    gpus = require_usable_gpus(mask, read_inventory(mask))
    already_masked = mask is not None and len(gpus) == 1  # as by srun --gpus-per-task
    if already_masked and os.environ.get(_LEASED) == gpus[0].uuid:
        gpu, lease = gpus[0], None
    elif rank is None:
        lease = leases.lease(gpus, options)
        gpu = lease.gpu
    elif rank < len(gpus) or already_masked or share:
        gpu = gpus[rank % len(gpus)]
        lease = leases.try_lease([gpu], options.lease_dir, beside_holder=True)
    else:
        raise NoGpuError(
            f"Local rank {rank} has no GPU of its own: {len(gpus)} are visible. Start at most "
            f"{len(gpus)} ranks on this host, or allow sharing (share=True, or exec --share)."
        )
    bound = isolate([gpu], [str(gpu.index)], options)
    os.environ[_LEASED] = gpu.uuid
    return bound, lease


def bind_process(*, share: bool = False) -> Assignment:
    """Bind this process to one GPU and make its context current. Call it before MPI_Init.

    With `share`, ranks beyond the number of GPUs wrap around; without it they are refused.
    """
    if (bound := assignment.current()) is None:
        if (pyspark := sys.modules.get("pyspark")) and pyspark.TaskContext.get() is not None:
            raise NotBoundError(
                "bind_process() is for programs outside Spark, and would ignore this task's GPU. "
                "Turn the hook on, or decorate the task's function with @spark_gpu_bind.on_gpu."
            )
        bound, lease = mask_process(share)
        if lease:
            _held.append(lease)
        assignment.publish(bound)
    enter(bound.device, settings.load().wait_seconds)
    return bound
