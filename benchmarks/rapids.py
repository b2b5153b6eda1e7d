"""Fit and transform with spark-rapids on and off, against xgboost.spark with cuDF and spark-rapids.

python benchmarks/rapids.py rapids-4-spark_2.13-26.08.1.jar    # on Spark 4.2, with cuDF installed
"""

import argparse
import tempfile
from pathlib import Path

import boosting
import numpy as np
from bench import Bench, printing_stages
from xgboost.spark import SparkXGBRegressor

ENABLED = "spark.rapids.sql.enabled"


def settings(options):
    """spark-rapids' share of the card is left to `configure`."""
    conf = {
        "spark.plugins": "com.nvidia.spark.SQLPlugin",
        "spark.rapids.sql.explain": "NONE",
        "spark.rapids.sql.mode": "executeOnGPU" if options.device == "cuda" else "explainOnly",
        "spark.rapids.memory.pinnedPool.size": "8g",
        "spark.executorEnv.SPARK_GPU_BIND_IDLE_MEMORY": 1,  # the peer's large workers stay warm
        "spark.sql.ansi.enabled": False,
        "spark.sql.session.timeZone": "UTC",
    }
    conf |= {f"spark.{who}.extraClassPath": options.jar.resolve() for who in ("driver", "executor")}
    return conf | dict(pair.split("=", 1) for pair in options.conf)


def ours(bench, state):
    bench.spark.conf.set(ENABLED, state == "on")
    frame, name = boosting.joined(bench), f"ours, spark-rapids {state}"

    def fitted():
        with printing_stages(bench.spark):
            return boosting.estimator(bench, callbacks=[boosting.RoundsTimer()]).fit(frame)

    model = bench.time(f"fit: {name}", fitted, bench.options.fit_repeats)
    model = model or boosting.estimator(bench).fit(frame.limit(1_000_000))
    transforms(bench, name, model, frame)
    bench.time(f"scan alone: spark-rapids {state}", lambda: sums(frame))


def require_cudf(spark):
    """Without it, xgboost.spark quietly predicts on the CPU."""

    def add_up(_):
        import cudf

        return int(cudf.DataFrame({"x": [1, 2]})["x"].sum())

    assert spark.sparkContext.parallelize([0], 1).map(add_up).collect() == [3]


def peer(bench):
    bench.spark.conf.set(ENABLED, True)
    frame, options = boosting.joined(bench), bench.options
    features = frame.columns[:-1] if bench.on_gpu else "features"  # a list needs cuDF
    rows = frame if bench.on_gpu else boosting.packed(frame)
    estimator = SparkXGBRegressor(
        features_col=features,
        device=options.device,
        n_estimators=options.trees,
        max_depth=boosting.DEPTH,
        verbose=False,
    )
    with bench.arrow_batches(1_000_000):
        if model := bench.time("fit: peer", lambda: estimator.fit(rows), options.fit_repeats):
            transforms(bench, "peer", model, rows)


def transforms(bench, name, model, frame):
    bench.time(f"transform: {name}", lambda: boosting.total(model.transform(frame)))
    bench.time(f"transform, keeping every column: {name}", lambda: sums(model.transform(frame)))


def sums(frame):
    numbers = [name for name, kind in frame.dtypes if kind in ("float", "double")]
    return frame.selectExpr(*(f"sum({name})" for name in numbers)).first()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jar", type=Path, help="spark-rapids' jar")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rows", type=int, default=16_000_000)
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3, help="warm runs, after one cold run")
    parser.add_argument("--fit-repeats", type=int, default=2, help="the same, for fits")
    parser.add_argument("--skip", default="", help="leave out runs whose name matches this pattern")
    parser.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Bench(options, Path(folder)) as bench:
        bench.start_spark(settings(options))
        if bench.on_gpu:
            require_cudf(bench.spark)
        ours(bench, "off")
        ours(bench, "on")
        peer(bench)

        sample, errors = boosting.joined(bench).limit(20_000).toPandas().to_numpy(), {}
        for name in ("ours, spark-rapids off", "ours, spark-rapids on", "peer"):
            if model := bench.answers.get(f"fit: {name}"):
                predicted = model.get_booster().inplace_predict(
                    sample[:, :-1], validate_features=False
                )
                errors[name] = np.std(predicted - sample[:, -1])
        bench.agree(errors, 0.05)
        bench.agree({name: bench.answers.get(f"transform: {name}") for name in errors}, 0.01)
        for work in ("fit", "transform", "transform, keeping every column"):
            for other in ("peer", "ours, spark-rapids off"):
                bench.compare(f"{work}: ours, spark-rapids on", f"{work}: {other}")
        bench.conclude()


if __name__ == "__main__":
    main()
