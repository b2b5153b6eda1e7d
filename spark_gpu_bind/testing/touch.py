"""Use a GPU the way a CUDA library does, on a real driver or the simulated one."""

import ctypes

from spark_gpu_bind.devices import libcuda


def touch_gpu(ordinal: int | None = None) -> str:
    """Allocate on `ordinal`, or on the thread's device, which is 0 at first. Returns its UUID."""
    if ordinal is None:
        ordinal = libcuda.current_ordinal() or 0
    libcuda.make_current(ordinal)
    pointer = ctypes.c_void_p()
    libcuda.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(256))
    libcuda.call("cuMemFree_v2", pointer)
    return f"GPU-{libcuda.device_uuid(ordinal)}"


def touch_gpu_in_native_thread() -> str:
    """`touch_gpu` on a thread that Python did not start, as OpenMP's and NCCL's are."""
    outcome: list[str | Exception] = []

    def touch(_: int) -> None:
        try:
            outcome.append(touch_gpu())
        except Exception as error:
            outcome.append(error)

    entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(touch)
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    if code := libc.pthread_create(ctypes.byref(thread), None, entry, None):
        raise OSError(code, "pthread_create failed")
    libc.pthread_join(thread, None)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
