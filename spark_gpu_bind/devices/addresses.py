"""From Spark's GPU addresses to GPUs. docs/how-it-works.md states the rule."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from spark_gpu_bind.devices.gpu import Gpu, Inventory
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import (
    MASK,
    healthy_gpus,
    inherited_mask,
    is_id,
    masked_gpus,
    matching_ids,
    usable_gpus,
)
from spark_gpu_bind.errors import AddressError
from spark_gpu_bind.settings import AddressReading

_USE_DISCOVER = "Correct the discovery script, or let it run `spark-gpu-bind discover`."


@dataclass(frozen=True)
class Resolver:
    inventory: Inventory
    mask: str | None
    reading: AddressReading = "auto"

    @classmethod
    def of_this_process(cls, reading: AddressReading = "auto") -> "Resolver":
        return cls(read_inventory(mask := inherited_mask()), mask, reading)

    def resolve_distinct(self, addresses: Sequence[str]) -> list[Gpu]:
        gpus = [self.resolve(address) for address in addresses]
        for position, gpu in enumerate(gpus):
            if (first := gpus.index(gpu)) != position:
                raise same_gpu_error(addresses[first], addresses[position], gpu)
        return gpus

    def resolve_all(self, addresses: Sequence[str]) -> list[Gpu]:
        """The GPUs of one task."""
        gpus = self.resolve_distinct(addresses)
        if len(gpus) > 1 and any(gpu.is_mig_instance for gpu in gpus):
            raise AddressError(
                f"The task was given {list(addresses)}, but a process can use only one MIG "
                "instance. Set the task's GPU amount to 1."
            )
        return gpus

    def resolve(self, address: str) -> Gpu:
        text = address.strip()
        if is_id(text):
            return self._bindable(self._by_id(text))
        if re.fullmatch(r"[0-9]{1,9}", text):
            return self._bindable(self._by_number(int(text)))
        problem = "is not an index, a GPU-<uuid> or a MIG id" if text else "is empty"
        raise AddressError(f"The GPU address {address[:80]!r} {problem}. {_USE_DISCOVER}")

    def addresses(self, as_uuids: bool = False) -> list[str]:
        """What a discovery script should print: indices where they are unmistakable."""
        gpus = healthy_gpus(self.mask, self.inventory)
        indices = [str(gpu.index) for gpu in gpus]
        try:
            plain = [self.resolve(index) for index in indices] == gpus
        except AddressError:
            plain = False
        if as_uuids or not plain or any(gpu.is_mig_instance for gpu in gpus):
            return [gpu.uuid for gpu in gpus]
        return indices

    def _by_id(self, text: str) -> Gpu:
        matches = matching_ids(text, self.inventory)
        if len(matches) > 1:
            names = ", ".join(map(str, matches))
            raise AddressError(f"The GPU address {text!r} fits {names}. Give the whole UUID.")
        inside = masked_gpus(self.mask, self.inventory) + usable_gpus(self.mask, self.inventory)
        if not matches or matches[0] not in inside:
            raise self._no_such_gpu(text)
        return matches[0]

    def _by_number(self, number: int) -> Gpu:
        masked = masked_gpus(self.mask, self.inventory)
        if cause := self._why_untrusted(number):
            raise AddressError(
                f"The GPU address {number} cannot be trusted. {cause} Reset the failed card and "
                "restart the executor, or discover UUIDs with `spark-gpu-bind discover --uuid`."
            )
        by_index = next((g for g in masked if g.index == number and not g.is_mig_instance), None)
        by_position = masked[number] if number < len(masked) else None
        if self.reading == "position":
            by_index = None
        elif self.reading == "index" or self.mask is None:
            by_position = None
        if by_index and by_position and by_index != by_position:
            raise AddressError(
                f"The GPU address {number} is ambiguous under {MASK}={self.mask!r}: as an "
                f"nvidia-smi index it is {by_index}, and as a position in the mask it is "
                f"{by_position}. Set spark.executorEnv.SPARK_GPU_BIND_ADDRESSES to 'index' or "
                "'position', or discover UUIDs with `spark-gpu-bind discover --uuid`."
            )
        if gpu := by_index or by_position:
            return gpu
        raise self._no_such_gpu(str(number))

    def _why_untrusted(self, number: int) -> str:
        if self.reading == "position":  # a mask's own numbers are checked when it is read
            return self.inventory.why_shifted(number) if self.mask is None else ""
        return self.inventory.why_shifted(number) if self.inventory.nvml_failure else ""

    def _bindable(self, gpu: Gpu) -> Gpu:
        if not gpu.mig_enabled:
            return gpu
        instances = self.inventory.instances(gpu)
        if len(instances) != 1:
            raise AddressError(
                f"{gpu} is split into {len(instances)} MIG instances, so an address must be a "
                f"MIG id. {_USE_DISCOVER}"
            )
        return instances[0]

    def _no_such_gpu(self, address: str) -> AddressError:
        visible = ", ".join(map(str, masked_gpus(self.mask, self.inventory))) or "no GPU"
        where = "This host has" if self.mask is None else f"{MASK}={self.mask!r} shows"
        unusable = "".join(f" {card}" for card in self.inventory.unusable)
        remedy = "Reset the failed card, or restart the worker so that it discovers the others."
        return AddressError(
            f"There is no such GPU as address {address[:80]!r}. {where} {visible}.{unusable} "
            f"{remedy if self.inventory.lost else _USE_DISCOVER}"
        )


def same_gpu_error(first: str, second: str, gpu: Gpu) -> AddressError:
    return AddressError(
        f"The addresses {first!r} and {second!r} of one executor both mean {gpu}, so Spark would "
        f"hand out one GPU as two. {_USE_DISCOVER} To share a GPU, give tasks a fractional amount."
    )
