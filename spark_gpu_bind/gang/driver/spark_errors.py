"""Spark's account of a failed job, for a failure that no rank reported."""

from spark_gpu_bind.driver.jobs import own_error_in
from spark_gpu_bind.errors import GpuBindError, GpuFailedError, PreflightError, RankError
from spark_gpu_bind.spark.java import without_java_trace

# Spark gives these failures no class. Only its own opening words count: data may be quoted later.
_ABORTED = "Job aborted due to stage failure: "
_RANK_FAILED = "Could not recover from a failed barrier ResultStage"
_NO_PROFILES = "TaskResourceProfiles are only supported"
_ROWS_LOST = "Rows for a rank were lost"  # from jvm/parts/blocks/BlockFetch.java


def found_by_spark(error: BaseException | None) -> GpuBindError | None:
    """Lost rows, or a GPU that the hook refused. The ranks see only the consequences."""
    own = own_error_in(error) if error else None
    if isinstance(own, RankError) and str(own).startswith(_ROWS_LOST):
        return RankError(str(own), kind="died")
    return own if isinstance(own, GpuFailedError) else None


def explained(error: BaseException) -> BaseException:
    """An error in the input's own stages stays as it is."""
    if own := own_error_in(error):
        return own
    text = without_java_trace(error)
    opening, _, reason = text.partition(_ABORTED)
    if _NO_PROFILES in opening:
        return PreflightError(
            "Tasks hold fractions of a GPU, and this cluster cannot give one stage whole GPUs. "
            "Set the task's GPU amount to 1."
        )
    if reason.startswith(_RANK_FAILED):
        cause = f"A rank failed before it could report. Spark says: {text[-2000:]}"
        return RankError(cause, kind="raised" if "PythonException" in reason else "died")
    return error
