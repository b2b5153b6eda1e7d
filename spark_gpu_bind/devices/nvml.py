"""Queries of one card through NVML. Only helper processes import this."""

import contextlib
from collections.abc import Callable
from typing import NewType, TypeVar

import pynvml

from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.gpu import ContextHolder, is_mps_server

T = TypeVar("T")
Handle = NewType("Handle", object)  # NVML's own, of a card or a MIG instance
CARD_FAILED = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_RECOVERY_ACTION_FIELD = 230  # from driver 570; older bindings lack its name
_ASKS_FOR_A_RESET = (1, 2, 4, 6, 7)  # of the card, its bus or the host; the rest concern its links


def start() -> None:
    with contextlib.suppress(OSError):
        libcuda.open_driver_library("libnvidia-ml.so.1")  # pynvml does not look in WSL2's folder
    pynvml.nvmlInit()


def optional(default: T, query: Callable[..., T], *arguments: object) -> T:
    """WSL2, older drivers and consumer cards each lack some queries. Raises for a failed card."""
    try:
        return query(*arguments)
    except UnicodeDecodeError:  # WSL2 has returned names that are not text
        return default
    except pynvml.NVMLError as error:
        if error.value in CARD_FAILED:
            raise
        return default


def fault(card: Handle) -> str:
    """Why a card that still answers should get no work. Empty if NVML knows of no reason."""
    since_reset = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := optional(0, pynvml.nvmlDeviceGetTotalEccErrors, card, *since_reset):
        return f"its memory has had uncorrectable ECC errors ({errors})"
    _, _, pending, failed = optional((0, 0, 0, 0), pynvml.nvmlDeviceGetRemappedRows, card)
    if failed:
        return "it could not remap a bad row of its memory"
    if pending or optional(0, pynvml.nvmlDeviceGetRetiredPagesPendingStatus, card):
        return "it awaits a reset, to take bad memory out of use"
    for field in (
        optional(None, pynvml.nvmlDeviceGetFieldValues, card, [_RECOVERY_ACTION_FIELD]) or ()
    ):
        if field.nvmlReturn == pynvml.NVML_SUCCESS and field.value.uiVal in _ASKS_FOR_A_RESET:
            return "it awaits a reset that the driver has asked for"
    return ""


def memory(handle: Handle) -> tuple[int, int] | None:
    """The bytes in use, and the total."""
    return optional(None, _memory, handle)


def _memory(handle: Handle) -> tuple[int, int]:
    try:
        found = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:  # as on a GB10, whose memory is the host's
        with open("/proc/meminfo") as lines:
            host = {name: int(kib) << 10 for name, kib, *_ in map(str.split, lines)}
        return host["MemTotal:"] - host["MemAvailable:"], host["MemTotal:"]
    return found.used, found.total


def utilization(handle: Handle) -> float | None:
    """The share of the driver's last period, up to a second, in which a kernel ran."""
    found = optional(None, pynvml.nvmlDeviceGetUtilizationRates, handle)
    return None if found is None else found.gpu / 100


def holders(handle: Handle) -> list[ContextHolder] | None:
    try:
        found = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        clients = optional(None, pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
    except pynvml.NVMLError:
        return None
    if clients is None and any(is_mps_server(process.pid) for process in found):
        return None  # the server stands for clients that cannot be seen
    held = {process.pid: process.usedGpuMemory for process in [*(clients or ()), *found]}
    return [ContextHolder(*holder) for holder in held.items()]
