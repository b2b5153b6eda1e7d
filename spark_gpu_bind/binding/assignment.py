"""Which GPUs the running task owns."""

from collections.abc import Callable
from dataclasses import dataclass

from spark_gpu_bind.errors import NoGpuError, NotBoundError
from spark_gpu_bind.settings import Mode


class Device(str):
    """One assigned GPU. It is also the string "cuda:<ordinal>", so `model.to(device)` works.

    `int(device)` is the ordinal. Two devices are equal only if they are the same GPU. Where work
    runs on the CPU, the device is the string "cpu".

    Attributes:
        uuid: The GPU's UUID, such as "GPU-330a...". It is empty for the CPU.
        address: The GPU as Spark knows it.
        ordinal: The GPU as CUDA knows it in this process, or -1 for the CPU.
        name: The GPU's model.
    """

    uuid: str
    address: str
    ordinal: int
    name: str

    def __new__(cls, uuid: str, address: str, ordinal: int, name: str) -> "Device":
        device = super().__new__(cls, f"cuda:{ordinal}" if ordinal >= 0 else "cpu")
        device.uuid, device.address, device.ordinal, device.name = uuid, address, ordinal, name
        return device

    @property
    def is_gpu(self) -> bool:
        """False for the CPU."""
        return self.ordinal >= 0

    def __reduce__(self) -> tuple[object, ...]:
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
    """The GPUs that a task, or a process outside Spark, may use.

    Attributes:
        devices: The GPUs, in nvidia-smi's order. It is empty for a task that was given none.
        mode: "isolate" if the process can see no other GPU. "select" if it sees them all, and the
            assigned one has been made current.
    """

    devices: tuple[Device, ...]
    mode: Mode = "isolate"

    @property
    def device(self) -> Device:
        """The first GPU, which is current when the task starts.

        Raises:
            NoGpuError: The task was given no GPU.
        """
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
    """Tell which GPUs the running task owns, or the process that called `bind_process`.

    Returns:
        The assignment. Its `device` is the first GPU, and `devices` holds them all.

    Raises:
        NotBoundError: Neither the hook, `on_gpu` nor `bind_process` has bound the caller.
    """
    if (bound := current()) is None:
        raise NotBoundError(
            "This code is not in a bound task. Call it inside a Spark task, and either set "
            "spark.python.daemon.module=spark_gpu_bind.daemon or decorate the task's function "
            "with @spark_gpu_bind.on_gpu. Outside Spark, call spark_gpu_bind.bind_process() first."
        )
    return bound
