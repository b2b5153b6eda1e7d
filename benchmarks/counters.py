"""What a scorer's counters cost: python benchmarks/counters.py [--device cpu]

First the worst case, without Spark: a model that returns its input, and small batches. 1% between
two whole runs is lost in noise, so this repeats the counting of one batch by itself, and divides
its CPU time by the real loop's.

Then whole queries, in turn with and without any counting: of one-row tasks, and of a network in
PyTorch on the first GPU, or in NumPy on the CPU.
"""

import argparse
import asyncio
import statistics
import time
import uuid
from unittest import mock

import numpy as np
import pyarrow as pa
from bench import Bench

import spark_gpu_bind as sgb
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.inference.arguments import ColumnShapes
from spark_gpu_bind.inference.calls import Caller, Calls
from spark_gpu_bind.inference.counters import MODEL, PREPARING, Counters
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.loop import Loop
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.pace import Pace
from spark_gpu_bind.inference.user_model import UserModel

ROUNDS, REPEATS, SPARKS_BATCH = 5, 20_000, 10_000
QUERY_SECONDS = 12  # for each comparison


async def later(value):
    return value


CASES = {  # the model, its pace, the rows of a batch, and of a task
    "batches of 1 row": (abs, Pace(), 1, 600),
    "batches of 32 rows": (abs, Pace(), 32, 20_000),
    "async, batches of 1 row": (later, Pace(concurrency=8), 1, 400),
    "async, each row": (later, Pace(each_row=True), 256, 10_000),
}


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def each_time(step):
    """Less the time of the repeating itself."""

    def repeat(what):
        for _ in range(REPEATS):
            what()

    return (cpu_seconds(lambda: repeat(step)) - cpu_seconds(lambda: repeat(nothing))) / REPEATS


def nothing(*_):
    pass


def loop_for_a_batch(scorer, rows):
    column, counters = pa.array(range(rows)), Counters()
    source = ([column.slice(at, SPARKS_BATCH)] for at in range(0, rows, SPARKS_BATCH))
    results = Loop(scorer, LocalRunner(scorer, False, False), counters).score(source)
    seconds = cpu_seconds(lambda: sum(map(len, results)))
    assert counters.figures[0] == rows
    return seconds / counters.figures[2]


def looks_for_a_batch(scorer, rows):
    """How often calls.py reads the clock, which depends on how the calls in flight vary."""
    with mock.patch.object(
        Calls, "_count_time", autospec=True, side_effect=Calls._count_time
    ) as spy:
        loop_for_a_batch(scorer, rows)
    return spy.call_count / -(-rows // scorer.batch_limits[0])


def counting_for_a_batch(calls_in_batch, looks):
    """All that loop.py, model.py and calls.py do for it."""
    counters, chunks = Counters(), [None]
    prepare = counters.timed(PREPARING, nothing)
    answer = counters.timed(MODEL, nothing, 2 if calls_in_batch else 1)

    def of_any_batch():
        prepare(None)
        answer(None, None)
        counters.add_batch(1, 0)
        for _ in counters.sent(chunks):
            pass

    if not calls_in_batch:
        return each_time(of_any_batch)
    calls, caller = Calls(loop := asyncio.new_event_loop(), CPU, None), Caller()
    calls._running[None] = None
    loop.close()

    def of_a_batch_of_calls():
        calls._tell_time(caller, 8)
        counters.add_work(caller.new_work())

    def of_a_call():
        caller.context.copy()
        return len(calls._running) != calls._in_flight

    per_batch = each_time(of_any_batch) + each_time(of_a_batch_of_calls)
    per_batch += (looks - 1) * each_time(calls._count_time)
    return per_batch + calls_in_batch * each_time(of_a_call)


def in_the_loop():
    for case, (model, pace, size, rows) in CASES.items():
        scorer = UserModel(
            lambda _, model=model: model, pa.int64(), "numpy", None if pace.each_row else size,
            ColumnShapes(None, False), uuid.uuid4().hex, ["x"], BadRows(), pace=pace,
        )  # fmt: skip
        calls = size if pace.each_row else int(model is later)
        looks = looks_for_a_batch(scorer, rows)
        pairs = [
            (counting_for_a_batch(calls, looks), loop_for_a_batch(scorer, rows))
            for _ in range(ROUNDS)
        ]
        counting, loop = (statistics.median(each) * 1e6 for each in zip(*pairs, strict=True))
        print(f"{case}: {counting:.2f} of {loop:.0f} us for each batch, {counting / loop:.2%}")


class NoCounters(Counters):
    add_batch = add_work = nothing

    def read(self, source):
        return source

    sent = read

    def timed(self, clock, work, threads=1):
        return work


def identity(_):
    """From now on, this worker runs none of the counters unless the plan takes their counts."""
    usual = Counters.of_this_task
    Counters.of_this_task = lambda node: usual(node) if node else NoCounters()
    return abs


def network(device):
    identity(device)
    if device.is_gpu:
        import torch

        weights = torch.randn(4096, 4096, device="cuda") / 64
    else:
        weights = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16

    def model(numbers):
        values = numbers[:, None] * weights[0]
        for _ in range(8):
            values = (values @ weights).clip(0, 1)
        return values.sum(1)

    return model


def compare(spark, title, score, rows, tasks):
    planner = spark._jsparkSession.experimental()
    every = planner.extraStrategies()
    assert every.last().getClass().getSimpleName() == "Counting"

    def seconds(counted):
        getattr(planner, "extraStrategies_$eq")(every if counted else every.init())
        query = spark.range(0, rows, 1, tasks).selectExpr("float(id) x").select(score("x"))
        start = time.perf_counter()
        query.write.format("noop").mode("overwrite").save()
        return time.perf_counter() - start

    for counted in [False, True] * 2:  # to load the model, and warm the JVM
        seconds(counted)
    on, off, end = [], [], time.monotonic() + QUERY_SECONDS
    while time.monotonic() < end:
        for counted in True, False, False, True:
            (on if counted else off).append(seconds(counted))
    found = [each for each in sgb.scoring_counts(spark) if each.scorer == score.name]
    assert [each.rows for each in found] == [rows] * (len(on) + 2)
    changes = [with_them / without - 1 for with_them, without in zip(on, off, strict=True)]
    low, change, high = statistics.quantiles(changes)
    doubt = (high - low) / len(changes) ** 0.5  # about one standard error of the median
    print(
        f"{title}: {statistics.median(on):.3f} s counted, {statistics.median(off):.3f} s not; "
        f"{change:+.1%} +- {doubt:.1%} over {len(on)} pairs\n  {found[-1]}"
    )


def in_spark(options):
    bench, on_gpu = Bench(options, None), options.device == "cuda"
    with bench.cluster(1) as spark:
        plain = sgb.predict_udf(identity, "float", "numpy", device=options.device)
        plain("x")  # loads the planner's rules
        compare(spark, "10 tasks of 1 row", plain, 10, 10)
        kind, rows = ("torch", 64_000) if on_gpu else ("numpy", 32_000)
        score = sgb.predict_udf(network, "float", kind, batch_size=256, device=options.device)
        compare(spark, f"a network, {rows:,} rows in batches of 256", score, rows, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    in_the_loop()
    in_spark(options)
