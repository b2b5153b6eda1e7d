"""Whether this process's CUDA contexts still work.

After a device-side assert or a bad access, every call in that context fails until the process ends.
"""

import _thread
import ctypes

from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.errors import CudaError

PATIENCE_SECONDS = 2.0


def is_idle_and_working() -> bool:
    """One call that does not wait: the only context reports no error, and no work in progress."""
    if not libcuda.started():
        return True
    return libcuda.device_count() == 1 and not libcuda.library().cuStreamQuery(None)


def why_unusable() -> str | None:
    """Waits for the work that the contexts were given. Starts no CUDA, and opens no context."""
    if not libcuda.started():
        return None
    outcome: list[str | None] = []
    (done := _thread.allocate_lock()).acquire()

    def check() -> None:
        try:
            for ordinal in range(libcuda.device_count()):
                _synchronize_if_open(ordinal)
            outcome.append(None)
        except CudaError as error:
            outcome.append(f"its CUDA context is broken: {error}".rstrip("."))
        done.release()

    # A bare thread has no context to disturb, and a kernel that never ends holds up only it.
    _thread.start_new_thread(check, ())
    done.acquire(timeout=PATIENCE_SECONDS)
    return outcome[0] if outcome else "work on its GPU does not end"


def is_open(ordinal: int) -> bool:
    """Whether this process, which has started CUDA, has a context on the device."""
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    libcuda.call("cuDeviceGet", ctypes.byref(device), ordinal)
    libcuda.call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def _synchronize_if_open(ordinal: int) -> None:
    if is_open(ordinal):
        device, context = ctypes.c_int(), ctypes.c_void_p()
        libcuda.call("cuDeviceGet", ctypes.byref(device), ordinal)
        libcuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        libcuda.call("cuCtxSetCurrent", context)
        libcuda.call("cuCtxSynchronize")
        libcuda.call("cuCtxSetCurrent", None)
        libcuda.call("cuDevicePrimaryCtxRelease_v2", device)
