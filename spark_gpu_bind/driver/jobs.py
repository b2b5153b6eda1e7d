"""A Spark action that runs in the background and can be cancelled, and its errors in short."""

import contextlib
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from pyspark import InheritableThread
from pyspark.sql import SparkSession

from spark_gpu_bind import errors
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.spark.java import without_java_trace

T = TypeVar("T")
_CANCEL_SECONDS = 5.0
# Spark Connect puts the class of a Java error before its text, in brackets.
_OUR_ERROR = re.compile(r"^\s*(?:.*: |\([\w.]+\) )?spark_gpu_bind\.errors\.(\w+): ", re.MULTILINE)
_CHAINED = re.compile(
    r"^(?:During handling of the above exception|The above exception was the direct cause).*:$",
    re.MULTILINE,
)


def active_session() -> SparkSession:
    try:
        return SparkSession.active()
    except Exception:
        raise errors.PreflightError("No Spark session is running. Create one first.") from None


class BackgroundJob(Generic[T]):
    def __init__(
        self, spark: SparkSession, action: Callable[[], T], tags: Sequence[str] = ()
    ) -> None:
        self._spark = spark
        self._tag = f"spark-gpu-bind-{uuid.uuid4().hex}"
        self.result: T | None = None
        self.error: BaseException | None = None
        self._done = threading.Event()
        connect = is_connect(spark)
        inherited_tags = spark.getTags() if connect else set()

        def perform() -> None:
            try:
                for tag in {*inherited_tags, *tags, self._tag}:
                    (spark.addTag if connect else spark.sparkContext.addJobTag)(tag)
                self.result = action()
            except BaseException as error:
                self.error = error
            finally:
                self._done.set()

        # It keeps the caller's job group and scheduler pool.
        (threading.Thread if connect else InheritableThread)(target=perform, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    def ends_within(self, seconds: float) -> bool:
        """It is cancelled if it does not, or if the wait is interrupted."""
        try:
            return self.wait(seconds)
        finally:
            self.cancel()

    def cancel(self) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        # Repeated, because Spark may not have been given the job yet.
        while not self._done.is_set() and time.monotonic() < deadline:
            with contextlib.suppress(Exception):  # the session may be gone
                if is_connect(self._spark):
                    self._spark.interruptTag(self._tag)
                else:
                    self._spark.sparkContext.cancelJobsWithTag(self._tag)
            self.wait(0.25)


def own_error_in(error: BaseException) -> errors.GpuBindError | None:
    """The error of this package that a task raised, taken out of Spark's wrapping."""
    # Only the last of a chain: the task's code may have caught ours and raised its own.
    text = _CHAINED.split(str(error))[-1]
    if found := _OUR_ERROR.search(text):
        return rebuild_error(found[1], without_java_trace(text[found.end() :]))
    return None


def rebuild_error(name: str, message: str) -> errors.GpuBindError | None:
    kind = getattr(errors, name, None)
    known = isinstance(kind, type) and issubclass(kind, errors.GpuBindError)
    return kind(message) if kind and known else None
