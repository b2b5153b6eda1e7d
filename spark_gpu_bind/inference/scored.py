"""Results on their way back from the model, and a queue that cuts them anew."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

T = TypeVar("T")


class Scored(NamedTuple):
    """Some neighbouring rows, or pieces."""

    results: pa.Array  # null where there is an error
    tried: NDArray[np.bool_]  # false where `skip_nulls` left a row out
    errors: dict[int, str]
    shown: dict[int, str]  # the values of bad rows, until the task has reported its first

    @property
    def rows(self) -> int:
        return len(self.tried)

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        if len(parts) == 1:
            return parts[0]
        errors, shown = dict[int, str](), dict[int, str]()
        starts = itertools.accumulate((part.rows for part in parts), initial=0)
        for start, part in zip(starts, parts, strict=False):
            errors |= {start + row: text for row, text in part.errors.items()}
            shown |= {start + row: text for row, text in part.shown.items()}
        results = pa.concat_arrays([part.results for part in parts])
        return cls(results, np.concatenate([part.tried for part in parts]), errors, shown)

    def between(self, start: int, end: int) -> "Scored":
        errors, shown = (between(each, start, end) for each in (self.errors, self.shown))
        return Scored(self.results[start:end], self.tried[start:end], errors, shown)

    def at(self, rows: NDArray[np.intp]) -> "Scored":
        places = list(enumerate(rows.tolist())) if self.errors else []
        errors, shown = (
            {new: each[old] for new, old in places if old in each}
            for each in (self.errors, self.shown)
        )
        return Scored(self.results.take(rows), self.tried[rows], errors, shown)


def between(by_row: dict[int, T], start: int, end: int) -> dict[int, T]:
    return {row - start: value for row, value in by_row.items() if start <= row < end}


class ScoredQueue:
    def __init__(self) -> None:
        self._parts: collections.deque[Scored] = collections.deque()
        self.rows = self.bytes = 0

    def add(self, scored: Scored) -> None:
        if scored.rows:
            self._parts.append(scored)
            self.rows, self.bytes = self.rows + scored.rows, self.bytes + scored.results.nbytes

    def take(self, rows: int) -> list[Scored]:
        taken = []
        while rows:
            part = self._parts.popleft()
            self.bytes -= part.results.nbytes
            if part.rows > rows:
                self._parts.appendleft(rest := part.between(rows, part.rows))
                self.bytes += rest.results.nbytes
                part = part.between(0, rows)
            taken.append(part)
            rows, self.rows = rows - part.rows, self.rows - part.rows
        return taken
