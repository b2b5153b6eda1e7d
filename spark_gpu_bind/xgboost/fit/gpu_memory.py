"""Whether a fit's rows fit on the GPUs, and what to say when they did not."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import DataError, GpuMemoryError, SettingError
from spark_gpu_bind.executor.pool.worker import end_idle_neighbours
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.schema import Feature
from spark_gpu_bind.xgboost.fit.statistics import Findings

_TRAINING_BYTES_PER_ROW = 64  # gradients, predictions and row indices
_USABLE_SHARE, _SMALL_SHARE = 0.8, 0.25
_OUT_OF_MEMORY = ("out of memory", "cudaErrorMemoryAllocation", "Memory allocation error")


def free_bytes(target: NumpyFormat) -> int | None:
    """None on the CPU."""
    return target.library.cuda.runtime.memGetInfo()[0] if target.device.is_gpu else None


def make_room(rows: int, features: Sequence[Feature], target: NumpyFormat) -> None:
    """End the GPU's idle workers, unless the rows need only a small part of what they leave."""
    width = sum(feature.width or 0 for feature in features)
    needed = rows * (4 * width + _quantised_row_bytes(width))
    if (free := free_bytes(target)) is not None and needed > _SMALL_SHARE * free:
        end_idle_neighbours()


class Paging(NamedTuple):
    """How external memory uses a GPU: our batches, and XGBoost's iterator and matrix."""

    batch_bytes: int
    iterator: dict[str, int]
    matrix: dict[str, float]


def paging(free: int, total: int) -> Paging:
    """XGBoost sizes its pages and its cache by the card's total memory, however little is free."""
    crowded = free < _USABLE_SHARE * total and library.is_at_least(library.xgboost(), (3, 1))
    on_host = {"cache_host_ratio": 1.0} if crowded else {}
    return Paging(free // 32, {"min_cache_page_bytes": free // 16}, on_host)


def needs_external_memory(
    asked: bool | None, encoder: Encoder, findings: Sequence[Findings]
) -> bool:
    """Judged from every rank's findings, so that all ranks agree."""
    external = asked
    if external is None:
        row_bytes = _quantised_row_bytes(encoder.width)
        external = not encoder.sparse and any(
            (found.rows + found.held_out) * row_bytes > _USABLE_SHARE * found.free_bytes
            for found in findings
            if found.free_bytes
        )
        if external:
            print("The rows do not fit in GPU memory; using XGBoost's external memory.")
    if external:
        library.require_version(library.xgboost(), (3, 0), "External memory")
        if encoder.sparse and findings[0].free_bytes:
            raise SettingError(
                "On a GPU, XGBoost's external memory takes no sparse rows. Pass sparse=False "
                "or external_memory=False."
            )
        if findings[0].free_bytes:
            _require_rows_on_every_rank(findings)
    return external


def _require_rows_on_every_rank(findings: Sequence[Findings]) -> None:
    """XGBoost would fail a check of its own on `row_stride`, after sketching all the rows."""
    counts = {
        "training": [found.rows for found in findings],
        "validation": [found.held_out for found in findings],
    }
    for kind, rows in counts.items():
        if any(rows) and not all(rows):
            raise DataError(
                f"Rank {rows.index(0)} has no {kind} rows, which XGBoost's external memory cannot "
                "take on a GPU. Use fewer workers, or spread the rows with balance=True."
            )


@contextlib.contextmanager
def explaining_exhaustion(context: RankContext, encoder: Encoder, external: bool) -> Iterator[None]:
    """Turn running out of GPU memory into a GpuMemoryError that says what to change."""
    free, total = encoder.target.library.cuda.runtime.memGetInfo()
    try:
        yield
    except Exception as error:
        from_cupy = isinstance(error, encoder.target.library.cuda.memory.OutOfMemoryError)
        if not (from_cupy or any(sign in str(error) for sign in _OUT_OF_MEMORY)):
            raise
        needed = context.rows * _quantised_row_bytes(encoder.width)
        raise GpuMemoryError(
            f"{context.device.name} ran out of memory. It had {free >> 20} of {total >> 20} MiB "
            f"free; this rank's {context.rows} rows of {encoder.width} features take up to "
            f"{needed >> 20} MiB, and histograms come on top. Add workers, "
            f"{'' if external else 'pass external_memory=True, '}lower max_bin or max_depth, or "
            f"end other processes on the GPU. Cause: {str(error).strip()[:300]}"
        ) from None


def _quantised_row_bytes(width: int) -> int:
    return 2 * width + _TRAINING_BYTES_PER_ROW
