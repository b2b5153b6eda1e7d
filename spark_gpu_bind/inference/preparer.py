"""A preparer: a process that can see no GPU, and runs `prepare` for the worker that started it."""

import copy
import os
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_gpu_bind import helpers, processes
from spark_gpu_bind.binding import assignment, cache
from spark_gpu_bind.binding.assignment import CPU, Assignment
from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.binding.mask.rule import MaskRule
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import ColumnShapes, Packed, from_prepared
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.loaded import Loaded
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.pieces import PieceForm, alike
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.spark.job_files import JobFiles

NAME = "python-prepare"  # as top and ps show it
_NICENESS = 5  # preparers fill every core, and the thread that feeds the GPU must not wait for one


class Recipe(NamedTuple):
    prepare: Sealed
    key: str
    columns: ColumnShapes | PieceForm
    for_torch: bool
    files: JobFiles


class Request(NamedTuple):
    """It comes with two parcels: a table, and one to fill with its Arguments."""

    recipe: Recipe | None  # only with the first of each task


class Reply(NamedTuple):
    layouts: frozenset[Hashable]
    only_arrays: bool  # which are always copied out of their parcel


def keep_to_the_cpu(name: str, function: str) -> None:
    processes.rename(name)
    os.nice(_NICENESS)
    enforcement.confine(MaskRule(why_empty=f"{function} runs on the CPU"))
    assignment.publish(Assignment(()))  # for sgb.cached


def serve() -> Iterator[Reply | Fault | Exception | None]:
    """Yields None once it has started, and then an answer to each request."""
    keep_to_the_cpu(NAME, "prepare")
    yield None
    for request, (rows, result) in helpers.requests(Request):
        parcels = Parcel[None](rows), Packed(result)
        try:
            if request.recipe:
                (recipe := request.recipe).files.adopt()
            yield _prepare(recipe, parcels[0].open_table(), parcels[1])
        except Exception as error:
            yield failures.portable(error, "prepare")
        del parcels


def _prepare(recipe: Recipe, table: pa.Table, result: Packed) -> Reply | Fault:
    prepare = cache.of_process.get(CPU, recipe.key, lambda: Loaded(recipe.prepare.opened)).enter()
    assert callable(prepare)
    host, runs = NumpyFormat(CPU), alike(table)
    prepared = []
    for run in runs:
        try:
            made = recipe.columns.stage(host, run).give_to(prepare, host)
        except Exception as error:
            return failures.fault(error, CPU).portable("prepare")
        arguments = from_prepared(made, run.num_rows, recipe.for_torch)
        # `prepare` may fill one buffer at each call.
        prepared.append(arguments if run is runs[-1] else copy.deepcopy(arguments))
    result.filled(prepared)
    only_arrays = all(isinstance(v, np.ndarray) for each in prepared for v in each.values)
    return Reply(frozenset(each.layout for each in prepared), only_arrays)
