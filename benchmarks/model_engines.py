"""The engines of models.py.

Each starts, and yields a job: a function from a folder to an Arrow table of `id` and `y`. That is
the first number of each row's result, or for a recording the list of its windows' results.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pyarrow.parquet as pq
from spark_engines import on_spark

ALONE_SECONDS = 3


class Engine(NamedTuple):
    start: Callable
    # Engines are compared with the fastest of each other group.
    group: str
    keeps_model: bool = True
    only_for: str | None = None


OURS, PEERS, GPU_PEERS = "ours", "peers", "peers with the GPU's decoder"
ENGINES = {
    "fractions": Engine(partial(on_spark, "fractions"), OURS),
    "whole": Engine(partial(on_spark, "whole"), OURS),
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
    start = time.perf_counter()
    for rounds in itertools.count(1):
        results = [model(batch) for batch in batches]
        if time.perf_counter() - start > ALONE_SECONDS:
            results[-1].cpu()  # waits for the GPU
            return rounds * sum(map(len, batches)) / pieces_a_row / (time.perf_counter() - start)
    return None
