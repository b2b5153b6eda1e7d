"""The engines of models.py.

Each starts, and yields a job: a function from a folder to an Arrow table of `id` and `y`. That is
the first number of each row's result, or for a recording the list of its windows' results.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pyarrow.parquet as pq
from daft_engines import on_daft
from ray_engines import on_ray
from spark_engines import on_spark

ALONE_SECONDS = 3


class Engine(NamedTuple):
    start: Callable
    # Engines are compared with the fastest of each other group.
    group: str
    keeps_model: bool = True
    only_for: str | None = None


OURS, PEERS, GPU_PEERS = "ours", "peers", "peers with the GPU's decoder"
SORTING_PEERS = "peers that sort by length"
ENGINES = {
    "fractions": Engine(partial(on_spark, "fractions"), OURS),
    "whole": Engine(partial(on_spark, "whole"), OURS),
    "ray": Engine(on_ray, PEERS, False),
    "daft": Engine(on_daft, PEERS),
    "daft_processes": Engine(partial(on_daft, processes=True), PEERS),
    "ray_gpu_decode": Engine(partial(on_ray, gpu_decode=True), GPU_PEERS, False, "photos"),
    "daft_gpu_decode": Engine(partial(on_daft, gpu_decode=True), GPU_PEERS, False, "photos"),
    "ray_sorted": Engine(partial(on_ray, sort=True), SORTING_PEERS, False, "texts"),
    "daft_sorted": Engine(partial(on_daft, sort=True), SORTING_PEERS, True, "texts"),
}


def rate_of_model_alone(setup):
    """Rows a second, with batches that wait on the device. Texts are sorted by length."""
    import torch

    work, model = setup.work, torch.inference_mode()(setup.load(setup.device))
    rows = pq.read_table(setup.file)["x"].to_pylist()
    if work.kind == "recordings":
        pieces = [window for row in rows for window in work.code.windows(row)]
    else:
        pieces = sorted(rows, key=len)
    pieces_a_row = len(pieces) / len(rows)
    if work.kind == "texts":
        parts = [pieces[n : n + work.batch] for n in range(0, len(pieces), work.batch)]
        batches = [torch.as_tensor(work.code.prepare(part)) for part in parts]
    else:  # the model's time does not depend on the values
        batches = [torch.as_tensor(work.code.prepare(pieces[:1]).repeat(work.batch, 0))]
    batches = [batch.to(setup.device) for batch in batches]
    for batch in batches * 2:
        model(batch).cpu()
    start, rounds = time.perf_counter(), 0
    while time.perf_counter() - start < ALONE_SECONDS:
        results, rounds = [model(batch) for batch in batches], rounds + 1
    results[-1].cpu()  # waits for the GPU
    return rounds * sum(map(len, batches)) / pieces_a_row / (time.perf_counter() - start)
