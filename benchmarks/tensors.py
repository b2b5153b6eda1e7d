"""A small convolutional network over image-sized tensors, stored as flat float arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql.types import FloatType

import spark_gpu_bind as sgb

SHAPE = (3, 224, 224)
ROWS_PER_GROUP = 32


def images(bench):
    folder, size = bench.folder / "images", int(np.prod(SHAPE))
    folder.mkdir(exist_ok=True)
    pixels = np.random.default_rng(0).random(ROWS_PER_GROUP * size, dtype="f4")
    group = pa.table(
        {"image": pa.ListArray.from_arrays(np.arange(ROWS_PER_GROUP + 1) * size, pixels)}
    )
    groups = max(bench.options.rows // 4000 // ROWS_PER_GROUP // bench.options.slots, 1)
    for part in range(bench.options.slots):
        options = {"use_dictionary": False, "compression": None}
        with pq.ParquetWriter(folder / f"{part}.parquet", group.schema, **options) as writer:
            for _ in range(groups):
                writer.write_table(group)
    bench.spark.conf.set("spark.sql.parquet.columnarReaderBatchSize", ROWS_PER_GROUP)
    return bench.spark.read.parquet(str(folder))


def predict(bench):
    frame, device = images(bench), bench.options.device

    def load(on):
        import torch
        from torch import nn

        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 32, 7, 4), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1)).to(
            on
        )

    def make():
        import torch

        model = load(device).requires_grad_(False)
        return lambda batch: model(torch.from_numpy(batch).to(device))[:, 0].cpu().numpy()

    def scored_by(function):
        return lambda: frame.select(F.sum(F.abs(function("image")))).first()[0]

    ours, peers = "images: predict_udf", []
    score = sgb.predict_udf(load, "float", shapes=[SHAPE], device=device)
    bench.time(ours, scored_by(score))
    scan = "images: Spark's scan alone"
    bench.time(scan, lambda: frame.write.format("noop").mode("append").save())
    for batch, columnar in ((16, False), (64, False), (64, True)):
        peers.append(f"images: predict_batch_udf, {batch} rows, {columnar=}")
        peer = predict_batch_udf(
            make, return_type=FloatType(), batch_size=batch, input_tensor_shapes=[list(SHAPE)]
        )
        with bench.arrow_batches(batch, columnar):
            bench.time(peers[-1], scored_by(peer))
    bench.spark.conf.unset("spark.sql.parquet.columnarReaderBatchSize")
    bench.agree({name: bench.answers.get(name) for name in (ours, *peers)}, 1e-3)
    bench.compare(ours, *peers)
    bench.compare(ours, scan)
