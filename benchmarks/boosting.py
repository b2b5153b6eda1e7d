"""XGBoost: fit and predict on float32 columns, from several kinds of source."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from bench import peak_worker_mib, printing_stages
from pyspark import cloudpickle
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.functions import predict_batch_udf
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as F
from pyspark.sql.types import FloatType

from spark_gpu_bind.xgboost import XGBModel, XGBRegressor

DEPTH = 8
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # executors cannot import this file


def table(bench, rows, columns=64, files=None):
    files = files or bench.options.slots
    folder = bench.folder / f"{rows}x{columns}in{files}"
    weights = np.random.default_rng(0).normal(size=columns).astype("f4") * 2 / np.sqrt(columns)

    def write(part):
        x = np.random.default_rng(part + 1).standard_normal((columns, rows // files), dtype="f4")
        label = (np.sin(np.einsum("c,cr->r", weights, x)) + x[0] * x[1]).astype("f4")
        data = pa.table({**{f"f{n}": values for n, values in enumerate(x)}, "label": label})
        pq.write_table(data, folder / f"{part}.parquet", use_dictionary=False, compression=None)

    if not folder.exists():
        folder.mkdir()
        with ThreadPoolExecutor(bench.options.slots) as pool:
            list(pool.map(write, range(files)))
    return bench.spark.read.parquet(str(folder))


def joined(bench):
    """One feature is computed, and one comes from a small table by a join."""
    facts = table(bench, bench.options.rows)
    small = bench.spark.range(100).selectExpr("int(id) key", "float(sin(id)) f63")
    keyed = facts.withColumn("key", F.expr("pmod(int(f63 * 1000), 100)")).drop("f63")
    rows = keyed.join(small, "key").withColumn("f2", F.expr("float(f2 * 2 + f3)"))
    return rows.select(facts.columns)


SOURCES = {
    "joined": joined,
    "plain": lambda bench: table(bench, bench.options.rows),
    "split": lambda bench: table(bench, bench.options.rows).randomSplit([0.8, 0.2], seed=1)[0],
    "wide": lambda bench: table(bench, bench.options.rows // 32, columns=1000),
}


def packed(frame):
    """The peers' fastest input: one array column, built in the JVM."""
    return frame.select(F.array(*frame.columns[:-1]).alias("features"), "label")


def estimator(bench, **values):
    defaults = {"device": bench.options.device, "n_estimators": bench.options.trees}
    return XGBRegressor(max_depth=DEPTH, progress=False, **defaults | values)


def total(scored):
    return scored.select(F.sum(F.abs("prediction"))).first()[0]


class RoundsTimer(xgboost.callback.TrainingCallback):
    def before_training(self, model):
        self.start = time.perf_counter()
        return model

    def after_training(self, model):
        print(f"boosting rounds alone: {time.perf_counter() - self.start:.2f} s")
        return model


