"""Score photos, texts or recordings with each engine, in a fresh process, and compare them.

`fractions` and `whole` are this package, where a task holds one core's share of the GPU or all of
it. `model` is the model alone. docs/benchmarks.md describes the works and the other engines.
"""

import argparse
import math
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from alone import in_own_process
from model_engines import ENGINES, OURS, rate_of_model_alone
from model_setup import Setup
from model_timing import first_and_warm, host_memory
from model_works import TINY_WORKS, WORKS, write_file

USUAL = ["model", "fractions", "ray", "daft", "daft_processes", "ray_gpu_decode", "daft_gpu_decode"]
# Of the spread between rows. Results in the wrong rows would differ by 140%.
TOLERANCE = 0.1


def measure(name, options, scratch):
    """Returns what went wrong."""
    work = (TINY_WORKS if options.device == "cpu" else WORKS)[name]
    work = work._replace(batch=options.batch or work.batch)
    write_file(work, file := Path(scratch, "rows.parquet"))
    row_bytes = file.stat().st_size // work.file_rows
    print(f"{name}: {row_bytes:,} bytes a row, {options.cores} cores", flush=True)
    conf = dict(setting.split("=", 1) for setting in options.conf)
    setup = Setup(work, str(file), options.cores, options.device, options.copies, conf)
    seen, faults = {}, []
    for engine in options.engines:
        if engine == "model":
            action = partial(rate_of_model_alone, setup)
        elif ENGINES[engine].only_for not in (None, work.kind):
            continue
        elif options.memory:
            action = partial(host_memory, engine, setup)
        else:
            action = partial(first_and_warm, engine, setup, options.job_seconds)
        setup.forget_calls()
        if not (figures := in_own_process(action, options.seconds, options.cores)):
            faults.append(f"{engine} failed on {name}.")
            print(f"  {faults[-1]}", flush=True)
            continue
        seen[engine] = figures
        if engine == "model":
            print(f"  {'the model alone':18} {figures:,.1f} rows a second", flush=True)
    if options.memory:
        return faults
    limit = seen.pop("model", None)
    print_ratios(seen, limit)
    return faults + [f"The results of {engine} differ on {name}." for engine in differing(seen)]


def print_ratios(jobs, limit):
    groups = {}
    for name in jobs:
        groups.setdefault(ENGINES[name].group, []).append(name)
    for ours in groups.pop(OURS, []):
        first, warm = jobs[ours]
        if limit:
            print(f"  {ours} reaches {warm.rate / limit:.0%} of the model alone")
        for group, names in groups.items():
            firsts, warms = zip(*(jobs[name] for name in names), strict=True)
            print(
                f"  {ours} against the fastest of the {group} ({', '.join(names)}): "
                f"warm {warm.rate / max(job.rate for job in warms):.2f}x, first to last batch "
                f"{warm.scoring_rate / max(job.scoring_rate for job in warms):.2f}x, "
                f"first job {first.rate / max(job.rate for job in firsts):.2f}x"
            )


def differing(jobs):
    """The engines whose warm results are too far from those of the first engine's first job."""
    if not jobs:
        return []
    expected, gaps = next(iter(jobs.values()))[0].results.mean(0), {}
    for name, (_, warm) in jobs.items():
        gaps[name] = math.inf
        if warm.results.shape[1:] == expected.shape:
            worst_copies = abs(warm.results - expected).max(0)
            gaps[name] = np.sqrt(np.mean(worst_copies**2)) / expected.std()
    listed = ", ".join(f"{name} {gap:.1%}" for name, gap in gaps.items())
    print(f"  results differ by {listed} (up to {TOLERANCE:.0%} passes)", flush=True)
    return [name for name, gap in gaps.items() if not gap <= TOLERANCE]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("works", nargs="+", choices=WORKS)
    add("--engines", nargs="+", choices=["model", *ENGINES], default=USUAL)
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu has tiny tables and models")
    add("--cores", type=int, default=len(os.sched_getaffinity(0)), help="for each engine")
    add("--batch", type=int, help="rows or windows for each call of the model")
    add("--copies", type=int, default=4, help="of the model, in peers that decode on the GPU")
    add("--conf", action="append", default=[], metavar="KEY=VALUE", help="a setting of Spark")
    add("--job-seconds", type=float, default=20, help="the least for a warm job")
    add("--seconds", type=int, default=150, help="the most for one engine")
    add("--memory", action="store_true", help="show host memory, and no speed")
    options, faults, start = parser.parse_args(), [], time.perf_counter()
    for name in options.works:
        with tempfile.TemporaryDirectory() as scratch:
            faults += measure(name, options, scratch)
        print(f"  {time.perf_counter() - start:.0f} s so far", flush=True)
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
