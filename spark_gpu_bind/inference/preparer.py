"""A preparer: a process that can see no GPU, and runs `prepare` for the worker that started it."""

import functools
import os
import pickle
import socket
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_gpu_bind import processes
from spark_gpu_bind.binding import assignment
from spark_gpu_bind.binding.assignment import CPU, Assignment
from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.binding.mask.rule import MaskRule
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Arguments, ColumnShapes, from_prepared
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.parcels import Link, Parcel, Sealed
from spark_gpu_bind.spark.job_files import JobFiles

NAME = "python-prepare"  # as top and ps show it
_NICENESS = 5  # preparers fill every core, and the thread that feeds the GPU must not wait for one
_unpickled = functools.lru_cache(maxsize=4)(pickle.loads)


class Recipe(NamedTuple):
    """Comes with the first request of each task."""

    prepare: Sealed
    columns: ColumnShapes
    report_errors: bool
    files: JobFiles


class Reply(NamedTuple):
    """A request brings two parcels: a table, and one to fill with its good rows' Arguments."""

    errors: dict[int, str]  # by row
    layouts: set[Hashable]
    only_arrays: bool  # which are always copied out of their parcel


def serve(descriptor: int) -> Iterator[None]:
    processes.rename(NAME)
    os.nice(_NICENESS)
    enforcement.confine(MaskRule(why_empty="prepare runs on the CPU"))
    assignment.publish(Assignment(()))  # for sgb.cached
    link = Link(socket.socket(fileno=descriptor))
    yield
    while True:
        new_recipe, parcels = link.receive()
        try:
            if new_recipe:
                (recipe := new_recipe).files.adopt()
            link.send(_prepare(recipe, parcels[0].open_table(), parcels[1]))
        except Exception as error:
            link.send(failures.portable(error, "prepare"))
        del parcels


def _prepare(recipe: Recipe, table: pa.Table, result: Parcel) -> Reply:
    attempt = functools.partial(_attempt, _unpickled(recipe.prepare.pickled), recipe.columns)
    whole, parts, errors = attempt(table), [], {}
    if isinstance(whole, Fault) and not recipe.report_errors:
        raise failures.with_its_row(whole, "prepare", attempt, table)
    for start, outcome in _by_halves(attempt, table, whole, 0):
        if isinstance(outcome, Fault):
            errors[start] = outcome.message
        else:
            parts.append(outcome)
    result.filled(parts)
    only_arrays = all(isinstance(value, np.ndarray) for part in parts for value in part.values)
    return Reply(errors, {part.layout for part in parts}, only_arrays)


def _attempt(
    prepare: Callable[..., Any], columns: ColumnShapes, table: pa.Table
) -> Arguments | Fault:
    host = NumpyFormat(CPU)
    try:
        result = columns.stage(host, table).give_to(prepare, host)
    except Exception as error:
        return failures.fault(error, CPU)
    return from_prepared(result, table.num_rows)


def _by_halves(
    attempt: Callable[[pa.Table], Arguments | Fault],
    table: pa.Table,
    outcome: Arguments | Fault,
    start: int,
) -> Iterator[tuple[int, Arguments | Fault]]:
    """Each run of good rows and each bad row, with where it starts."""
    if not isinstance(outcome, Fault) or table.num_rows == 1:
        yield start, outcome
        return
    for half in failures.halves(table):
        yield from _by_halves(attempt, half, attempt(half), start)
        start += half.num_rows
