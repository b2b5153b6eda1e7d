"""CUDA_VISIBLE_DEVICES, read as the driver reads it."""

import os
import re
from collections.abc import Mapping

from spark_gpu_bind.devices.gpu import Gpu, Inventory
from spark_gpu_bind.errors import AddressError, NoGpuError

MASK = "CUDA_VISIBLE_DEVICES"
ORDER, PCI_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
# Set where this package empties the mask, so that executors started from there can undo it.
HIDDEN_MASK = "_SPARK_GPU_BIND_HIDDEN_MASK"
# The mask of an executor's JVM that was masked at launch. Its addresses are positions in it.
JVM_MASK = "_SPARK_GPU_BIND_JVM_MASK"
_UNSET = "unset"
_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def inherited_mask(environ: Mapping[str, str] | None = None) -> str | None:
    """The mask that this process was given by its platform, seen through the driver guard."""
    environ = os.environ if environ is None else environ
    mask = environ.get(MASK)
    if mask == "" and HIDDEN_MASK in environ:
        return None if environ[HIDDEN_MASK] == _UNSET else environ[HIDDEN_MASK]
    return mask


def mask_at_launch() -> str | None:
    """As `inherited_mask`, but whatever earlier tasks in this worker have written."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(item).partition("=") for item in file.read().split(b"\0"))
        environ = {name: value for name, _, value in pairs}
    if JVM_MASK in environ:  # Spark gives workers spark.executorEnv's own mask again
        return None if environ[JVM_MASK] == _UNSET else environ[JVM_MASK]
    return inherited_mask(environ)


def is_guarded() -> bool:
    return os.environ.get(MASK) == "" and HIDDEN_MASK in os.environ


def hiding_variables() -> dict[str, str]:
    """Variables that hide every GPU and remember the inherited mask."""
    mask = inherited_mask()
    return {HIDDEN_MASK: _UNSET if mask is None else mask, MASK: ""}


def is_id(text: str) -> bool:
    return text.upper().startswith(("GPU-", "MIG-"))


def is_bare_uuid(text: str) -> bool:
    """A UUID as PyTorch prints it. CUDA reads its first digits as a number."""
    return bool(_BARE_UUID.fullmatch(text))


def matching_ids(text: str, inventory: Inventory) -> list[Gpu]:
    """The GPUs that a UUID, a UUID prefix or a MIG id could mean."""
    wanted = text.lower()
    if len(wanted) <= len("GPU-"):
        return []
    return [
        gpu
        for gpu in inventory.gpus
        if gpu.uuid.lower().startswith(wanted) or gpu.mig_path.lower() == wanted
    ]


def _counted(entry: str, inventory: Inventory) -> list[Gpu]:
    digits = re.match(r"\+?([0-9]{1,9})", entry)
    if not digits:
        return []
    position = int(digits[1])
    if cause := inventory.why_shifted(position):
        raise AddressError(
            f"The number {position} in {MASK} cannot be trusted. {cause} Reset the failed card, or "
            "name the GPUs in the mask by UUID."
        )
    if inventory.cuda_order:
        uuids = inventory.cuda_order[position : position + 1]
        return [card for card in inventory.cards if card.uuid in uuids]
    return inventory.cards[position : position + 1]


def masked_gpus(mask: str | None, inventory: Inventory) -> list[Gpu]:
    """The cards and instances that the mask names, in its order."""
    if mask is None:
        return inventory.cards
    entries = [entry.strip() for entry in mask.split(",")]
    find = matching_ids if is_id(entries[0]) else _counted
    found: list[Gpu] = []
    for entry in entries:
        if is_bare_uuid(entry):
            raise AddressError(
                f"{MASK}={mask!r} has a UUID without its prefix, which CUDA reads as another GPU "
                f"or as none. Write GPU-{entry}, or MIG-{entry} for an instance."
            )
        matches = find(entry, inventory)
        if len(matches) != 1:
            break  # the driver stops at the first invalid entry
        if matches[0] in found:
            raise AddressError(
                f"{MASK}={mask!r} names {matches[0]} twice, which CUDA refuses. Name it once."
            )
        found += matches
    return found


def usable_gpus(mask: str | None, inventory: Inventory) -> list[Gpu]:
    """What a process under the mask can be bound to: a MIG card stands for its instances."""
    return [
        usable
        for gpu in masked_gpus(mask, inventory)
        for usable in (inventory.instances(gpu) if gpu.mig_enabled else [gpu])
    ]


def healthy_gpus(mask: str | None, inventory: Inventory) -> list[Gpu]:
    return [gpu for gpu in usable_gpus(mask, inventory) if not gpu.fault]


def require_usable_gpus(mask: str | None, inventory: Inventory) -> list[Gpu]:
    """The healthy ones."""
    if gpus := healthy_gpus(mask, inventory):
        return gpus
    none = "no healthy GPU" if usable_gpus(mask, inventory) else "no GPU"
    cause = f"This host has {none}" if mask is None else f"{MASK}={mask!r} shows {none}"
    failed = "".join(f" {failure}" for failure in inventory.failures)
    raise NoGpuError(f"{cause}.{failed} `spark-gpu-bind doctor` tells more.")
