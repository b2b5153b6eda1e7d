"""Which GPUs the running task owns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spark_gpu_bind.errors import NoGpuError, NotBoundError


class Device(str):
    """One assigned GPU. It is also the string "cuda:<ordinal>", so `model.to(device)` works."""

    uuid: str
    address: str  # as Spark knows it
    ordinal: int  # as CUDA knows it in this process; -1 for the CPU
    name: str

    def __new__(cls, uuid: str, address: str, ordinal: int, name: str) -> "Device":
        device = super().__new__(cls, f"cuda:{ordinal}" if ordinal >= 0 else "cpu")
        device.uuid, device.address, device.ordinal, device.name = uuid, address, ordinal, name
        return device

    @property
    def is_gpu(self) -> bool:
        return self.ordinal >= 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.uuid, self.address, self.ordinal, self.name)

    def __int__(self) -> int:
        return self.ordinal

    def __eq__(self, other: object) -> bool:
        # Every isolated task's device reads "cuda:0"; they are not all the same GPU.
        if isinstance(other, Device) and other.uuid != self.uuid:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return (
            f"Device(uuid={self.uuid!r}, address={self.address!r}, ordinal={self.ordinal}, "
            f"name={self.name!r})"
        )


CPU = Device("", "", -1, "CPU")


@dataclass(frozen=True)
class Assignment:
    devices: tuple[Device, ...]
    mode: str = "isolate"  # or "select"

    @property
    def device(self) -> Device:
        """The first GPU, which is current when the task starts."""
        if not self.devices:
            raise NoGpuError(
                "Spark assigned this task no GPU. Set spark.task.resource.gpu.amount (and the "
                "executor's amount and discovery script), or on local[N] build the session with "
                "spark_gpu_bind.configure. To run on the CPU, pass device='cpu'."
            )
        return self.devices[0]


_bound: Assignment | None = None
_still_applies: Callable[[], bool] | None = None


def publish(bound: Assignment | None, still_applies: Callable[[], bool] | None = None) -> None:
    """`still_applies` serves callers that are not told when the task ends."""
    global _bound, _still_applies
    _bound, _still_applies = bound, still_applies


def current() -> Assignment | None:
    return _bound if _still_applies is None or _still_applies() else None


def assignment() -> Assignment:
    """The GPUs of the running task, or of a process that called `bind_process`."""
    if (bound := current()) is None:
        raise NotBoundError(
            "This code is not in a bound task. Call it inside a Spark task, and either set "
            "spark.python.daemon.module=spark_gpu_bind.daemon or decorate the task's function "
            "with @spark_gpu_bind.on_gpu. Outside Spark, call spark_gpu_bind.bind_process() first."
        )
    return bound
