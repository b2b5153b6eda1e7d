"""Each engine yields a job that scores every row, and sums the size of each first result."""

import contextlib
import functools
import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import model_work
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_model_thread, _loaded = ThreadPoolExecutor(1), functools.cache(model_work.load_for_host_arrays)


class Setup(NamedTuple):
    work: str
    folder: str
    rows: int
    batch: int
    cores: int
    device: str


def preparing_alone(setup):
    files = pq.ParquetDataset(setup.folder).files
    with multiprocessing.get_context("spawn").Pool(setup.cores) as pool:
        yield lambda: pool.map(functools.partial(_prepare_file, setup), files, 1) and None


def _prepare_file(setup, path):
    for batch in pq.ParquetFile(path).iter_batches(setup.batch):
        model_work.prepare(setup.work, batch["x"].to_pylist())


def the_model_alone(setup):
    model = model_work.load_for_host_arrays(setup.work, setup.device)
    values = pq.ParquetDataset(setup.folder).fragments[0].head(setup.batch)["x"].to_pylist()
    batch = model_work.prepare(setup.work, (values * setup.batch)[: setup.batch])

    def job():
        for rows_left in range(setup.rows, 0, -setup.batch):
            model(batch[:rows_left])

    yield job


@contextlib.contextmanager
def cluster(task_share, device, cores, conf):
    from spark_gpu_bind.devices.inventory import read_inventory
    from spark_gpu_bind.testing import embedded_cluster, simulated_cluster

    conf = {"spark.driver.extraJavaOptions": None, "spark.executor.extraJavaOptions": None} | conf
    options = {"cores": cores, "memory_mb": 1500 * cores, "conf": conf}
    options["task_gpus"] = 1 if task_share == "whole" else 1 / cores
    if device == "cpu":
        with simulated_cluster(1, **options) as simulated:
            yield simulated.spark
    else:
        with embedded_cluster([str(read_inventory().cards[0].index)], **options) as spark:
            yield spark


def on_spark(task_share, function, setup):
    from pyspark.sql import functions as F

    conf = {}
    if setup.work != "text":
        conf["spark.sql.parquet.columnarReaderBatchSize"] = 256
    if function is _predict_batch_udf:
        conf["spark.sql.execution.arrow.maxRecordsPerBatch"] = setup.batch
    with cluster(task_share, setup.device, setup.cores, conf) as spark:
        table, score = spark.read.parquet(setup.folder), function(setup)
        yield lambda: table.select(F.sum(F.abs(score("x")[0]))).first()[0]


def _ours(setup):
    import spark_gpu_bind as sgb

    return sgb.predict_udf(
        functools.partial(model_work.load, setup.work),
        "array<float>",
        prepare=functools.partial(model_work.prepare, setup.work),
        shared=True,
        batch_size=setup.batch,
        device=setup.device,
    )


def _predict_batch_udf(setup):
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import ArrayType, FloatType

    def make():
        model = model_work.load_for_host_arrays(setup.work, setup.device)
        return lambda values: model(model_work.prepare(setup.work, values))

    return predict_batch_udf(make, return_type=ArrayType(FloatType()), batch_size=setup.batch)


def ray_data(setup):
    """CPU tasks prepare, and one actor with several batches in flight holds the model."""
    import ray

    class Model:
        def __init__(self):
            self.model = model_work.load_for_host_arrays(setup.work, setup.device)

        def __call__(self, batch):
            return {"y": self.model(np.array(batch["x"]))}

    def job():
        rows = ray.data.read_parquet(setup.folder)
        if setup.work == "text":  # so few bytes would be one block, which one core would prepare
            rows = rows.repartition(4 * setup.cores)
        rows = rows.map_batches(
            lambda batch: {"x": model_work.prepare(setup.work, batch["x"])}, batch_size=setup.batch
        )
        pool = ray.data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=8)
        needs = {"num_gpus": int(setup.device == "cuda"), "num_cpus": 0}
        scored = rows.map_batches(Model, batch_size=setup.batch, compute=pool, **needs)
        firsts = scored.map_batches(lambda batch: {"y": abs(batch["y"][:, 0].astype(float))})
        return firsts.sum("y")

    quiet = {"include_dashboard": False, "logging_level": "ERROR"}
    with ray.init(num_cpus=setup.cores, _node_ip_address="127.0.0.1", **quiet):
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield job


def on_daft(processes, setup):
    """Threads or processes prepare. The model is in this process, so it lasts between jobs."""
    import daft

    text, kinds = setup.work == "text", daft.DataType
    shape, kind = ((model_work.TOKENS,), kinds.int32()) if text else ((224, 224, 3), kinds.uint8())
    daft.set_execution_config(maintain_order=False)

    @daft.func.batch(
        return_dtype=kinds.fixed_size_list(kind, math.prod(shape)),
        batch_size=setup.batch,
        use_process=processes,
    )
    def prepare(values):
        rows = model_work.prepare(setup.work, values.to_pylist())
        return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows[0].size)

    @daft.func.batch(
        return_dtype=kinds.list(kinds.float32()), batch_size=setup.batch, use_process=False
    )
    def score(rows):
        inputs = rows.to_arrow().flatten().to_numpy().reshape(-1, *shape)
        results = _with_one_model(setup, inputs)
        ends = np.arange(len(results) + 1) * results.shape[1]
        return pa.LargeListArray.from_arrays(ends, results.ravel())

    def job():
        rows = daft.read_parquet(setup.folder).into_batches(setup.batch)
        firsts = rows.select(score(prepare(daft.col("x")))[0].abs().alias("y"))
        return firsts.sum("y").to_pydict()["y"][0]

    yield job


def _with_one_model(setup, inputs):
    """Daft calls from a thread for each core, and hangs on a GPU if they all run the model."""
    return _model_thread.submit(lambda: _loaded(setup.work, setup.device)(inputs)).result()


ENGINES = {
    "preparing": preparing_alone,
    "model": the_model_alone,
    "whole": functools.partial(on_spark, "whole", _ours),
    "fractions": functools.partial(on_spark, "fractions", _ours),
    "predict_batch_udf": functools.partial(on_spark, "whole", _predict_batch_udf),
    "ray": ray_data,
    "daft": functools.partial(on_daft, False),
    "daft_processes": functools.partial(on_daft, True),
}
