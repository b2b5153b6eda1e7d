"""The Inputs of `prepare`: each batch is cut in parts, for a preparer on each core."""

import copy
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import pyarrow as pa

from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.driver.preflight import CoreShare
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.helpers import Helper, HelperError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import ColumnShapes, Packed
from spark_gpu_bind.inference.contracts import Part
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.parts import Cutter, Remainder
from spark_gpu_bind.inference.pieces import PieceForm
from spark_gpu_bind.inference.preparer import Recipe, Reply, Request, serve
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.spark.job_files import JobFiles

T = TypeVar("T")
MOST_PREPARERS = 128  # a batch has up to as many parcels, and they must fit in one message
_LEAST_PART = 4  # rows
_EARLY_BYTES = 192 << 20  # for each preparer: about four default batches of photographs
_EARLY_PARTS = 256  # each is an open file
_idle: list["_Preparer"] = []  # the worker's one pool, which stays warm between tasks
os.register_at_fork(after_in_child=_idle.clear)


@dataclass(frozen=True)
class Preparation:
    prepare: Sealed
    processes: int | CoreShare
    whole_batches: bool = False  # where parts would each be padded to a length of their own


def process_count(wanted: int | CoreShare) -> int:
    return min(wanted if isinstance(wanted, int) else wanted.here(), MOST_PREPARERS)


class Preparers:
    """One task's use of its worker's pool."""

    def __init__(
        self, limits: tuple[int, int], asked: Preparation, key: str,
        columns: ColumnShapes | PieceForm, for_torch: bool,
    ) -> None:  # fmt: skip
        self._count = process_count(asked.processes)
        self.limits, self.width = limits, self._count + 1
        self._recipe = Recipe(asked.prepare, key, columns, for_torch, JobFiles.of_this_worker())
        self._threads = ThreadPoolExecutor(self._count, "spark-gpu-bind-prepare")
        self._parts, self._cutter = 1 if asked.whole_batches else self._count, Cutter(self._count)
        self._spare: list[Packed] = []
        self._made_bytes = self._made_parts = 0
        while len(_idle) > self._count:
            _idle.pop(0).helper.close()

    def prepare(self, table: pa.Table, searching: bool) -> list[Part]:
        least = max(-(-table.num_rows // self._parts), _LEAST_PART)
        rest = self._cutter.add(table, table.num_rows if searching else least)
        turns = range(0, table.num_rows, rest.least)  # as many as there can be parts
        asked = [self._threads.submit(self._prepare_next, rest, searching) for _ in turns]
        done = sorted(filter(None, (each.result() for each in asked)), key=lambda each: each[0])
        if len({reply.layouts for _, _, reply in done if isinstance(reply, Reply)}) > 1:
            self._parts = 1  # each is padded to its own length, so the model would get only parts
        return [part for _, parts, _ in done for part in parts]

    def may_run_ahead(self) -> bool:
        return self._made_bytes < self._count * _EARLY_BYTES and self._made_parts < _EARLY_PARTS

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _prepare_next(
        self, rest: Remainder, searching: bool
    ) -> tuple[int, list[Part], Reply | Fault] | None:
        start, table = self._cutter.cut(rest)
        if not table.num_rows:
            return None
        preparer, parcel = taken(_idle) or _Preparer(), taken(self._spare) or Packed()
        reply = preparer.prepare(self._recipe, table, parcel)
        _idle.append(preparer)
        self._made_bytes += table.nbytes + parcel.size
        self._made_parts += 1
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Fault):
            return start, [Part(table, reply)], reply
        if reply.only_arrays:
            parcel.return_to(self._spare)
        if not searching:
            return start, [Part(table, parcel)], reply
        parts, done = [], 0
        for run in copy.deepcopy(parcel.open()):  # a search makes too many for each to keep a file
            parts.append(Part(table.slice(done, run.rows), run))
            done += run.rows
        return start, parts, reply


def taken(stack: list[T]) -> T | None:
    try:
        return stack.pop()
    except IndexError:
        return None


class CpuHelper(Generic[T]):
    """A process without GPUs that runs one of the user's functions, and gives replies of type T."""

    def __init__(self, serve: Callable[[], Iterator[T | None]], function: str) -> None:
        variables = hiding_variables() | {"OMP_NUM_THREADS": "1"}  # there is one for each core
        self.helper, self._function = Helper(serve, variables, for_user_code=True), function
        self.rows = Parcel[None]()  # the function gets copies of them
        try:
            self.helper.answer()
        except HelperError as error:
            raise ScoringError(
                f"A process for {function} did not start: {error}. See the executor's stderr, and "
                "check the host's process and memory limits."
            ) from None

    def ask(self, request: object, table: pa.Table, result: int) -> T:
        """`table` is what `rows` holds, and `result` the descriptor of a parcel to fill."""
        try:
            reply = self.helper.ask(request, [self.rows.descriptor, result])
            assert reply is not None
            return reply
        except HelperError:
            status = self.helper.process.wait()
            self.helper.close()
            raise ScoringError(
                f"The process that ran {self._function} died (status {status}), on "
                f"{table.num_rows} rows that begin with {failures.shortened(table)}. Status -9 "
                "most often means that the host ran out of memory, and -11 that a decoder crashed: "
                "lower batch_size or prepare_processes, or filter the row out."
            ) from None


class _Preparer(CpuHelper[Reply | Fault | Exception]):
    def __init__(self) -> None:
        super().__init__(serve, "prepare")
        self._recipe: Recipe | None = None

    def prepare(self, recipe: Recipe, table: pa.Table, result: Packed) -> Reply | Fault | Exception:
        request, self._recipe = Request(None if recipe is self._recipe else recipe), recipe
        self.rows.filled_with_table(table)
        return self.ask(request, table, result.descriptor)
