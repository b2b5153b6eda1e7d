"""Isolate mode: the process can see its assigned GPUs and no other."""

import os
from collections.abc import Sequence

from spark_gpu_bind.binding.assignment import Assignment, Device
from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.binding.mask.rule import MaskRule
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.devices.inventory import cuda_numbers
from spark_gpu_bind.errors import CudaAlreadyStartedError, SettingError
from spark_gpu_bind.settings import Settings


def rule_for(gpus: Sequence[Gpu], numbers: Sequence[str], settings: Settings) -> MaskRule:
    """`numbers` are what the process's code calls the GPUs."""
    indices = {}
    if settings.mask_style == "uuid":
        entries = [gpu.uuid for gpu in gpus]
        indices = {gpu.uuid: gpu.index for gpu in gpus}
    elif any(gpu.is_mig_instance for gpu in gpus):
        raise SettingError(
            "SPARK_GPU_BIND_MASK_STYLE=index cannot name a MIG instance. Remove the setting."
        )
    else:
        entries = cuda_numbers(gpus)
    aliases = {gpu.uuid: entry for gpu, entry in zip(gpus, entries, strict=True)}
    return MaskRule(entries, aliases | dict(zip(numbers, entries, strict=True)), indices=indices)


def ordinals(count: int) -> list[str]:
    return [str(ordinal) for ordinal in range(count)]


def isolate(gpus: Sequence[Gpu], addresses: Sequence[str], settings: Settings) -> Assignment:
    """Mask this process for life. Starts no CUDA."""
    if libcuda.started():
        raise CudaAlreadyStartedError(
            f"CUDA started in process {os.getpid()} before it was bound, so a mask would have no "
            "effect. Bind before the first GPU call; torch.cuda.is_available() is one."
        )
    enforcement.confine(rule_for(gpus, ordinals(len(gpus)), settings))
    if settings.numa:
        pin_near(gpus)
    if len(gpus) > 1:
        from spark_gpu_bind.binding.threads import inherit_devices

        inherit_devices()
    pairs = enumerate(zip(gpus, addresses, strict=True))
    return Assignment(tuple(Device(g.uuid, address, n, g.name) for n, (g, address) in pairs))


def pin_near(gpus: Sequence[Gpu]) -> None:
    """Keep to the GPUs' NUMA-local CPUs, among those that the process may use."""
    if local := {cpu for gpu in gpus for cpu in gpu.cpus} & os.sched_getaffinity(0):
        os.sched_setaffinity(0, local)
