"""Print the GPUs inside this process's mask, as Spark's discovery script must."""

import json
import sys

from spark_gpu_bind import settings
from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.devices.masks import require_usable_gpus
from spark_gpu_bind.errors import GpuBindError


def main(uuid: bool, name: str | None) -> int:
    """A card that has failed is left out, and named on standard error."""
    options = settings.load()
    resolver = Resolver.of_this_process(options.addresses)
    require_usable_gpus(resolver.mask, resolver.inventory)
    for failure in resolver.inventory.failures:
        print(failure, file=sys.stderr)
    print(json.dumps({"name": name or options.resource, "addresses": resolver.addresses(uuid)}))
    return 0


def script() -> int:
    """spark-gpu-bind-discover: Spark gives a discovery script no arguments."""
    try:
        return main(uuid=False, name=None)
    except GpuBindError as error:
        raise SystemExit(f"spark-gpu-bind-discover: {error}") from None
