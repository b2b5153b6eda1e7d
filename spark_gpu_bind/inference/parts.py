"""How many of a batch's rows a preparer takes when it is free.

Each part holds the worker's Python lock for about a millisecond, so parts are large while many
rows wait. They shrink as the rows run out, so that all preparers end together.
"""

import threading
from dataclasses import dataclass

import pyarrow as pa

_TURNS_LEFT = 2  # for each preparer, at the size of the part that is being cut


@dataclass
class Remainder:
    """What is left of a batch, whose parts are multiples of `least` rows."""

    table: pa.Table
    least: int
    start: int = 0


class Cutter:
    def __init__(self, preparers: int) -> None:
        self._preparers, self._waiting_rows = preparers, 0
        self._lock = threading.Lock()

    def add(self, table: pa.Table, least: int) -> Remainder:
        with self._lock:
            self._waiting_rows += table.num_rows
        return Remainder(table, least)

    def cut(self, batch: Remainder) -> tuple[int, pa.Table]:
        """The next part, after where it starts. It is empty once the batch is used up."""
        with self._lock:
            share = self._waiting_rows // (_TURNS_LEFT * self._preparers)
            start, rows = batch.start, max(share - share % batch.least, batch.least)
            rows = min(rows, batch.table.num_rows - start)
            batch.start += rows
            self._waiting_rows -= rows
        return start, batch.table.slice(start, rows)
