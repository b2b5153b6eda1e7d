"""The few CUDA driver calls that binding needs, through ctypes."""

import _ctypes
import ctypes
import functools
import os
import uuid
from pathlib import Path

from spark_gpu_bind.errors import CudaError, NoGpuError

LIBRARY = "libcuda.so.1"
WSL_LIBRARY_FOLDER = "/usr/lib/wsl/lib"
DEVICE_UNAVAILABLE = 46
NO_DEVICE = 100
_NO_CONTEXT = 201
_COMPUTE_MODE_ATTRIBUTE = 20
_MEANINGS = {
    2: "out of memory",
    3: "CUDA is not started, or this process was forked after it started; use 'spawn'",
    DEVICE_UNAVAILABLE: "the GPU is busy or unavailable",
    NO_DEVICE: "no GPU is visible",
    101: "invalid device ordinal",
    _NO_CONTEXT: "this thread has no current context",
    700: "a kernel used an illegal address",
    710: "a device-side assert was triggered",
    719: "a kernel failed",
}
_retained: dict[int, int] = {}
os.register_at_fork(after_in_child=_retained.clear)


def open_driver_library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError:
        if not os.path.exists(in_wsl := os.path.join(WSL_LIBRARY_FOLDER, name)):
            raise
        return ctypes.CDLL(in_wsl)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return open_driver_library(LIBRARY)
    except OSError as error:
        raise NoGpuError(
            f"The NVIDIA driver cannot be loaded ({error}). Install it, or give the container "
            "access to the GPUs."
        ) from None


def call(function: str, *arguments: object) -> None:
    if code := getattr(library(), function)(*arguments):
        meaning = _MEANINGS.get(code, "see CUresult in the CUDA driver API")
        raise CudaError(f"{function} failed with CUDA error {code}: {meaning}.", code)


def _integer(function: str, *arguments: object) -> int:
    value = ctypes.c_int()
    call(function, ctypes.byref(value), *arguments)
    return value.value


@functools.cache
def _loaded_library() -> ctypes.CDLL:
    _ctypes.dlopen(LIBRARY, os.RTLD_NOLOAD)  # CDLL would first make a class, after every task
    return ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)


def started() -> bool:
    """Whether cuInit has succeeded in this process. Loads nothing and starts nothing."""
    try:
        loaded = _loaded_library()
    except OSError:
        return False
    return bool(loaded.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def is_loaded_in(pid: int) -> bool | None:
    """None for another user's process. In a pid namespace, NVML's pids mean other processes."""
    try:
        return LIBRARY.removesuffix(".1").encode() in Path(f"/proc/{pid}/maps").read_bytes()
    except PermissionError:
        return None
    except OSError:
        return False


def start() -> None:
    call("cuInit", 0)


def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 13000."""
    return _integer("cuDriverGetVersion")


def device_count() -> int:
    return _integer("cuDeviceGetCount")


def device_uuid(ordinal: int) -> str:
    """The bare UUID, without "GPU-" or "MIG-"."""
    raw = ctypes.create_string_buffer(16)
    # Only the second version tells MIG instances from their parent.
    function = next(f for f in ("cuDeviceGetUuid_v2", "cuDeviceGetUuid") if hasattr(library(), f))
    call(function, raw, _integer("cuDeviceGet", ordinal))
    return str(uuid.UUID(bytes=raw.raw))


def device_name(ordinal: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), _integer("cuDeviceGet", ordinal))
    return name.value.decode()


def compute_mode(ordinal: int) -> int:
    device = _integer("cuDeviceGet", ordinal)
    return _integer("cuDeviceGetAttribute", _COMPUTE_MODE_ATTRIBUTE, device)


def make_current(ordinal: int) -> None:
    """Put the calling thread on the device's primary context, which all libraries share."""
    if ordinal not in _retained:
        start()
        context = ctypes.c_void_p()
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _integer("cuDeviceGet", ordinal))
        _retained[ordinal] = context.value or 0
    call("cuCtxSetCurrent", ctypes.c_void_p(_retained[ordinal]))


def synchronize() -> None:
    """Wait for the calling thread's context, if it has one. Raises CudaError if that is broken."""
    try:
        if started():
            call("cuCtxSynchronize")
    except CudaError as error:
        if error.code != _NO_CONTEXT:
            raise


def current_ordinal() -> int | None:
    """The calling thread's device, or None if it has no context. Starts nothing."""
    if not started():
        return None
    try:
        return _integer("cuCtxGetDevice")
    except CudaError:
        return None
