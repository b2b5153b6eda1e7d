"""What is known about one GPU or MIG instance, and about the host that has it."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from spark_gpu_bind import processes
from spark_gpu_bind.devices import libcuda


@dataclass(frozen=True)
class Gpu:
    index: int  # as nvidia-smi numbers it; a MIG instance has its parent's
    uuid: str
    name: str
    exclusive: bool = False
    cpus: tuple[int, ...] = ()  # NUMA-local; empty if unknown
    mig_enabled: bool = False
    mig_path: str = ""  # an instance's older id, MIG-GPU-<parent>/<gi>/<ci>
    unusable_before: int = 0  # cards of a lower index that CUDA does not count
    memory: int = 0  # bytes, or 0 if unknown
    fault: str = field(default="", compare=False)  # why it gets no work, though CUDA counts it

    @property
    def is_mig_instance(self) -> bool:
        return self.uuid.startswith("MIG-")

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.uuid})"


@dataclass(frozen=True)
class UnusableCard:
    """A card that NVML counts and cannot open. The other cards keep their indices."""

    index: int
    reason: str
    fenced: bool = False  # by a device cgroup; otherwise it has failed

    def __str__(self) -> str:
        return f"GPU {self.index} cannot be opened ({self.reason})."


class ContextHolder(NamedTuple):
    pid: int
    memory: int | None  # bytes


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...]
    source: Literal["nvml", "cuda"] = "nvml"  # CUDA lists them where NVML does not work
    driver: str = ""
    cuda_version: int = 0
    # UUIDs as an integer mask counts them; empty where that is nvidia-smi's order.
    cuda_order: tuple[str, ...] = ()
    unusable: tuple[UnusableCard, ...] = ()
    nvml_failure: str = ""  # NVML is there and broke, so CUDA's list may lack a card

    @property
    def lost(self) -> list[UnusableCard]:
        return [card for card in self.unusable if not card.fenced]

    @property
    def failures(self) -> list[str]:
        """A sentence for each card that gets no work."""
        faulty = [f"{card} is left out: {card.fault}." for card in self.cards if card.fault]
        return [*map(str, self.lost), *faulty]

    def why_shifted(self, position: int) -> str:
        """Why the card that CUDA counts at `position` may not be the one that was there before."""
        if self.nvml_failure:
            return f"NVML fails ({self.nvml_failure}), so a card may be missing from CUDA's list."
        for card in self.lost:
            if self.cuda_order or position >= sum(c.index < card.index for c in self.cards):
                return f"{card} CUDA renumbers the cards after it."
        return ""

    @property
    def cards(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if not gpu.is_mig_instance]

    def instances(self, card: Gpu) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.is_mig_instance and gpu.index == card.index]


def on_wsl() -> bool:
    return os.path.exists(os.path.join(libcuda.WSL_LIBRARY_FOLDER, libcuda.LIBRARY)) or (
        "WSL_DISTRO_NAME" in os.environ
    )


def mps_running() -> bool:
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    return os.path.exists(os.path.join(folder, "control"))


def is_mps_server(pid: int) -> bool:
    return processes.program(pid) == "nvidia-cuda-mps-server"


def admits_one_process(gpu: Gpu) -> bool:
    """Under MPS, exclusive mode restricts the server and not its clients."""
    return gpu.exclusive and not mps_running()
