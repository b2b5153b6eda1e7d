"""List the host's GPUs without starting NVML or CUDA in the calling process."""

import json
import os
import socket
import subprocess
from dataclasses import replace

from spark_gpu_bind.devices.gpu import Inventory
from spark_gpu_bind.errors import NoGpuError
from spark_gpu_bind.processes import helper_command

PCI_ORDER = "PCI_BUS_ID"
_PROBE_SECONDS = 120  # a cold driver without persistence mode takes seconds for each card


def _ask(*question: str) -> str:
    command = helper_command("spark_gpu_bind.devices.probe", *question)
    try:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise NoGpuError(f"the driver gave no answer in {_PROBE_SECONDS} s") from None
    if answer.returncode or not answer.stdout:
        raise NoGpuError((answer.stderr.strip().splitlines() or ["the probe crashed"])[-1])
    return answer.stdout


def read_inventory(mask: str | None = None) -> Inventory:
    """Every GPU of the host. `mask` only tells whether CUDA's own order will be needed."""
    try:
        inventory = Inventory.from_json(_ask("nvml"))
    except NoGpuError as nvml_error:
        try:
            inventory = Inventory.from_json(_ask("cuda", PCI_ORDER))
        except NoGpuError as cuda_error:
            raise NoGpuError(
                f"No GPU can be listed on {socket.gethostname()}. NVML: {nvml_error}. "
                f"CUDA: {cuda_error}"
            ) from None
    mixed = len({card.name for card in inventory.cards}) > 1
    counted = (mask or "").strip()[:1].isdigit()
    if mixed and counted and os.environ.get("CUDA_DEVICE_ORDER") != PCI_ORDER:
        fastest_first = Inventory.from_json(_ask("cuda", "FASTEST_FIRST"))
        return replace(inventory, cuda_order=tuple(gpu.uuid for gpu in fastest_first.gpus))
    return inventory


def context_holders() -> dict[str, list[tuple[int, int | None]] | None]:
    """(pid, bytes) for each context, by GPU UUID. None, or no entry, where NVML cannot tell."""
    try:
        return dict(json.loads(_ask("processes")))
    except NoGpuError:
        return {}
