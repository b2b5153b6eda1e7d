"""XGBoost: fit and predict on float32 columns in Parquet."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from bench import peak_worker_mib, printing_stages
from pyspark import cloudpickle
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql.types import FloatType

from spark_gpu_bind.xgboost import XGBRegressor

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


def fit(bench, frame=None, title="fit", slow_peer=False, **values):
    from xgboost.spark import SparkXGBRegressor

    frame = frame or table(bench, bench.options.rows)
    ours, shuffled, theirs = (
        f"{title}: ours",
        f"{title}: ours, direct_read=False",
        f"{title}: xgboost.spark",
    )

    def fitted(direct):
        with printing_stages(bench.spark):
            timed = estimator(bench, direct_read=direct, callbacks=[RoundsTimer()], **values)
            return timed.fit(frame)

    bench.time(ours, lambda: fitted(direct=True))
    bench.time(shuffled, lambda: fitted(direct=False), slow=True)
    trees = values.get("n_estimators", bench.options.trees)
    peer = SparkXGBRegressor(
        device=bench.options.device, n_estimators=trees, max_depth=DEPTH, verbose=False
    )
    with bench.arrow_batches(100_000):
        bench.time(theirs, lambda: peer.fit(packed(frame)), slow=slow_peer)

    sample = frame.limit(20_000).toPandas().to_numpy()
    models = {
        name: bench.answers[name] for name in (ours, shuffled, theirs) if name in bench.answers
    }
    errors = {
        name: np.std(model.get_booster().inplace_predict(sample[:, :-1]) - sample[:, -1])
        for name, model in models.items()
    }
    bench.agree(errors, 0.05)
    bench.compare(ours, theirs)
    bench.compare(shuffled, theirs)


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


def predict(bench, frame=None, title="predict", fitted="fit", batches=(10_000, 100_000)):
    frame = frame or table(bench, bench.options.rows)
    model = bench.answers.get(f"{fitted}: ours") or estimator(bench).fit(frame)
    ours, shuffled = f"{title}: ours", f"{title}: ours, direct_read=False"
    bench.time(ours, lambda: total(model.transform(frame)))
    bench.time(shuffled, lambda: total(model.transform(frame, direct_read=False)))

    @F.arrow_udf("float")
    def nothing(arrays: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return (array.flatten()[: len(array)] for array in arrays)

    def scored_by(function):
        return lambda: total(packed(frame).select(function("features").alias("prediction")))

    peers = [f"{title}: predict_batch_udf + CuPy, {batch} rows" for batch in batches]
    floors = [f"{title}: a UDF that does nothing, {batch} rows" for batch in batches]
    for batch, peer, floor in zip(batches, peers, floors, strict=True):
        with bench.arrow_batches(batch):
            bench.time(peer, scored_by(batch_udf_peer(bench, model, len(frame.columns) - 1, batch)))
            bench.time(floor, scored_by(nothing))
    if theirs := bench.answers.get(f"{fitted}: xgboost.spark"):
        name = f"{title}: xgboost.spark, on the CPU without cuDF"
        with bench.arrow_batches(10_000):
            bench.time(name, lambda: total(theirs.transform(packed(frame))), slow=True)
        bench.compare(ours, name)
    bench.agree({name: bench.answers.get(name) for name in (ours, shuffled, *peers)}, 1e-6)
    for name in (ours, shuffled):
        bench.compare(name, peers[0])
        bench.compare(name, *peers)
        bench.compare(name, *floors)


def scaling(bench):
    """A tenth of the rows, for time; then fresh workers, for memory."""
    rows = bench.options.rows
    tenth = table(bench, rows // 10)
    model = bench.time("fit, a tenth of the rows: ours", lambda: estimator(bench).fit(tenth))
    bench.time("predict, a tenth of the rows: ours", lambda: total(model.transform(tenth)))

    bench.stop_spark()
    bench.spark.conf.set("spark.sql.files.maxPartitionBytes", "64g")
    bench.spark.conf.set("spark.sql.files.minPartitionNum", 1)
    for direct in (True, False):
        for size in (rows // 40, rows // 4):
            scored = model.transform(table(bench, size, files=1), direct_read=direct)
            peak = peak_worker_mib(lambda scored=scored: total(scored))
            print(f"memory: predict, one partition of {size} rows, {direct=}: {peak} MiB")
    for size in (rows // 10, rows):
        frame = table(bench, size)
        peak = peak_worker_mib(lambda f=frame: estimator(bench, n_estimators=5).fit(f))
        print(f"memory: fit, {size * 65 * 4 >> 20} MiB of float32 data: {peak} MiB", flush=True)
    bench.stop_spark()


def wide(bench):
    frame = table(bench, bench.options.rows // 32, columns=1000)
    trees = max(bench.options.trees // 5, 1)
    fit(bench, frame, "fit, 1,000 columns", slow_peer=True, n_estimators=trees)
    predict(bench, frame, "predict, 1,000 columns", "fit, 1,000 columns", batches=(10_000,))
