"""Score JPEGs or short texts with each engine, in a fresh process, and compare the results.

`whole` and `fractions` are predict_udf with prepare and shared=True, where a task holds all of the
GPU or one core's share of it. `preparing` and `model` are the two limits. `daft` prepares in
threads, and `daft_processes` in processes.
"""

import argparse
import functools
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import model_work
from alone import in_own_process
from bench import python_mib, sampling
from model_engines import ENGINES, Setup

# These need no time to get up to speed, and the last would take minutes. All files are alike.
SHARE_OF_FILES = {"preparing": 1 / 2, "model": 1 / 2, "predict_batch_udf": 1 / 16}


def measure(engine, setup, repeats, memory):
    used, host, seconds = [0], [0], []

    def look():
        if memory:
            host.append(python_mib())
        if setup.device == "cuda":
            import pynvml

            pynvml.nvmlInit()
            used.append(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used)

    with sampling(look):
        for job in ENGINES[engine](setup):
            for _ in range(1 + repeats):
                start = time.perf_counter()
                total = job()
                seconds.append(time.perf_counter() - start)
    times = {"cold": seconds[0], "warm": statistics.median(seconds[1:])}
    return times | {"total": total, "gpu": max(used), "host": max(host)}


def on_share_of_files(setup, share):
    files = sorted(Path(setup.folder).iterdir())
    kept = files[: math.ceil(len(files) * share)]
    folder = tempfile.mkdtemp(dir=Path(setup.folder).parent)
    for file in kept:
        Path(folder, file.name).hardlink_to(file)
    return setup._replace(folder=folder, rows=setup.rows // len(files) * len(kept))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=[*model_work.NETWORKS, "text"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rows", type=int, help="by default 32,768 images or 1,048,576 texts")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--repeats", type=int, default=2, help="warm runs after the cold one")
    parser.add_argument("--memory", action="store_true", help="show host memory, and no speed")
    parser.add_argument("--seconds", type=int, default=1800, help="the most for one engine")
    options, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    batch, rows = (2048, 1 << 20) if options.work == "text" else (128, 1 << 15)
    rows, totals, failed = (options.rows or rows) // (4 * cores) * 4 * cores, {}, []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "rows")).mkdir()
        model_work.write_rows(options.work, folder, rows, 4 * cores)
        all_files = Setup(options.work, str(folder), rows, batch, cores, options.device)
        for engine in options.engines:
            setup = on_share_of_files(all_files, SHARE_OF_FILES.get(engine, 1))
            work = functools.partial(measure, engine, setup, options.repeats, options.memory)
            if not (seen := in_own_process(work, options.seconds)):
                failed.append(engine)
                continue
            cold, warm = setup.rows / seen["cold"], setup.rows / seen["warm"]
            speeds = f"cold {cold:8,.0f}   warm {warm:8,.0f} rows/s"
            # Reading each process's memory slows the job.
            figures = f"host {seen['host']:,} MiB" if options.memory else speeds
            print(f"{engine:18} {figures}   GPU {seen['gpu'] / 2**30:.1f} GiB", flush=True)
            if seen["total"] is not None:
                totals[engine] = seen["total"] / setup.rows
    if not all(math.isclose(each, min(totals.values()), rel_tol=1e-3) for each in totals.values()):
        raise SystemExit(f"The results differ: {totals}")
    if totals:
        print(f"Results agree within 0.1%: {', '.join(totals)}")
    if failed:
        raise SystemExit(f"These engines failed, as printed above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
