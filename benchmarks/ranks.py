"""What the fixed order of `run` costs: the time until a rank has its first batch on the device."""

import time

import boosting
import tensors

import spark_gpu_bind as sgb

TABLES = {
    "numbers": lambda bench: boosting.table(bench, bench.options.rows),
    "tensors": tensors.images,
}


def first_batch(bench):
    library = "cupy" if bench.on_gpu else "numpy"

    def work(ctx):
        next(iter(ctx.batches(32, library)))
        return ctx.rows

    def rows(frame, balance):
        options = {"device": bench.options.device, "balance": balance, "progress": False}
        return sgb.run(work, frame, **options)[0]

    def epoch(ctx):
        start = time.perf_counter()
        for _ in ctx.batches(4096 if ctx.rows > 10**5 else 128, library, shuffle=True):
            pass
        return time.perf_counter() - start

    for table, make in TABLES.items():
        frame = make(bench)
        names = [f"run, {table}: {order}" for order in ("sorted by contents", "balance=False")]
        for name, balance in zip(names, (True, False), strict=True):
            with boosting.printing_stages(bench.spark):
                bench.time(name, lambda frame=frame, balance=balance: rows(frame, balance))
        seconds = sgb.run(epoch, frame, device=bench.options.device, balance=False, progress=False)
        print(f"run, {table}: one shuffled epoch without a model takes {seconds[0]:.1f} s")
        bench.agree({name: bench.answers.get(name) for name in names}, 0)
        bench.compare(*names)
