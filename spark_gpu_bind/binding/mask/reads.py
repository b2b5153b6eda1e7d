"""What DeepSpeed, SGLang and vLLM are told when they read a bound process's environment.

They call int() on the mask's entries, to ask NVML about their card. A mask of numbers would suit
them, but CUDA renumbers its cards when one fails, and NVML counts those that a cgroup hides. So
the mask keeps its UUIDs, and these libraries get it as text whose int() is NVML's index. Other code
gets plain text, because some, such as PyTorch, asks whether `type(entry) is str`.
"""

import functools
import inspect
from typing import SupportsIndex

from spark_gpu_bind.binding.mask.writes import WriteFilter
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.masks import MASK, is_id

VLLM_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
VARIABLES = (MASK, VLLM_START_METHOD)
_WANT_INDICES = ("deepspeed", "sglang", "vllm")
_ONLY_PASS_IT_ON = ("os", "collections", "_collections_abc", "spark_gpu_bind")


def answer(name: str, stored: str | None, writes: WriteFilter) -> str | None:
    """The value of one of VARIABLES for the code that is reading it. None means unset."""
    reader = _reading_package()
    if name == MASK and stored and writes.rule.indices and reader in _WANT_INDICES:
        return _Uuids(stored, writes)
    # vLLM forks its engine unless PyTorch has started CUDA, and does not ask the driver.
    if name == VLLM_START_METHOD and reader == "vllm" and libcuda.started():
        return "spawn"
    return stored


def _reading_package() -> str:
    frame = inspect.currentframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _ONLY_PASS_IT_ON:
            return package
        frame = frame.f_back
    return ""


@functools.cache
def _hosts_indices() -> dict[str, int]:
    from spark_gpu_bind.devices.inventory import read_inventory  # a child's start need not load it

    return {card.uuid: card.index for card in read_inventory().cards}


class _Uuids(str):
    """A mask, or one of its entries."""

    _writes: WriteFilter

    def __new__(cls, text: str, writes: WriteFilter) -> "_Uuids":
        uuids = super().__new__(cls, text)
        uuids._writes = writes
        return uuids

    def __int__(self) -> int:
        if self.startswith("MIG-"):  # its parent's index would give the whole card's memory
            raise ValueError(
                f"{self} is a MIG instance, which has no NVML index. Use a version of this "
                f"library that reads UUIDs in {MASK}, or give the task a whole GPU."
            )
        index = self._writes.rule.indices.get(self)
        if index is None and is_id(self):  # in select mode, the mask has other tasks' cards too
            index = _hosts_indices().get(self)
        if index is None:
            return int(str(self))
        self._writes.gave_indices = True
        return index

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return [_Uuids(part, self._writes) for part in super().split(sep, maxsplit)]

    def strip(self, chars: str | None = None) -> str:
        return _Uuids(super().strip(chars), self._writes)

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)
