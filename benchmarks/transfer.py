"""What it costs to get rows into Python by each route, with next to no computation."""

import numpy as np
import xgboost
from boosting import packed, table, total

import spark_gpu_bind as sgb
from spark_gpu_bind.xgboost import XGBModel


def routes(bench):
    frame, device = table(bench, bench.options.rows), bench.options.device
    most = frame.where("f0 > -1.28")  # nine rows in ten

    def delivered(rows):
        return lambda: sgb.run(lambda ctx: ctx.rows, rows, device=device)[0]

    bench.time("to a rank: every row, read directly", delivered(frame))
    names = [f"to a rank: filtered, {route}" for route in ("read directly", "through the JVM")]
    for name, rows in zip(names, (most, packed(most)), strict=True):
        bench.time(name, delivered(rows))
    bench.agree({name: bench.answers.get(name) for name in names}, 0)
    bench.compare(*names)

    sample = np.random.default_rng(0).normal(size=(100, 64))
    booster = xgboost.train({}, xgboost.DMatrix(sample, sample[:, 0]), 1)
    model = XGBModel.from_booster(booster, frame.columns[:-1], device=device)
    names = [f"one tree: filtered, {route}" for route in ("read directly", "through the JVM")]
    for name, direct in zip(names, (True, False), strict=True):
        bench.time(name, lambda direct=direct: total(model.transform(most, direct_read=direct)))
    bench.agree({name: bench.answers.get(name) for name in names}, 1e-6)
    bench.compare(*names)
