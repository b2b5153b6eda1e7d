"""What write_resumable costs: python benchmarks/resuming.py resnet50 | wide | start

`resnet50` and `wide` time one job as a plain Parquet write and as a resumable one, in turn. The
first is held back by its model, and the second gives over 50 MB of results a second.
`start` times a resume until its model gets a row, and measures the driver's memory.
"""

import argparse
import resource
import shutil
import statistics
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
from bench import Bench, sampling

import spark_gpu_bind as sgb

FINISHED = (1_000_000, 3_000_000, 10_000_000)


def resnet50(device):
    import torch
    import torchvision

    net = torchvision.models.resnet50().eval().to(device).half()
    image = torch.randn(3, 224, 224, device=device).half()
    return lambda x: net(image * x.half()[:, None, None, None]).float().nan_to_num()[:, :256]


def wide(device):
    import torch

    weights = torch.randn(4096, 4096, device=device) / 64

    def model(x):
        values = x[:, None] * weights[0]
        for _ in range(8):
            values = (values @ weights).tanh()
        return values[:, :128]

    return model


def against_a_plain_write(spark, options, folder):
    load = {"resnet50": resnet50, "wide": wide}[options.section]
    size = {"resnet50": 256, "wide": 2048}[options.section]
    score = sgb.predict_udf(
        load, "array<float>", "torch", batch_size=size, device=options.device, shared=True
    )

    def function(rows):
        return score.with_column(rows, "embedding", "x", error_col="error")

    def plain(rows, out):
        function(rows).write.parquet(out)

    def resumable(rows, out):
        seconds = options.commit_seconds
        sgb.write_resumable(rows, function, out, key="id", commit_seconds=seconds, progress=False)

    def table(count):
        rows = spark.range(0, count, 1, options.slots).selectExpr(
            "sha(string(id)) id", "float(rand(0)) x"
        )
        rows.write.parquet(path := str(folder / uuid.uuid4().hex))
        return spark.read.parquet(path), count

    def timed(write, rows, count):
        start = time.perf_counter()
        write(rows, out := str(folder / "out"))
        seconds, stored = time.perf_counter() - start, spark.read.parquet(out)
        assert stored.count() == stored.select("id").distinct().count() == count
        sizes = [file.stat().st_size >> 20 for file in Path(out).glob("*.parquet")]
        files = f"{sum(sizes)} MiB in {len(sizes)} files"
        print(f"{write.__name__}: {count:,} rows, {seconds:.2f} s, {files}", flush=True)
        shutil.rmtree(out)
        return seconds

    small, whole = table(max(options.rows // 20, 1)), table(options.rows)
    for write in plain, resumable:  # to load the model, and warm the JVM
        timed(write, *small)
    times = {plain: [], resumable: []}
    for write in plain, resumable, resumable, plain:
        times[write].append(timed(write, *whole))
    print(
        f"resumable: {statistics.mean(times[resumable]) / statistics.mean(times[plain]) - 1:+.1%}"
    )


def start_of_a_resume(spark, options, folder):
    arrival, runtime = folder / "arrival", spark._jvm.java.lang.Runtime.getRuntime()

    def model(ids):
        if not arrival.exists():
            arrival.write_text(str(time.time()))
        return np.zeros(len(ids))

    score = sgb.predict_udf(lambda _: model, "double", "numpy", device="cpu")

    def write(count, out):
        arrival.unlink(missing_ok=True)
        rows, start = spark.read.parquet(source).where(f"n < {count}"), time.time()
        summary = sgb.write_resumable(
            rows, lambda todo: todo.withColumn("y", score("n")), out, key="id", progress=False
        )
        return summary, float(arrival.read_text()) - start

    def resumed(finished, missing):
        shutil.copytree(folder / "finished", out := folder / "out")
        summary, seconds = write(finished + missing, out)
        assert (summary.skipped, summary.written) == (finished, missing)
        shutil.rmtree(out)
        return seconds

    def note_heap():
        runtime.gc()
        heaps.append(runtime.totalMemory() - runtime.freeMemory() >> 20)
        time.sleep(0.3)

    keys = spark.range(0, 2 * options.rows, 1, 2 * options.slots)
    keys.selectExpr("id n", "sha(string(id)) id").write.parquet(source := str(folder / "source"))
    for number, finished in enumerate(n * options.rows // FINISHED[-1] for n in FINISHED):
        write(finished, folder / "finished")
        for missing in 1000, finished:
            if number == 0:
                resumed(finished, missing)  # to warm the JVM
            seconds, heaps = resumed(finished, missing), []
            with sampling(note_heap):  # in a run of its own, which the collections slow down
                resumed(finished, missing)
            python = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(
                f"{finished:,} finished, {missing:,} missing: first row after {seconds:.1f} s; "
                f"the driver's live heap peaks at {max(heaps)} MiB, its Python at {python} MiB",
                flush=True,
            )


if __name__ == "__main__":
    rows = {"resnet50": 400_000, "wide": 8_000_000, "start": FINISHED[-1]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=rows)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--commit-seconds", type=float, default=10)
    options = parser.parse_args()
    options.rows = options.rows or rows[options.section]
    section = start_of_a_resume if options.section == "start" else against_a_plain_write
    conf = {"spark.sql.shuffle.partitions": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        Bench(options, None).cluster(options.slots, conf) as spark,
    ):
        section(spark, options, Path(folder))
