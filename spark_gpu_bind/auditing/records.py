"""What executors tell the driver, and what the report holds."""

from dataclasses import dataclass, field
from typing import Literal

from spark_gpu_bind.executor.sampling.records import Sample, StageUsage
from spark_gpu_bind.executor.timeline import TaskRecord

Role = Literal[
    "worker",
    "worker's child",
    "shared model",
    "unbound worker",
    "executor JVM",
    "driver",
    "MPS server",
    "other",
    "unknown",
]


@dataclass(frozen=True)
class Holder:
    """A process that has a context on a GPU.

    Attributes:
        pid: Its process id, as NVML reports it.
        role: What it is to this application, such as "worker", "driver" or "other".
        memory: The bytes that it holds, or None if NVML cannot tell.
        assigned: The UUIDs of the GPUs that its tasks were given, or None if it is no worker.
        stray: Whether it should not be on this GPU, or None if that cannot be told.
    """

    pid: int
    role: Role
    memory: int | None
    assigned: list[str] | None
    stray: bool | None


@dataclass(frozen=True)
class GpuReport:
    """One GPU of an executor's host.

    Attributes:
        index: Its number in nvidia-smi.
        uuid: Its UUID.
        name: Its model.
        owned: Whether this executor's tasks are given it.
        holders: The processes on it, or None if NVML cannot list them.
        memory: Its memory in bytes, or 0 if NVML does not tell.
        samples: Its utilisation and memory since the executor first used it, oldest first.
    """

    index: int
    uuid: str
    name: str
    owned: bool
    holders: list[Holder] | None
    memory: int = 0
    samples: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class ExecutorReport:
    """One executor.

    Attributes:
        executor: Spark's id for it.
        host: Its host's name.
        hook: Whether the hook binds its tasks.
        gpus: Every GPU of its host.
        tasks: Its latest bound tasks.
        stages: What its latest stages did with each GPU. It is empty without the hook.
    """

    executor: str
    host: str
    hook: bool
    gpus: list[GpuReport]
    tasks: list[TaskRecord]
    stages: list[StageUsage] = field(default_factory=list)


@dataclass
class Sighting:
    """All that one executor sees. Only the driver can tell its own processes, and which stray."""

    report: ExecutorReport
    pid_space: str
    jvm: int
    jvm_masked: bool
    error: str = ""
    lost_cards: list[str] = field(default_factory=list)  # a sentence for each
    lineages: dict[int, list[int]] = field(default_factory=dict)  # a holder, then its ancestors
