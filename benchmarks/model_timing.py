"""One engine's jobs, in the process that models.py gives it."""

import contextlib
import math
import time
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from bench import python_mib, sampling
from model_engines import ENGINES, PEERS
from model_works import table_of

# A job is sized to last a little longer than it must, since the estimate is rough.
MARGIN, PROBE_SHARE = 1.12, 0.1


class Job(NamedTuple):
    rows: int
    seconds: float
    scoring_seconds: float
    # The least and the most that any copy of each row got.
    results: np.ndarray

    @property
    def rate(self):
        return self.rows / self.seconds

    @property
    def scoring_rate(self):
        return self.rows / self.scoring_seconds


def first_and_warm(name, setup, least_seconds):
    engine = ENGINES[name]
    with contextlib.contextmanager(engine.start)(setup) as job:
        latest = first = _timed(job, setup, setup.cores)
        print(f"  {name:18} first job {first.seconds:6.1f} s for {first.rows:,} rows", flush=True)
        # Rows are prepared while a model loads, so a first job's pace can be far too high.
        rate = first.scoring_rate
        if engine.group == PEERS:
            rate = min(rate, setup.work.core_rate * setup.cores)
        if engine.keeps_model:
            latest = _timed(job, setup, _files(setup, rate * least_seconds * PROBE_SHARE))
            rate = latest.scoring_rate
        # An engine that loads for each job still gets most of the time for scoring.
        start_up = min(latest.seconds - latest.rows / rate, least_seconds / 4)
        warm = _timed(job, setup, _files(setup, rate * (least_seconds * MARGIN - max(start_up, 0))))
        short = f"   SHORTER THAN {least_seconds:g} s" if warm.seconds < least_seconds else ""
        print(
            f"  {name:18} warm job  {warm.seconds:6.1f} s for {warm.rows:,} rows: "
            f"{warm.rate:,.1f} a second, {warm.scoring_rate:,.1f} from first to last batch{short}",
            flush=True,
        )
    return first, warm


def host_memory(name, setup):
    """Reading each process's memory slows a job, so these jobs are not timed."""
    with contextlib.contextmanager(ENGINES[name].start)(setup) as job:
        for files in (setup.cores, 10 * setup.cores):
            seen = [0]
            with sampling(lambda seen=seen: seen.append(python_mib())):
                rows = _timed(job, setup, files).rows
            print(f"  {name:18} {max(seen):,} MiB for {rows:,} rows", flush=True)
    return True


def _files(setup, rows):
    return max(math.ceil(rows / setup.work.file_rows), setup.cores // 2)


def _timed(job, setup, files):
    folder, start = table_of(setup.file, files), time.perf_counter()
    table = job(folder)
    seconds, file_rows = time.perf_counter() - start, setup.work.file_rows
    ids = table["id"].to_numpy()
    if np.bincount(ids).tolist() != [files] * file_rows:
        raise RuntimeError(f"Rows were lost or repeated: {len(ids)} for {files * file_rows}.")
    values = table["y"].take(ids.argsort().reshape(file_rows, files).T.ravel())
    if not pa.types.is_floating(values.type):
        values = pc.list_flatten(values)
    copies = values.to_numpy().reshape(files, -1)
    results = np.stack([copies.min(0), copies.max(0)])
    return Job(len(ids), seconds, setup.take_scoring_seconds() or seconds, results)
