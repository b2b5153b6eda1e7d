"""Which of its host's GPUs are an executor's: those assigned, those in its pod, or a lease."""

import json
import os
import random
import subprocess
import time

from spark_gpu_bind.binding import leases
from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.devices.gpu import Gpu, admits_one_process
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import inherited_mask, require_usable_gpus, usable_gpus
from spark_gpu_bind.devices.rapids_pool import SHARING_VARIABLE, exclusive_refusal
from spark_gpu_bind.errors import AddressError, GpuBusyError, NoGpuError, SettingError
from spark_gpu_bind.jvm.executor_command import ExecutorCommand
from spark_gpu_bind.settings import Settings

_DISCOVERY_SECONDS = 180


def executor_gpus(command: ExecutorCommand, resource: str, options: Settings) -> list[Gpu]:
    """The executor's GPUs, in the order of their new addresses. Leases last for life.

    Raises:
        GpuBindError: It is not certain which GPUs are this executor's.
    """
    if command.manager == "standalone":
        gpus = _resolved(command.allocated().get(resource, []), options)
    elif not command.has_default_profile and (own := _of_profile(command, resource)) is not None:
        gpus = own
    elif amount := command.amounts().get(resource):
        offered = _discovered(command.requests().get(f"{resource}.discoveryScript"), options)
        if len(offered) < amount:
            raise NoGpuError(
                f"The executor asks for {amount} GPUs, and discovery finds {len(offered)}. Lower "
                f"spark.executor.resource.{resource}.amount, or run on hosts that have enough."
            )
        if command.manager == "kubernetes" and len(offered) > amount:
            raise AddressError(
                f"The pod asked for {amount} GPUs and sees {len(offered)}, so nothing says which "
                "are its own. Use NVIDIA's device plugin, and do not run the pod privileged."
            )
        gpus = _leased(offered, amount, options) if command.manager == "yarn" else offered
    else:
        gpus = []
    if len(gpus) > 1 and any(gpu.is_mig_instance for gpu in gpus):
        raise AddressError(
            f"The executor was given {len(gpus)} GPUs, but its JVM can use only one MIG instance. "
            f"Set spark.executor.resource.{resource}.amount to 1."
        )
    if SHARING_VARIABLE in os.environ and gpus and admits_one_process(gpus[0]):
        raise SettingError(exclusive_refusal(gpus[0]))
    return gpus


def _resolved(addresses: list[str], options: Settings) -> list[Gpu]:
    if not addresses:
        return []
    return Resolver.of_this_process(options.addresses).resolve_distinct(addresses)


def _of_profile(command: ExecutorCommand, resource: str) -> list[Gpu] | None:
    """Spark tells an executor its profile's amounts only after the JVM has started.

    None if its container does not tell either. It then leases the default amount, which is right
    for a profile that changes only tasks' requests. plugin/Refusals.java reports any other.
    """
    try:
        inventory = read_inventory(mask := inherited_mask())
    except NoGpuError:
        return []  # a container without GPUs; Spark itself refuses one that should have some
    gpus = usable_gpus(mask, inventory)
    if command.manager != "yarn" or not gpus or any(card.fenced for card in inventory.unusable):
        return gpus
    if not command.amounts().get(resource):
        raise SettingError(
            "Unless YARN isolates GPUs, a masked executor gets those of the default resource "
            f"profile, which has none. Set spark.executor.resource.{resource}.amount, or leave "
            "the JVMs unmasked, with jvm=False or `spark-gpu-bind conf yarn --no-jvm`."
        )
    return None


def _discovered(script: str | None, options: Settings) -> list[Gpu]:
    if not script:
        return require_usable_gpus(mask := inherited_mask(), read_inventory(mask))
    remedy = f"Correct the discovery script {script}, or ship it to the executors."
    try:
        done = subprocess.run(
            [script], capture_output=True, text=True, errors="replace", timeout=_DISCOVERY_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SettingError(f"GPU discovery did not run ({error}). {remedy}") from None
    if done.returncode:
        raise NoGpuError(f"GPU discovery failed: {done.stderr.strip()[-1000:]} {remedy}")
    try:
        addresses = [str(address) for address in json.loads(done.stdout)["addresses"]]
    except (ValueError, LookupError, TypeError):
        raise SettingError(f"GPU discovery printed {done.stdout[:200]!r}. {remedy}") from None
    return _resolved(addresses, options)


def _leased(offered: list[Gpu], amount: int, options: Settings) -> list[Gpu]:
    """All or none, so that two executors never wait for each other's half."""
    deadline = time.monotonic() + options.wait_seconds
    while True:
        held: list[leases.Lease] = []
        while lease := leases.try_lease(offered, options.lease_dir, alone=True):
            held.append(lease)
            if len(held) == amount:
                for lease in held:
                    os.set_inheritable(lease.descriptor, True)  # the JVM holds it from here on
                return [lease.gpu for lease in held]
        for lease in held:
            lease.close()
        if time.monotonic() > deadline:
            raise GpuBusyError(
                f"The executor needs {amount} of this host's {len(offered)} GPUs, and others held "
                f"too many for {options.wait_seconds:g} s. Let YARN schedule GPUs (yarn.io/gpu), "
                "or make executors so large that a host fits no more than it has GPUs for."
            )
        time.sleep(random.uniform(0.05, 0.25))
