"""Time spark_gpu_bind, its peers and Spark's floor side by side, and check that they agree.

python benchmarks/run.py                                  # the published workload, on one GPU
python benchmarks/run.py --device cpu --rows 200000 --trees 100 --slots 2 joined
"""

import argparse
import tempfile
from pathlib import Path

import boosting
import ranks
import tasks
import tensors
from bench import Bench

SECTIONS = {
    **{source: boosting.fit_and_predict(source) for source in boosting.SOURCES},
    "packing": boosting.packing,
    "tuning": boosting.tuning,
    "tensors": tensors.predict,
    "ranks": ranks.first_batch,
    "failures": tasks.failures,
    "memory": boosting.memory,
    "tasks": tasks.overhead,
    "handoff": tasks.handoff,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rows", type=int, default=16_000_000)
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3, help="warm runs, after one cold run")
    parser.add_argument("--fit-repeats", type=int, default=1, help="the same, for our fits")
    parser.add_argument(
        "--slow-repeats", type=int, default=1, help="the same, for fits of a minute"
    )
    parser.add_argument("--skip", default="", help="leave out runs whose name matches this pattern")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as folder, Bench(options, Path(folder)) as bench:
        for name in options.sections or SECTIONS:
            SECTIONS[name](bench)
        bench.conclude()


if __name__ == "__main__":
    main()
