"""Print the GPUs inside this process's mask, as Spark's discovery script must."""

import json

from spark_gpu_bind import settings
from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import MASK, inherited_mask
from spark_gpu_bind.errors import GpuBindError, NoGpuError


def main(uuid: bool, name: str | None) -> int:
    options, mask = settings.load(), inherited_mask()
    addresses = Resolver(read_inventory(mask), mask, options.addresses).addresses(uuid)
    if not addresses:
        cause = "This host has no GPU" if mask is None else f"{MASK}={mask!r} shows no GPU"
        raise NoGpuError(f"{cause}. `spark-gpu-bind doctor` tells more.")
    print(json.dumps({"name": name or options.resource, "addresses": addresses}))
    return 0


def script() -> int:
    """spark-gpu-bind-discover: Spark gives a discovery script no arguments."""
    try:
        return main(uuid=False, name=None)
    except GpuBindError as error:
        raise SystemExit(f"spark-gpu-bind-discover: {error}") from None
