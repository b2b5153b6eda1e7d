"""The sampler's hold on NVML. A figure that cannot be had is None, and never an error."""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

import pynvml

from spark_gpu_bind.devices import nvml, probe
from spark_gpu_bind.executor.failed_gpus import Failure
from spark_gpu_bind.executor.sampling.records import Memory, Sample

T = TypeVar("T")


class Cards:
    def __init__(self) -> None:
        self._handles: dict[str, nvml.Handle] = {}
        self._parents: dict[str, nvml.Handle] = {}  # a MIG instance is as healthy as its card
        self._lost_at_start: dict[int, str] = {}
        with contextlib.suppress(pynvml.NVMLError):
            nvml.start()
            handles, unusable = probe.nvml_devices()
            cards = {gpu.index: each for gpu, each in handles.items() if not gpu.is_mig_instance}
            self._handles = {gpu.uuid: handle for gpu, handle in handles.items()}
            self._parents = {gpu.uuid: cards[gpu.index] for gpu in handles}
            self._lost_at_start = {card.index: card.reason for card in unusable if not card.fenced}

    def sample(self, uuid: str) -> Sample:
        used, _ = self._read(nvml.memory, uuid) or (None, None)
        return Sample(round(time.time(), 3), self._read(nvml.utilization, uuid), used)

    def memory(self, uuid: str) -> Memory | None:
        found = self._read(nvml.memory, uuid)
        return Memory(*found, self._read(nvml.holders, uuid)) if found else None

    def failure(self, uuid: str, index: int, health_check: bool) -> Failure | None:
        if uuid not in self._parents:
            reason = self._lost_at_start.get(index)
            return Failure(f"NVML says {reason!r}", lost=True) if reason else None
        try:
            nvml.memory(self._parents[uuid])
            cause = nvml.fault(self._parents[uuid]) if health_check else ""
        except pynvml.NVMLError as error:
            return Failure(f"NVML says {str(error)!r}", lost=True)
        return Failure(cause, lost=False) if cause else None

    def _read(self, query: Callable[[nvml.Handle], T], uuid: str) -> T | None:
        with contextlib.suppress(pynvml.NVMLError):
            return query(self._handles[uuid]) if uuid in self._handles else None
        return None
