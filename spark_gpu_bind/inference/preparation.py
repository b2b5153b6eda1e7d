"""The Inputs of `prepare`: each batch is cut in pieces, for a preparer on each core."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.driver.preflight import CoreShare
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.helpers import Helper, HelperError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import ColumnShapes, Packed
from spark_gpu_bind.inference.contracts import Piece
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.pieces import Cutter, Remainder
from spark_gpu_bind.inference.preparer import Recipe, Reply, Request, serve
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.spark.job_files import JobFiles

T = TypeVar("T")
MOST_PREPARERS = 128  # a batch has up to as many parcels, and they must fit in one message
_LEAST_PIECE = 4  # rows
_EARLY_BYTES = 192 << 20  # for each preparer: about four default batches of photographs
_EARLY_PIECES = 256  # each is an open file
_idle: list["_Preparer"] = []  # the worker's one pool, which stays warm between tasks
os.register_at_fork(after_in_child=_idle.clear)


@dataclass(frozen=True)
class Preparation:
    prepare: Sealed
    processes: int | CoreShare


class Preparers:
    """One task's use of its worker's pool."""

    def __init__(
        self, limits: tuple[int, int], asked: Preparation, key: str, columns: ColumnShapes,
        for_torch: bool,
    ) -> None:  # fmt: skip
        wanted = asked.processes
        self._count = min(wanted if isinstance(wanted, int) else wanted.here(), MOST_PREPARERS)
        self.limits, self.width = limits, self._count + 1
        self._recipe = Recipe(asked.prepare, key, columns, for_torch, JobFiles.of_this_worker())
        self._threads = ThreadPoolExecutor(self._count, "spark-gpu-bind-prepare")
        self._pieces, self._cutter = self._count, Cutter(self._count)
        self._spare: list[Packed] = []
        self._made_bytes = self._made_pieces = 0
        while len(_idle) > self._count:
            _idle.pop(0).helper.close()

    def prepare(self, table: pa.Table, searching: bool) -> list[Piece]:
        least = max(-(-table.num_rows // self._pieces), _LEAST_PIECE)
        rest = self._cutter.add(table, table.num_rows if searching else least)
        turns = range(0, table.num_rows, rest.least)  # as many as there can be pieces
        asked = [self._threads.submit(self._prepare_next, rest, searching) for _ in turns]
        done = sorted(filter(None, (each.result() for each in asked)), key=lambda each: each[0])
        if len({reply.layout for _, _, reply in done if isinstance(reply, Reply)}) > 1:
            self._pieces = 1  # each is padded to its own length, so the model would get only pieces
        return [piece for _, piece, _ in done]

    def may_run_ahead(self) -> bool:
        return self._made_bytes < self._count * _EARLY_BYTES and self._made_pieces < _EARLY_PIECES

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _prepare_next(
        self, rest: Remainder, searching: bool
    ) -> tuple[int, Piece, Reply | Fault] | None:
        start, table = self._cutter.cut(rest)
        if not table.num_rows:
            return None
        preparer, parcel = _taken(_idle) or _Preparer(), _taken(self._spare) or Packed()
        reply = preparer.ask(self._recipe, table, parcel)
        _idle.append(preparer)
        self._made_bytes += table.nbytes + parcel.size
        self._made_pieces += 1
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Fault):
            return start, Piece(table, reply), reply
        if reply.only_arrays:
            parcel.return_to(self._spare)
        # A search makes too many pieces for each to keep a file open.
        return start, Piece(table, copy.deepcopy(parcel.open()[0]) if searching else parcel), reply


def _taken(stack: list[T]) -> T | None:
    try:
        return stack.pop()
    except IndexError:
        return None


class _Preparer:
    def __init__(self) -> None:
        variables = hiding_variables() | {"OMP_NUM_THREADS": "1"}  # there is one for each core
        self.helper = Helper(serve, variables, for_user_code=True)
        self._recipe: Recipe | None = None
        self._rows = Parcel[None]()  # `prepare` gets copies of them
        try:
            self.helper.answer()
        except HelperError as error:
            raise ScoringError(
                f"A process for prepare did not start: {error}. See the executor's stderr, and "
                "check the host's process and memory limits."
            ) from None

    def ask(self, recipe: Recipe, table: pa.Table, result: Packed) -> Reply | Fault | Exception:
        request, self._recipe = Request(None if recipe is self._recipe else recipe), recipe
        parcels = [self._rows.filled_with_table(table).descriptor, result.descriptor]
        try:
            reply = self.helper.ask(request, parcels)
            assert reply is not None
            return reply
        except HelperError:
            status = self.helper.process.wait()
            self.helper.close()
            raise ScoringError(
                f"The process that ran prepare died (status {status}), on {table.num_rows} rows "
                f"that begin with {failures.shortened(table)}. Status -9 most often means that the "
                "host ran out of memory, and -11 that a decoder crashed: lower batch_size or "
                "prepare_processes, or filter the row out."
            ) from None
