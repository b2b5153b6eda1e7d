"""The driver's part in the checkpoints of `run`: taking their folder, and reading the last."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.gang.rank.checkpoints import CheckpointFolder
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.storage.fingerprint import fingerprint
from spark_gpu_bind.storage.gang_checkpoints import GangCheckpoints
from spark_gpu_bind.storage.locations import PathLike, is_remote, locate
from spark_gpu_bind.storage.systems import Hadoop, explaining

# This driver's runs. A rank's claim would stop a second one only once that had got its GPUs.
_in_use: dict[str, CheckpointFolder] = {}


@contextlib.contextmanager
def folder_for_run(
    given: PathLike | None, spark: SparkSession, function: object
) -> Iterator[CheckpointFolder | None]:
    """Raises ModelFileError for a folder that cannot be used."""
    if given is None:
        yield None
        return
    folder = _resolved(given, spark, fingerprint(function)[:16])
    if _in_use.setdefault(folder.path, folder) is not folder:
        folder.refuse_second()
    try:
        yield folder
    finally:
        del _in_use[folder.path]


def _resolved(given: PathLike, spark: SparkSession, program: str) -> CheckpointFolder:
    if is_connect(spark) and is_remote(given):
        folder = CheckpointFolder(os.fspath(given), os.fspath(given).rstrip("/"), "", program)
    else:
        location, system, path = locate(given, spark)
        with explaining("open", location):
            system.names(path)
        if not isinstance(system, Hadoop):
            return CheckpointFolder(location, path, None, program)
        folder = CheckpointFolder(location, system.uri(path), system.settings(), program)
    if java_parts.obstacle(spark, java_parts.Part.FILES):
        raise ModelFileError(
            f"Ranks reach {folder.location} through this package's Java, which this session cannot "
            "load. Give a checkpoint_dir that is mounted on every host."
        )
    return folder


def load_checkpoint(checkpoint_dir: PathLike, rank: int = 0) -> Any:
    """Read what a rank of `run` saved last. It needs no GPU, and no Spark session.

    A checkpoint is a pickle, so load only those that you trust.

    Args:
        checkpoint_dir: The folder that `run` was given.
        rank: Whose state to read.

    Returns:
        The state, with its arrays on the host. None if there is no checkpoint.

    Raises:
        ModelFileError: The checkpoint cannot be read, or has no such rank.
    """
    rank = settings.count("rank", rank, least=0)
    folder = GangCheckpoints(*locate(checkpoint_dir, SparkSession.getActiveSession()))
    if (latest := folder.latest()) is None:
        return None
    if rank >= len(latest.parts):
        raise ModelFileError(
            f"rank is {rank}; the checkpoint has ranks 0 to {len(latest.parts) - 1}."
        )
    return folder.read(latest, rank, CPU, None)
