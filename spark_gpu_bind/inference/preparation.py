"""A task's side of `prepare`: each batch is cut in pieces, for a preparer on each core."""

import collections
import functools
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from spark_gpu_bind.devices.masks import hiding_variables
from spark_gpu_bind.driver.preflight import CoreShare
from spark_gpu_bind.errors import ScoringError
from spark_gpu_bind.helpers import Helper, HelperError
from spark_gpu_bind.inference import failures, preparer
from spark_gpu_bind.inference.arguments import ColumnShapes
from spark_gpu_bind.inference.parcels import MOST_PARCELS, Link, Parcel, Sealed
from spark_gpu_bind.inference.pieces import Cutter, Uncut
from spark_gpu_bind.inference.preparer import Recipe, Reply
from spark_gpu_bind.spark.job_files import JobFiles

MOST_PREPARERS = MOST_PARCELS
_LEAST_PIECE = 4  # rows
_EARLY_BYTES = 192 << 20  # for each preparer: about four default batches of photographs
_EARLY_PIECES = 256  # each is an open file
_own = threading.local()  # each of the worker's preparing threads has one preparer


@dataclass(frozen=True)
class Preparation:
    prepare: Sealed
    processes: int | CoreShare


class Prepared(NamedTuple):
    parcels: list[Parcel]  # each holds a list of Arguments
    errors: dict[int, str]  # by row; the parcels lack these
    release: Callable[[], None] = lambda: None  # once nothing will open the parcels again


class _Piece(NamedTuple):
    start: int  # in its batch
    reply: Reply
    parcel: Parcel


Asked = list[Future[_Piece | None]]


class Preparing:
    """One task's use of its worker's preparers."""

    def __init__(self, preparation: Preparation, columns: ColumnShapes, report: bool) -> None:
        wanted = preparation.processes
        self.processes = min(wanted if isinstance(wanted, int) else wanted.here(), MOST_PREPARERS)
        self._recipe = Recipe(preparation.prepare, columns, report, JobFiles.of_this_worker())
        self._threads = _threads(os.getpid(), self.processes)
        self._pieces, self._cutter = self.processes, Cutter(self.processes)
        self._spare: collections.deque[Parcel] = collections.deque()
        self._closed = False
        self._unweighed: collections.deque[tuple[int, Asked]]
        self._unweighed = collections.deque(maxlen=self.processes + 3)  # all that a task holds
        self._early_bytes = self._early_pieces = 0

    def submit(self, table: pa.Table) -> Asked:
        least = max(-(-table.num_rows // self._pieces), _LEAST_PIECE)
        uncut = self._cutter.add(table, least)
        turns = range(0, table.num_rows, least)  # as many as there can be pieces
        asked = [self._threads.submit(self._prepare_piece, uncut) for _ in turns]
        self._unweighed.append((table.nbytes, asked))
        return asked

    def has_room(self) -> bool:
        """Whether to take another batch before the model has loaded. Waits until one is needed."""
        while len(self._unweighed) > self.processes:
            stored_bytes, asked = self._unweighed.popleft()
            if any(each.exception() for each in asked):
                return False  # raised in its turn, which a limit may never reach
            sizes = [piece.parcel.size for each in asked if (piece := each.result())]
            self._early_bytes += stored_bytes + sum(sizes)
            self._early_pieces += len(sizes)
        fits = self._early_bytes < self.processes * _EARLY_BYTES
        return fits and self._early_pieces < _EARLY_PIECES

    def collect(self, asked: Asked) -> Prepared:
        reusable: list[Parcel] = []
        prepared, layouts = Prepared([], {}, lambda: self._spare.extend(reusable)), set()
        pieces = filter(None, (each.result() for each in asked))
        for start, reply, parcel in sorted(pieces, key=lambda piece: piece.start):
            prepared.parcels.append(parcel)
            if reply.only_arrays:
                reusable.append(parcel)
            prepared.errors.update({start + row: error for row, error in reply.errors.items()})
            layouts |= reply.layouts
        if len(layouts) > 1:
            self._pieces = 1  # each is padded to its own length, so the model would get only pieces
        return prepared

    def close(self) -> None:
        self._closed = True
        self._spare.clear()

    def _prepare_piece(self, uncut: Uncut) -> _Piece | None:
        if self._closed:
            raise CancelledError
        start, table = self._cutter.cut(uncut)
        return _Piece(start, *self._ask(table)) if table.num_rows else None

    def _ask(self, table: pa.Table) -> tuple[Reply, Parcel]:
        if not getattr(_own, "preparer", None):
            _own.preparer = _Preparer()
        try:
            result = self._spare.pop()
        except IndexError:
            result = Parcel()
        try:
            return _own.preparer.ask(self._recipe, table, result), result
        except EOFError:
            cause, _own.preparer = _own.preparer.end(), None
            raise ScoringError(
                f"The process that ran prepare died ({cause}), on {table.num_rows} rows that begin "
                f"with {failures.shortened(table)}. Status -9 most often means that the host ran "
                "out of memory, and -11 that a decoder crashed: lower batch_size or "
                "prepare_processes, or filter the row out."
            ) from None


class _Preparer:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._helper = Helper(
                functools.partial(preparer.serve, theirs.fileno()),
                hiding_variables() | {"OMP_NUM_THREADS": "1"},  # there is a process for each core
                for_user_code=True,
                descriptors=[theirs.fileno()],
            )
        self._link = Link(ours, lambda: self._helper.process.poll() is None)
        self._recipe: Recipe | None = None
        self._rows = Parcel()  # `prepare` gets copies of them
        try:
            self._helper.answer()
        except HelperError as error:
            raise ScoringError(
                f"A process for prepare did not start: {error}. See the executor's stderr, and "
                "check the host's process and memory limits."
            ) from None

    def ask(self, recipe: Recipe, table: pa.Table, result: Parcel) -> Reply:
        parcels = [self._rows.filled_with_table(table), result]
        self._link.send(None if recipe is self._recipe else recipe, parcels)
        self._recipe = recipe
        reply: Reply | Exception = self._link.receive()[0]
        if isinstance(reply, Exception):
            raise reply
        return reply

    def end(self) -> str:
        with self._helper:
            return f"status {self._helper.process.wait()}"


@functools.cache
def _threads(pid: int, count: int) -> ThreadPoolExecutor:
    # For the worker's life, so that its preparers stay warm. Each starts when it is first needed.
    return ThreadPoolExecutor(count, "spark-gpu-bind-prepare")
