"""`run`: the user's function on several GPUs at once, started again if a rank is lost."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeVar, cast

from pyspark.sql import DataFrame

from spark_gpu_bind import settings
from spark_gpu_bind.driver.jobs import active_session
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.gang.driver import rows
from spark_gpu_bind.gang.driver.checkpoints import folder_for_run
from spark_gpu_bind.gang.driver.launch import launch
from spark_gpu_bind.gang.driver.restarts import with_restarts
from spark_gpu_bind.gang.network import Network
from spark_gpu_bind.gang.options import (
    DEFAULT_SLOT_WAIT_SECONDS,
    DEFAULT_TIMEOUT_SECONDS,
    GangOptions,
)
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.gang.rank.program import Program
from spark_gpu_bind.storage.locations import PathLike

T = TypeVar("T")
_REPLACEMENT_SECONDS = 600.0  # for a new executor to take a lost one's place


def run(
    fn: Callable[[RankContext], T],
    df: DataFrame | None = None,
    workers: int = 1,
    *,
    device: Literal["cuda", "cpu"] = "cuda",
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    wait_for_slots: float = DEFAULT_SLOT_WAIT_SECONDS,
    network: Network | None = None,
    balance: bool = True,
    memory_budget: int | None = None,
    direct_read: bool = True,
    share_gpus: bool = False,
    progress: bool = True,
    validation: DataFrame | None = None,
    checkpoint_dir: PathLike | None = None,
    max_restarts: int = 0,
) -> list[T]:
    """Call `fn(ctx)` on several ranks at once, one to a GPU, and return what they return.

    Each rank's process ends with the call, so a run leaves nothing to later tasks.

    Args:
        fn: Takes a `RankContext`. Its result may take 1 GiB, and must hold no GPU array.
        df: Rows to share among the ranks, which read them with `ctx.batches`.
        workers: The number of ranks.
        device: "cpu" runs the ranks without GPUs.
        timeout: Seconds for which a rank may make no progress.
        wait_for_slots: Seconds to wait for another executor. The first gets at least 60, as does
            each under dynamic allocation.
        network: The addresses and ports on which the driver and the ranks meet.
        balance: Whether to spread the rows evenly, in an order that depends on their contents
            alone. If not, partition i goes to rank i mod workers, in its own order.
        memory_budget: Bytes of rows that a rank keeps in memory; the rest goes to local disk. By
            default a quarter of the host's memory, divided by `workers` (at most 8).
        direct_read: Whether rows travel through mapped memory, or the slower Arrow batches.
        share_gpus: Whether ranks may share a GPU.
        progress: Whether to show a progress bar.
        validation: More rows, with the columns of `df`, for `ctx.batches(split="validation")`.
        checkpoint_dir: A folder for `ctx.save_checkpoint`, as a path that all hosts share or a
            Hadoop URI.
        max_restarts: How many times to call `fn` again after a rank, an executor or a GPU is lost.

    Returns:
        The results in rank order. A rank that calls `sys.exit(0)` gives None.

    Raises:
        RankError: A rank raised, died or stalled. This package's own errors keep their class,
            and an error in computing `df` stays Spark's.
        PreflightError: The cluster cannot run that many ranks at once.
        NoGpuError: `device` is "cuda", and Spark gives tasks no GPU.
        ModelFileError: `checkpoint_dir` cannot be used, is in use by another run, or holds a
            checkpoint of other rows or a finished run of another `fn`.
        SettingError: An argument is out of range.
    """
    if not callable(fn) or not (df is None or hasattr(df, "mapInArrow")):
        raise SettingError("Call run(function, dataframe, workers=N); the DataFrame is optional.")
    if validation is not None and (df is None or not hasattr(validation, "mapInArrow")):
        raise SettingError("Give `validation` as a DataFrame, beside the one to train on.")
    max_restarts = settings.count("max_restarts", max_restarts, least=0)
    options = GangOptions(
        workers, device, timeout, wait_for_slots, network or Network(), memory_budget, progress,
        share_gpus, max_restarts > 0,
    )  # fmt: skip
    balance, mapped = settings.flag("balance", balance), settings.flag("direct_read", direct_read)
    spark = active_session() if df is None else df.sparkSession
    patient = max(options.wait_for_slots, min(options.timeout, _REPLACEMENT_SECONDS))

    def attempt(restarts: int) -> list[T]:
        planned = rows.plan(spark, df, validation, options.workers, balance, mapped)
        if folder and folder.hadoop_settings is not None:
            planned = rows.with_executor_files(planned)
        own = replace(options, wait_for_slots=patient) if restarts else options
        return cast(list[T], launch(Program(fn, folder), planned, own, _warn, fresh_workers=True))

    with folder_for_run(checkpoint_dir, spark, fn) as folder:
        return with_restarts(attempt, max_restarts, has_checkpoints=folder is not None)


def _warn(relayed: bytes) -> None:
    warnings.warn(relayed.decode(), stacklevel=1)
