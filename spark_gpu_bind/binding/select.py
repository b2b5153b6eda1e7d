"""Select mode: every GPU stays visible, and the assigned one is made current."""

import os
import time
from collections.abc import Sequence

from spark_gpu_bind.binding.assignment import Assignment, Device
from spark_gpu_bind.binding.isolate import rule_for
from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.binding.mask.writes import TaskInReusedWorker
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.devices.masks import MASK, mask_at_launch
from spark_gpu_bind.errors import CudaError, DeviceMismatchError, GpuBusyError
from spark_gpu_bind.settings import Settings


def reveal_inherited_gpus() -> None:
    """Undo the mask that the driver guard, the daemon or an earlier task left."""
    mask = mask_at_launch()
    enforcement.release()
    if mask is None:
        os.environ.pop(MASK, None)
        os.unsetenv(MASK)
    else:
        os.environ[MASK] = mask


def select(
    gpus: Sequence[Gpu],
    addresses: Sequence[str],
    settings: Settings,
    task: TaskInReusedWorker | None = None,
) -> Assignment:
    """Put this thread, the threads that it gives work, and its children on the GPUs."""
    from spark_gpu_bind.binding.threads import inherit_devices

    enforcement.release()
    libcuda.start()
    visible = [libcuda.device_uuid(ordinal) for ordinal in range(libcuda.device_count())]
    devices = []
    for gpu, address in zip(gpus, addresses, strict=True):
        if (bare := gpu.uuid[len("GPU-") :]) not in visible:
            raise DeviceMismatchError(
                f"The task owns {gpu}, but CUDA started in worker {os.getpid()} under a mask that "
                f"hides it. Remove the code that sets {MASK} in tasks, or use the executor hook."
            )
        devices.append(Device(gpu.uuid, address, visible.index(bare), gpu.name))
    enter(devices[0], settings.wait_seconds)
    rule = rule_for(gpus, [address.strip() for address in addresses], settings)
    enforcement.confine_children(rule, task)
    inherit_devices()
    return Assignment(tuple(devices), "select")


def enter(device: Device, wait_seconds: float) -> None:
    """Make the device current, and verify it by UUID. Waits for a holder that is exiting."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            libcuda.make_current(device.ordinal)
            break
        except CudaError as error:
            if error.code != libcuda.DEVICE_UNAVAILABLE:
                raise
            if time.monotonic() > deadline:
                raise GpuBusyError(
                    f"{device.uuid} is busy or unavailable (CUDA error 46): it is in exclusive-"
                    f"process mode, and another process held it for {wait_seconds:g} s. "
                    "nvidia-smi names the holder; end it, or give this job other GPUs."
                ) from None
            time.sleep(0.05)
    actual = libcuda.device_uuid(device.ordinal)
    if not device.uuid.endswith(actual):
        raise DeviceMismatchError(
            f"Process {os.getpid()} should have {device.uuid} as {device}, but has GPU-{actual}. "
            f"Native code probably changed {MASK} before CUDA started; remove that change."
        )
