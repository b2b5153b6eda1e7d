"""The Step of `split`: splitters turn rows into pieces, whose results become each row's array."""

import collections
import copy
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spark_gpu_bind.data.regroup import regroup_within
from spark_gpu_bind.driver.preflight import CoreShare
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.inference import failures, pieces, splitter
from spark_gpu_bind.inference.counters import PREPARING, Counters
from spark_gpu_bind.inference.feed import Feed
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.pieces import PieceForm
from spark_gpu_bind.inference.preparation import CpuHelper, process_count, taken
from spark_gpu_bind.inference.results import among_nulls
from spark_gpu_bind.inference.scored import Scored, ScoredQueue, between
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.inference.splitter import EndedRows, Handful, Recipe, Request

MOST_ROW_RESULT_BYTES = 1 << 30
_SHARE_ROWS, _SHARE_BYTES = 8192, 4 << 20  # that a splitter is given at once
_HANDFULS_AHEAD = 8  # for each splitter
_ROWS_TO_FLUSH = 1 << 16
_idle: list["_Splitter"] = []  # the worker's one pool, which stays warm between tasks
os.register_at_fork(after_in_child=_idle.clear)


@dataclass(frozen=True)
class Split:
    function: Sealed
    processes: int | CoreShare
    form: PieceForm


class Splitting:
    def __init__(
        self, recipe: Recipe, processes: int | CoreShare, returns: pa.DataType, counters: Counters
    ) -> None:
        """`returns` is the type of a piece's result."""
        self._recipe, self._count, self._returns = recipe, process_count(processes), returns
        self._next_handful = counters.timed(PREPARING, _Splitter.next_handful, self._count + 1)
        self._share_rows = 1
        self._busy: set[_Splitter] = set()
        self._closed, self._lock = False, threading.Lock()
        self._shares: Feed[Feed[Handful]] | None = None
        self._ended: collections.deque[EndedRows] = collections.deque()
        self._scored = ScoredQueue()
        while len(_idle) > self._count:
            _idle.pop(0).helper.close()

    def forward(self, rows: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        self._shares = Feed(self._share_out(rows), self._has_room)
        return self._pieces(itertools.chain.from_iterable(self._shares))

    def _has_room(self, waiting: Sequence[object]) -> bool:
        return max(len(waiting), len(self._busy)) < self._count

    def _share_out(self, rows: Iterator[pa.RecordBatch]) -> Iterator[Feed[Handful]]:
        for batch in rows:
            while batch.num_rows:
                share = next(regroup_within([batch], self._share_rows, _SHARE_BYTES))
                batch, free = batch.slice(share.num_rows), taken(_idle) or _Splitter()
                with self._lock:
                    if self._closed:
                        _idle.append(free)
                        return
                    self._busy.add(free)
                yield Feed(self._handfuls(free, share), self._may_split_on)

    def _may_split_on(self, ahead: Sequence[Handful]) -> bool:
        return len(ahead) < _HANDFULS_AHEAD or self._closed  # and then it finds its splitter gone

    def _handfuls(self, free: "_Splitter", share: pa.Table) -> Iterator[Handful]:
        free.rows.filled_with_table(share)
        count = 1
        while not (handful := self._next_handful(free, self._recipe, share)).is_last:
            count += 1
            yield handful
        # A share must fit in what a splitter may make ahead, or the splitters would take turns.
        fitting = share.num_rows * _HANDFULS_AHEAD // (2 * count)
        self._share_rows = min(max(fitting, 1), _SHARE_ROWS)
        with self._lock:
            if not self._closed:
                self._busy.remove(free)
                _idle.append(free)
        yield handful

    def _pieces(self, handfuls: Iterator[Handful]) -> Iterator[pa.RecordBatch]:
        flush, rows, made = pieces.as_batch([]), 0, 0
        for batch, ended, _ in handfuls:
            if len(ended.counts):
                self._ended.append(ended)
            if batch.num_rows:
                yield batch
            rows, made = rows + len(ended.counts), made + batch.num_rows
            if rows >= _ROWS_TO_FLUSH:
                if made < rows:  # they could pile up behind a batch that never fills
                    yield flush
                rows = made = 0
        yield flush

    def back(self, scored: Scored) -> Iterator[Scored]:
        self._scored.add(scored)
        while self._ended:
            first = self._ended[0]
            rows = int(np.searchsorted(np.cumsum(first.counts), self._scored.rows, "right"))
            if not rows:
                break
            if rows == len(first.counts):
                self._ended.popleft()
            else:
                self._ended[0] = _between(first, rows, len(first.counts))
            yield self._arrays(_between(first, 0, rows))
        if self._scored.bytes > MOST_ROW_RESULT_BYTES:
            raise DataError(
                "The results of one row's pieces pass 1 GiB. Return less for each piece, or divide "
                "such rows before scoring them."
            )

    def _arrays(self, rows: EndedRows) -> Scored:
        ends, errors, shown = np.cumsum(rows.counts), rows.errors, rows.shown
        values = pa.nulls(0, self._returns)
        if parts := self._scored.take(int(ends[-1])):
            values, _, bad, bad_shown = Scored.joined(parts)
            for place in sorted(bad, reverse=True):  # so that a row keeps its first error
                row = int(np.searchsorted(ends, place, "right"))
                errors[row] = failures.of_piece(bad[place], place - ends[row] + rows.counts[row])
                shown[row] = bad_shown.get(place, "")
        lists = pa.ListArray.from_arrays(pa.array(np.append(0, ends), pa.int32()), values)
        good = rows.tried.copy()
        good[list(errors)] = False
        results = lists if good.all() else among_nulls(lists.filter(good), good)
        return Scored(results, rows.tried, errors, shown)

    def close(self) -> None:
        if self._shares:
            self._shares.close()
        with self._lock:
            self._closed = True
        for busy in self._busy:  # each is in the middle of the user's generator
            busy.helper.close()


def _between(rows: EndedRows, start: int, end: int) -> EndedRows:
    errors, shown = (between(each, start, end) for each in (rows.errors, rows.shown))
    return EndedRows(rows.counts[start:end], rows.tried[start:end], errors, shown)


class _Splitter(CpuHelper[bool | Exception]):
    def __init__(self) -> None:
        super().__init__(splitter.serve, "split")
        self._recipe: Recipe | None = None
        self._handful = Parcel[Handful]()

    def next_handful(self, recipe: Recipe, share: pa.Table) -> Handful:
        request, self._recipe = Request(None if recipe is self._recipe else recipe), recipe
        if isinstance(reply := self.ask(request, share, self._handful.descriptor), Exception):
            raise reply
        return copy.deepcopy(self._handful.open())  # out of the parcel, which is filled again
