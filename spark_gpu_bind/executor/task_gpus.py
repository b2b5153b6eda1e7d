"""The GPUs that one task is given, by Spark or by lease, and the addresses that it sees."""

from dataclasses import dataclass, field

from pyspark import TaskContext
from pyspark.resource import ResourceInformation

from spark_gpu_bind.binding import leases
from spark_gpu_bind.binding.assignment import Assignment
from spark_gpu_bind.binding.isolate import ordinals
from spark_gpu_bind.devices.gpu import Gpu, admits_one_process
from spark_gpu_bind.devices.masks import require_usable_gpus
from spark_gpu_bind.errors import GpuFailedError
from spark_gpu_bind.executor import failed_gpus
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.registry import Family, Pool, Role
from spark_gpu_bind.settings import Settings


@dataclass
class TaskGpus:
    gpus: list[Gpu] = field(default_factory=list)
    addresses: list[str] = field(default_factory=list)
    lease: leases.Lease | None = None
    masked_by_platform: bool = False
    guest: bool = False  # the GPUs are exclusive, and the task leaves them to their resident
    resource: str = ""  # Spark's name for them
    limit: float | None = None  # the share of the GPU's memory that its libraries may take

    @property
    def exclusive(self) -> bool:
        return any(map(admits_one_process, self.gpus))

    def __str__(self) -> str:
        return (", ".join(map(str, self.gpus)) or "no GPU") + (", by lease" if self.lease else "")

    def family(self, pool: Pool, daemon: int) -> Family:
        role, limit = Role.GUEST if self.guest else Role.USER, self.limit and f"{self.limit:.4f}"
        return Family(pool.gpu_set(self.gpus), daemon, role, limit or "")

    def failure(self, folder: ExecutorFolder, task: int) -> GpuFailedError | None:
        """The error for a task on these GPUs, if one of them is known to have failed."""
        return failed_gpus.error_among(folder, self.gpus, self.addresses, task, self.resource)

    def unless_failed(self, folder: ExecutorFolder, task: int) -> "TaskGpus":
        if failed := self.failure(folder, task):
            self.close()
            raise failed
        return self

    def close(self) -> None:
        if self.lease:
            self.lease.close()


def leased(lease: leases.Lease) -> TaskGpus:
    return TaskGpus([lease.gpu], [str(lease.gpu.index)], lease)


def assigned(folder: ExecutorFolder, addresses: list[str], settings: Settings) -> TaskGpus:
    pairs = folder.resolve(addresses, settings) if addresses else []
    return TaskGpus([gpu for gpu, _ in pairs], [address for _, address in pairs])


def lease_candidates(folder: ExecutorFolder, partition: int) -> list[Gpu]:
    """Rotated, so that tasks too short to overlap still spread over the GPUs."""
    gpus = require_usable_gpus(folder.mask, folder.inventory)
    gpus = [gpu for gpu in gpus if not failed_gpus.failure_of(folder, gpu)] or gpus
    first = partition % len(gpus)
    return gpus[first:] + gpus[:first]


def addresses_of(context: TaskContext, options: Settings) -> list[str]:
    resource = context.resources().get(options.resource_among(context.resources()))
    return resource.addresses if resource else []


def show_addresses(context: TaskContext, options: Settings, bound: Assignment) -> None:
    """In an isolated worker, addresses are the ordinals that CUDA uses there."""
    resource = options.resource_among(context.resources())
    if bound.devices and (bound.mode == "isolate" or resource not in context.resources()):
        isolated = bound.mode == "isolate"
        addresses = ordinals(len(bound.devices)) if isolated else [bound.device.address]
        context.resources()[resource] = ResourceInformation(resource, addresses)