def trees_for(bench, source):
    return max(bench.options.trees // (5 if source == "wide" else 1), 1)


def fit(bench, source):
    from xgboost.spark import SparkXGBRegressor

    frame, trees = SOURCES[source](bench), trees_for(bench, source)
    ours, arrow, theirs = (
        f"fit, {source}: {who}" for who in ("ours", "Arrow route", "xgboost.spark")
    )

    def fitted(mapped):
        with printing_stages(bench.spark):
            values = {"direct_read": mapped, "callbacks": [RoundsTimer()], "n_estimators": trees}
            return estimator(bench, **values).fit(frame)

    bench.time(ours, lambda: fitted(mapped=True), bench.options.fit_repeats)
    if source == "joined":
        bench.time(arrow, lambda: fitted(mapped=False), bench.options.slow_repeats)
    peer = SparkXGBRegressor(
        device=bench.options.device, n_estimators=trees, max_depth=DEPTH, verbose=False
    )
    with bench.arrow_batches(100_000):
        bench.time(theirs, lambda: peer.fit(packed(frame)), bench.options.slow_repeats)

    sample = frame.limit(20_000).toPandas().to_numpy()
    errors = {
        name: np.std(model.get_booster().inplace_predict(sample[:, :-1]) - sample[:, -1])
        for name in (ours, arrow, theirs)
        if (model := bench.answers.get(name))
    }
    bench.agree(errors, 0.05)
    bench.compare(ours, theirs)


def batch_udf_peer(bench, model, width, batch):
    saved, on_gpu = bench.spark.sparkContext.broadcast(model.saved_booster), bench.on_gpu

    def make():
        booster = xgboost.Booster(model_file=bytearray(saved.value))
        if not on_gpu:
            return lambda rows: booster.inplace_predict(rows)
        import cupy

        booster.set_param({"device": "cuda"})
        return lambda rows: booster.inplace_predict(cupy.asarray(rows)).get()

    return predict_batch_udf(
        make, return_type=FloatType(), batch_size=batch, input_tensor_shapes=[[width]]
    )


def predict(bench, source):
    frame, title = SOURCES[source](bench), f"predict, {source}"
    model = bench.answers.get(f"fit, {source}: ours")
    model = model or estimator(bench, n_estimators=trees_for(bench, source)).fit(frame)
    ours, arrow, scan = (f"{title}: {who}" for who in ("ours", "Arrow route", "Spark's scan alone"))
    bench.time(ours, lambda: total(model.transform(frame)))
    bench.time(scan, lambda: frame.drop("label").write.format("noop").mode("append").save())
    if source == "joined":
        bench.time(arrow, lambda: total(model.transform(frame, direct_read=False)))

    peers = []
    for batch in (2_000, 10_000) if source == "wide" else (10_000, 100_000):
        peers.append(f"{title}: predict_batch_udf + CuPy, {batch} rows")
        peer = batch_udf_peer(bench, model, len(frame.columns) - 1, batch)
        with bench.arrow_batches(batch):
            scored = packed(frame).select(peer("features").alias("prediction"))
            bench.time(peers[-1], lambda scored=scored: total(scored))
    bench.agree({name: bench.answers.get(name) for name in (ours, arrow, *peers)}, 1e-6)
    bench.compare(ours, *peers)
    bench.compare(ours, scan)


def fit_and_predict(source):
    return lambda bench: (fit(bench, source), predict(bench, source))


def packing(bench):
    """With and without packing at the scan, which is one of the session's extra strategies."""
    session, jvm = bench.spark._jsparkSession.experimental(), bench.spark._jvm

    def use(strategies):
        getattr(session, "extraStrategies_$eq")(jvm.PythonUtils.toSeq(strategies))

    for source in ("joined", "plain", "wide"):
        frame = SOURCES[source](bench)
        model = estimator(bench).fit(frame.limit(1000))
        model.transform(frame)  # which installs the strategies
        own = [session.extraStrategies().apply(n) for n in range(session.extraStrategies().size())]
        others = [each for each in own if each.getClass().getSimpleName() != "Packing"]
        names = [f"predict, {source}: {how}" for how in ("packed by Spark", "packed at the scan")]
        for name, strategies in zip(names, (others, own), strict=True):
            use(strategies)
            plan = model.transform(frame).select("prediction")._jdf.queryExecution().executedPlan()
            assert ("PackColumns" in plan.toString()) == (strategies is own)
            bench.time(name, lambda model=model, frame=frame: total(model.transform(frame)))
        bench.agree({name: bench.answers.get(name) for name in names}, 1e-9)
        bench.compare(*reversed(names))


def tuning(bench):
    """8 settings on 3 folds, each with a fifth of the trees, on a quarter of the rows."""
    from xgboost.spark import SparkXGBRegressor

    frame, trees = table(bench, bench.options.rows // 4), max(bench.options.trees // 5, 1)
    ours, theirs = "tuning: ours", "tuning: xgboost.spark"

    def best_error(tuned, rows):
        grid = ParamGridBuilder().addGrid(tuned.max_depth, [4, 6, 8, 10])
        grid = grid.addGrid(tuned.learning_rate, [0.1, 0.3]).build()
        tuner = CrossValidator(evaluator=RegressionEvaluator(), numFolds=3, seed=1)
        return min(tuner.setEstimator(tuned).setEstimatorParamMaps(grid).fit(rows).avgMetrics)

    tuned = estimator(bench, n_estimators=trees)
    bench.time(ours, lambda: best_error(tuned, frame), bench.options.fit_repeats)
    peer = SparkXGBRegressor(device=bench.options.device, n_estimators=trees, verbose=False)
    with bench.arrow_batches(100_000):
        bench.time(theirs, lambda: best_error(peer, packed(frame)), bench.options.slow_repeats)
    bench.agree({name: bench.answers.get(name) for name in (ours, theirs)}, 0.05)
    bench.compare(ours, theirs)


def memory(bench):
    """The peak of one fresh worker, for some rows and for ten times as many."""
    rows, sample = bench.options.rows, np.random.default_rng(0).normal(size=(1000, 64))
    bench.stop_spark()
    assert bench.spark  # first, since XGBoost would start CUDA in a driver that is not guarded
    booster = xgboost.train({}, xgboost.DMatrix(sample, sample[:, 0]), 50)
    names = [f"f{n}" for n in range(64)]
    model = XGBModel.from_booster(booster, names, device=bench.options.device)
    bench.spark.conf.set("spark.sql.files.maxPartitionBytes", "64g")
    bench.spark.conf.set("spark.sql.files.minPartitionNum", 1)
    for size in (rows // 40, rows // 4):
        scored = model.transform(table(bench, size, files=1))
        peak = peak_worker_mib(lambda scored=scored: total(scored))
        print(f"memory: predict, one partition of {size} rows: {peak} MiB")
    for setting in ("maxPartitionBytes", "minPartitionNum"):
        bench.spark.conf.unset(f"spark.sql.files.{setting}")
    for size in (rows // 10, rows):
        frame = table(bench, size)
        peak = peak_worker_mib(lambda f=frame: estimator(bench, n_estimators=5).fit(f))
        print(f"memory: fit, {size * 65 * 4 >> 20} MiB of float32 data: {peak} MiB", flush=True)
    bench.stop_spark()
