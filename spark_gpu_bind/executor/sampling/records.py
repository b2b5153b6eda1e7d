"""What the sampler is asked, and what it answers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from spark_gpu_bind.devices.gpu import ContextHolder


class Question(NamedTuple):
    topic: Literal["memory", "health", "usage"]
    uuids: list[str]


class Memory(NamedTuple):
    used: int
    total: int
    holders: list[ContextHolder] | None  # None where NVML cannot list them


class Sample(NamedTuple):
    """One look at a whole GPU. A figure is None where NVML does not give it.

    Attributes:
        time: Seconds since the epoch.
        utilization: The share of the time before it in which a kernel ran, from 0 to 1.
        memory: The bytes in use.
    """

    time: float
    utilization: float | None
    memory: int | None


@dataclass(frozen=True)
class StageUsage:
    """What one stage did with one GPU.

    Attributes:
        stage: Spark's id for the stage.
        uuid: The GPU.
        held_seconds: For how long at least one of the stage's tasks had the GPU.
        utilization: The whole GPU's mean utilisation in that time, from 0 to 1, but for
            `loading_seconds`. None if the time was too short to sample, or NVML does not tell.
        peak_memory: The most bytes that a sample found in use on the whole GPU, or None.
        loading_seconds: For how much of `held_seconds` a scorer's model was being loaded.
    """

    stage: int
    uuid: str
    held_seconds: float
    utilization: float | None
    peak_memory: int | None
    loading_seconds: float = 0.0


class Usage(NamedTuple):
    stages: list[StageUsage]
    samples: dict[str, list[Sample]]  # by UUID, oldest first


class Findings(NamedTuple):
    """The answer to any Question. What was not asked for is empty."""

    memories: dict[str, Memory]  # by UUID
    usage: Usage = Usage([], {})
