"""The doctor's checks of the driver, the GPUs, the mask, Java and Spark."""

import re
import subprocess
from collections.abc import Iterator

import pyspark

from spark_gpu_bind import settings
from spark_gpu_bind.cli.doctor.findings import ERROR, OK, WARNING, Finding, Level
from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.devices.gpu import Inventory, mps_running, on_wsl
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import MASK, inherited_mask, masked_gpus
from spark_gpu_bind.errors import AddressError, NoGpuError, SettingError
from spark_gpu_bind.spark.java import java_program
from spark_gpu_bind.spark.version import KNOWN_VERSIONS, spark_version

INSTALL_JAVA = "Install Java 17: sudo apt-get install openjdk-17-jre-headless"


def examine() -> tuple[Inventory | None, list[Finding]]:
    """The host's GPUs, or None without a driver, and the findings about the host."""
    findings, mask, options = [], inherited_mask(), settings.Settings()
    try:
        options = settings.load()
    except SettingError as error:
        findings.append(Finding(ERROR, "settings", str(error), "Correct the variable."))
    try:
        inventory = read_inventory(mask)
        findings += [*_gpus(inventory), *_addresses(Resolver(inventory, mask, options.addresses))]
    except NoGpuError as error:
        inventory = None
        remedy = "Install the NVIDIA driver, or give the container access to the GPUs."
        findings.append(Finding(ERROR, "driver", str(error), remedy))
    return inventory, [*findings, java(), _spark()]


def _gpus(inventory: Inventory) -> Iterator[Finding]:
    cuda = f"{inventory.cuda_version // 1000}.{inventory.cuda_version % 1000 // 10}"
    yield Finding(OK, "driver", f"{inventory.driver or 'unknown version'}, for CUDA up to {cuda}")
    if inventory.source != "nvml":
        remedy = "Binding works; audit will say 'unknown'. Update the driver to mend it."
        yield Finding(WARNING, "NVML", "NVML does not work, so CUDA lists the GPUs.", remedy)
    if inventory.nvml_failure:
        remedy = "Check nvidia-smi, and discover with `spark-gpu-bind discover --uuid`."
        message = f"NVML failed ({inventory.nvml_failure}), so indices cannot be trusted."
        yield Finding(WARNING, "NVML", message, remedy)
    for failure in inventory.failures:
        yield Finding(WARNING, "GPU", failure, "Check nvidia-smi; the card may need a reset.")
    if not inventory.gpus:
        yield Finding(ERROR, "GPU", "The driver sees no GPU.", "Check nvidia-smi and cgroups.")
    elif all(gpu.fault for gpu in inventory.gpus):
        remedy = "Reset them, or set SPARK_GPU_BIND_HEALTH_CHECK=false to use them as they are."
        yield Finding(ERROR, "GPU", "No GPU is healthy.", remedy)
    for gpu in (gpu for gpu in inventory.gpus if not gpu.fault):
        mode = "exclusive-process" if gpu.exclusive else "default"
        yield Finding(
            OK, "MIG" if gpu.is_mig_instance else "GPU", f"{gpu}: {gpu.name}, {mode} mode"
        )
    if any(gpu.mig_enabled for gpu in inventory.gpus):
        remedy = "Give each task one instance, and train on whole GPUs."
        yield Finding(WARNING, "MIG", "MIG is on; NCCL between instances is experimental.", remedy)
    if mps_running():
        remedy = "Start the MPS daemon with every GPU that Spark hands out."
        yield Finding(WARNING, "MPS", "MPS is running, so exclusive GPUs can be shared.", remedy)
    if on_wsl():
        remedy = "Train on one GPU; set SPARK_GPU_BIND_PINNED_MEMORY=false if memory runs short."
        yield Finding(WARNING, "WSL2", "NCCL and pinned memory are limited on WSL2.", remedy)


def _addresses(resolver: Resolver) -> Iterator[Finding]:
    shown = "is not set" if resolver.mask is None else f"is {resolver.mask!r}"
    try:
        masked = masked_gpus(resolver.mask, resolver.inventory)
    except AddressError as error:
        yield Finding(ERROR, "mask", str(error), f"Correct {MASK}.")
        return
    entries = len(masked) if resolver.mask is None else len(resolver.mask.split(","))
    level: Level = ERROR if not masked else WARNING if len(masked) < entries else OK
    remedy = (
        "" if level == OK else f"CUDA stops at the first invalid entry. Correct or unset {MASK}."
    )
    yield Finding(level, "mask", f"{MASK} {shown}; visible GPUs: {len(masked)}.", remedy)
    for number in sorted({*range(len(masked)), *(gpu.index for gpu in masked)}):
        try:
            if not (gpu := resolver.resolve(str(number))).fault:
                yield Finding(OK, "address", f"{number} means {gpu}")
        except AddressError as error:
            yield Finding(
                WARNING, "address", str(error), "Discover with `spark-gpu-bind discover`."
            )


def java() -> Finding:
    """Whether the Java that Spark would start runs, and is new enough."""
    program = java_program()
    try:
        said = subprocess.run([program, "-version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        remedy = INSTALL_JAVA if program == "java" else "Correct or unset JAVA_HOME."
        return Finding(ERROR, "Java", f"{program} does not run.", remedy)
    found = re.search(r'version "(?:1\.)?(\d+)', said.stderr)
    least = 17 if spark_version() >= (4, 0) else 8
    if not found or int(found[1]) < least:
        return Finding(ERROR, "Java", f"This Spark needs Java {least} or newer.", INSTALL_JAVA)
    return Finding(OK, "Java", f"version {found[1]}")


def _spark() -> Finding:
    message = f"PySpark {pyspark.__version__}"
    if spark_version() in KNOWN_VERSIONS:
        return Finding(OK, "Spark", message)
    remedy = "Upgrade spark-gpu-bind, or set spark.python.worker.reuse=false."
    return Finding(WARNING, "Spark", f"{message} is unknown to the hook.", remedy)
