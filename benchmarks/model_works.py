"""The works of models.py: each one's table, model and batch size."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import photo_work
import pyarrow as pa
import pyarrow.parquet as pq
import recording_work
import text_work


class Work(NamedTuple):
    kind: str
    make_row: Callable
    distinct_rows: int
    file_rows: int
    group_rows: int
    batch: int
    # Rows a second that one core prepares at best. This only helps to size jobs.
    core_rate: int

    @property
    def code(self):
        return {"photos": photo_work, "texts": text_work, "recordings": recording_work}[self.kind]


_small = partial(photo_work.photograph, 500 * 375, 19)
_large = partial(photo_work.photograph, 2000 * 1500, 9)
WORKS = {
    "photos": Work("photos", _small, 256, 512, 256, 512, 180),
    "large-photos": Work("photos", _large, 64, 128, 32, 128, 28),
    "texts": Work("texts", text_work.text, 4096, 4096, 4096, 512, 6000),
    "recordings": Work("recordings", partial(recording_work.recording, 600), 32, 32, 8, 128, 25),
}
TINY_WORKS = {
    "photos": Work("photos", _small, 16, 32, 16, 16, 180),
    "large-photos": Work("photos", _large, 4, 4, 2, 4, 28),
    "texts": Work("texts", text_work.text, 128, 256, 128, 32, 6000),
    "recordings": Work("recordings", partial(recording_work.recording, 150), 6, 6, 3, 4, 25),
}


def write_file(work, path):
    """Columns `id` and `x`. Ranks are evenly spread, so that few rows give the right mix."""
    ranks = np.random.default_rng(0).permutation(np.linspace(0, 1, work.distinct_rows))
    with ThreadPoolExecutor() as pool:
        distinct = list(pool.map(work.make_row, range(len(ranks)), ranks))
    rows = distinct * (work.file_rows // len(distinct))
    table = pa.table({"id": range(len(rows)), "x": rows})
    pq.write_table(table, path, work.group_rows, use_dictionary=False)


def table_of(file, copies):
    """A folder of hard links, which take no time and no further memory."""
    folder = tempfile.mkdtemp(dir=Path(file).parent)
    for n in range(copies):
        Path(folder, f"{n}.parquet").hardlink_to(file)
    return folder
