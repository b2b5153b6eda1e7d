"""Questions to NVML and CUDA about the host.

Neither library may start in a process that forks later, so these run in a helper process.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pynvml

from spark_gpu_bind.devices import libcuda, nvml
from spark_gpu_bind.devices.gpu import ContextHolder, Gpu, Inventory, UnusableCard
from spark_gpu_bind.devices.masks import MASK, ORDER
from spark_gpu_bind.devices.nvml import Handle, optional
from spark_gpu_bind.errors import CudaError

_EXCLUSIVE_PROCESS = 3
_WORD_BITS = 64
_NVML_ABSENT = (
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_OPERATING_SYSTEM,
)


class NvmlAbsent(NamedTuple):
    """NVML does not work on this kind of host, which says nothing about its cards."""

    reason: str


def _local_cpus(handle: Handle) -> tuple[int, ...]:
    size = (os.cpu_count() or 1) // _WORD_BITS + 1
    words: list[int] = optional([], pynvml.nvmlDeviceGetCpuAffinity, handle, size)
    return tuple(
        position * _WORD_BITS + bit
        for position, word in enumerate(words)
        for bit in range(_WORD_BITS)
        if word >> bit & 1
    )


def _total_memory(handle: Handle) -> int:
    return (nvml.memory(handle) or (0, 0))[1]


def nvml_devices() -> tuple[dict[Gpu, Handle], list[UnusableCard]]:
    """Each GPU with NVML's handle, and the cards that cannot be opened or described."""
    handles: dict[Gpu, Handle] = {}
    unusable: list[UnusableCard] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handles |= dict(_card_and_instances(index, len(unusable)))
        except pynvml.NVMLError as error:
            fenced = error.value == pynvml.NVML_ERROR_NO_PERMISSION
            unusable.append(UnusableCard(index, str(error), fenced))
    return handles, unusable


def _card_and_instances(index: int, unusable_before: int) -> Iterator[tuple[Gpu, Handle]]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    card = Gpu(
        index,
        pynvml.nvmlDeviceGetUUID(handle),
        optional("unknown", pynvml.nvmlDeviceGetName, handle),
        optional(0, pynvml.nvmlDeviceGetComputeMode, handle) == _EXCLUSIVE_PROCESS,
        _local_cpus(handle),
        bool(optional([0], pynvml.nvmlDeviceGetMigMode, handle)[0]),
        unusable_before=unusable_before,
        memory=_total_memory(handle),
        fault=nvml.fault(handle),
    )
    yield card, handle
    if card.mig_enabled:
        yield from _mig_instances(card, handle)


def _mig_instances(card: Gpu, parent: Handle) -> Iterator[tuple[Gpu, Handle]]:
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        if handle := optional(None, pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot):
            gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
            compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
            path = f"MIG-{card.uuid}/{gpu_instance}/{compute_instance}"
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            size = _total_memory(handle)
            yield replace(card, uuid=uuid, mig_enabled=False, mig_path=path, memory=size), handle


def nvml_inventory() -> Iterator[Inventory | NvmlAbsent]:
    try:
        nvml.start()
    except pynvml.NVMLError as error:
        if error.value not in _NVML_ABSENT:
            raise
        yield NvmlAbsent(str(error))
        return
    handles, unusable = nvml_devices()
    driver = optional("", pynvml.nvmlSystemGetDriverVersion)
    cuda = optional(0, pynvml.nvmlSystemGetCudaDriverVersion)
    yield Inventory(tuple(handles), "nvml", driver, cuda, unusable=tuple(unusable))


def cuda_inventory(order: str, mask: str | None = None) -> Iterator[Inventory]:
    os.environ.pop(MASK, None)
    if mask is not None:
        os.environ[MASK] = mask
    os.environ[ORDER] = order
    try:
        libcuda.start()
    except CudaError as error:
        if error.code != libcuda.NO_DEVICE:
            raise
        yield Inventory((), "cuda")
        return
    gpus = tuple(
        Gpu(
            ordinal,
            f"GPU-{libcuda.device_uuid(ordinal)}",
            libcuda.device_name(ordinal),
            libcuda.compute_mode(ordinal) == _EXCLUSIVE_PROCESS,
        )
        for ordinal in range(libcuda.device_count())
    )
    yield Inventory(gpus, "cuda", "", libcuda.driver_version())


def context_holders() -> Iterator[dict[str, list[ContextHolder] | None]]:
    nvml.start()
    yield {gpu.uuid: nvml.holders(handle) for gpu, handle in nvml_devices()[0].items()}
