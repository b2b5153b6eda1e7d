"""Binding outside Spark: by the launcher's local rank, or else by lease."""

import os
import sys

from spark_gpu_bind import logs, settings
from spark_gpu_bind.binding import assignment, leases
from spark_gpu_bind.binding.assignment import Assignment
from spark_gpu_bind.binding.isolate import isolate
from spark_gpu_bind.binding.ranks import local_rank
from spark_gpu_bind.binding.select import enter
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import MASK, is_guarded, require_usable_gpus, usable_gpus
from spark_gpu_bind.errors import NoGpuError, NotBoundError

log = logs.logger(__name__)
_LEASED = "_SPARK_GPU_BIND_LEASED"


def mask_process(share: bool = False) -> tuple[Assignment, leases.Lease | None]:
    """Choose this process's GPU and mask it, without starting CUDA."""
    options, mask, rank = settings.load(), os.environ.get(MASK), local_rank()
    if is_guarded():
        raise NoGpuError(
            "The driver guard keeps this process off the GPUs. Bind inside a task, or turn the "
            "guard off with SPARK_GPU_BIND_DRIVER_GUARD=false."
        )
    gpus = require_usable_gpus(mask, inventory := read_inventory(mask))
    # As by srun --gpus-per-task.
    already_masked = mask is not None and len(usable_gpus(mask, inventory)) == 1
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
            + "".join(f" {failure}" for failure in inventory.failures)
        )
    log.debug("Process %d, of local rank %s, takes %s.", os.getpid(), rank, gpu)
    bound = isolate([gpu], [str(gpu.index)], options)
    os.environ[_LEASED] = gpu.uuid
    return bound, lease


def bind_process(*, share: bool = False) -> Assignment:
    """Bind a process outside Spark to one GPU, and make that GPU's context current.

    Call it before any GPU call, and before MPI_Init. Under torchrun, mpirun or srun, the process
    gets the GPU at its local rank, within the inherited mask. With no launcher, it leases the
    least loaded GPU until it exits. Afterwards the GPU is ordinal 0, whatever the local rank.

    Args:
        share: Let ranks beyond the number of GPUs wrap around, and so share GPUs.

    Returns:
        The assignment. A second call, or a call in a bound task, returns the existing one.

    Raises:
        NoGpuError: No GPU is visible, this rank has none of its own, or the driver guard is on.
        GpuBusyError: Others hold every exclusive-process GPU for SPARK_GPU_BIND_WAIT_SECONDS.
        CudaAlreadyStartedError: CUDA started before the call.
        AddressError: The inherited mask is invalid, or a failed card has shifted its numbers.
        NotBoundError: The call is inside a Spark task that is not bound.
    """
    if (bound := assignment.current()) is None:
        if (pyspark := sys.modules.get("pyspark")) and pyspark.TaskContext.get() is not None:
            raise NotBoundError(
                "bind_process() is for programs outside Spark, and would ignore this task's GPU. "
                "Turn the hook on, or decorate the task's function with @spark_gpu_bind.on_gpu."
            )
        bound, _ = mask_process(share)  # the lease's descriptor stays open for life
        assignment.publish(bound)
    enter(bound.device, settings.load().wait_seconds)
    return bound
