"""Run the soak test and print its figures. Exits with 1 if a requirement is broken."""

import json
from dataclasses import asdict

from spark_gpu_bind import settings
from spark_gpu_bind.testing.soak import soak


def main(tasks: int, seed: int) -> int:
    outcome = soak(settings.count("--tasks", tasks), seed)
    print(json.dumps(asdict(outcome)))
    return 1 if outcome.violations else 0
