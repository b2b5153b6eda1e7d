"""`write_resumable`: passes over the missing rows, until the output has every key."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from spark_gpu_bind import settings
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.writing import workspace as workspaces
from spark_gpu_bind.writing.destinations import Location, output_at
from spark_gpu_bind.writing.driver import Driver
from spark_gpu_bind.writing.files import Files
from spark_gpu_bind.writing.function import Function
from spark_gpu_bind.writing.keys import Census, Key
from spark_gpu_bind.writing.output import Output
from spark_gpu_bind.writing.passes import Pass, failure
from spark_gpu_bind.writing.progress import Progress
from spark_gpu_bind.writing.record import Record

_FRUITLESS_PASSES = 3


@dataclass(frozen=True)
class WriteSummary:
    """What one call of `write_resumable` did. `written` and `skipped` add up to the input's rows.

    Attributes:
        written: The rows that this call scored and committed, with an error or without.
        skipped: The input's rows that the output already had.
        failed: How many of the written rows have an error.
        failed_before: How many of the skipped rows have an error. `retry_errors` scores them again.
    """

    written: int
    skipped: int
    failed: int
    failed_before: int


def write_resumable(
    df: DataFrame,
    function: Callable[[DataFrame], DataFrame],
    path: Location | None = None,
    *,
    key: str | Sequence[str],
    commit_seconds: float = 60,
    version: str | None = None,
    retry_errors: bool = False,
    error_col: str | None = None,
    format: str | None = None,
    table: str | None = None,
    work_dir: Location | None = None,
    progress: bool = True,
) -> WriteSummary:
    """Score the rows that an output lacks, and commit them as they come.

    Run the same call after any failure, or when the input has grown. Each key ends up in the output
    once, and readers never see a row that is half written or repeated.

    Args:
        df: All rows that the output should have.
        function: Takes a DataFrame of some of those rows, and gives one row for each, with its key
            unchanged. It is called to plan queries, several times.
        path: The output's folder, on a file system that Spark reaches.
        key: The column, or the columns, that tell rows apart. No value may be null or repeat.
        commit_seconds: How often each task keeps its rows. A kill loses about this much work.
        version: The model's name. An output that has rows refuses any other.
        retry_errors: Also score the rows that the output holds with an error, and replace them.
        error_col: A column of the function's own that is not null where a row failed. A scorer's
            error column is found without it. Pass it from the first call on.
        format: "parquet", "delta" or "iceberg". By default it is the existing output's, and Parquet
            for a new path.
        table: The name of a Delta or Iceberg table, in place of `path`.
        work_dir: For a table whose own folder Spark cannot write files in: a folder that it can.
            The table remembers it.
        progress: Show a bar in a terminal or a notebook, and elsewhere print a line every 30 s.

    Returns:
        The numbers of rows that were written, skipped and failed.

    Raises:
        DataError: A key is null or repeats, or the function does not keep each key once.
        OutputError: The output holds something else, has a live writer, or cannot be written.
        ScoringError: The job failed. What it committed is kept.
    """
    commit_seconds = settings.seconds("commit_seconds", commit_seconds)
    retry_errors = settings.flag("retry_errors", retry_errors)
    progress = settings.flag("progress", progress)
    if not callable(function):
        raise SettingError(f"function is {function!r}; give one that takes and gives a DataFrame.")
    if not isinstance(version, str | int | None):
        raise SettingError(f"version is {version!r}; give the model's name as text.")
    if getattr(df, "isStreaming", True) is not False:
        raise DataError("df must be a Spark DataFrame, and not a stream. Use spark.read.")
    driver = Driver(df.sparkSession)
    scoring = Function(driver, function, df, Key(df, key), error_col)
    if retry_errors and not scoring.errors:
        raise SettingError(
            "retry_errors finds no column of errors in what the function gives. Pass error_col= "
            "to the scorer's with_column, or name a column of your own with error_col= here."
        )
    output = output_at(driver, scoring, path, table, format, work_dir)
    record = Record(scoring.key.names, None if version is None else str(version), scoring.types)
    with workspaces.opened(driver, output.work_dir, output.name, record) as workspace:
        output.agree_on_record(workspace)
        return _Call(output, workspace, commit_seconds).write(df, retry_errors, progress)


class _Call:
    _progress: Progress

    def __init__(self, output: Output, workspace: workspaces.Workspace, seconds: float) -> None:
        self._output, self._workspace, self._seconds = output, workspace, seconds
        self._key, self._has_error = output.key, output.function.has_error
        self._written = self._failed = 0

    def write(self, rows: DataFrame, retry_errors: bool, shown: bool) -> WriteSummary:
        for output in self._output, self._retried():
            output.take_leftovers(self._workspace)
        self._replace_failed_rows()
        census = self._census(rows, self._output)
        self._output.begin(self._workspace)
        retried = census.failed if retry_errors else 0
        skipped = census.total - census.missing - retried
        self._progress = Progress(census.total, skipped, shown)
        with contextlib.closing(self._progress):
            if retried:  # first, so that a row which fails in this call is not scored twice in it
                self._retry(rows, census)
            self._fill(self._output, rows, census)
        self._workspace.clear()
        self._output.finish(self._workspace)
        return WriteSummary(self._written, skipped, self._failed, census.failed - retried)

    def _retry(self, rows: DataFrame, census: Census) -> None:
        """The new rows gather in an output of their own, so that each is tried once."""
        self._output.require_replaceable()
        failed = self._output.rows().where(self._has_error)
        again = self._key.among(rows, failed, census.failed, census, self._slots())
        self._fill(self._retried(), again, census._replace(missing=census.failed, stored=0))
        self._replace_failed_rows()

    def _fill(self, output: Output, rows: DataFrame, census: Census) -> None:
        fruitless = 0
        while census.missing:
            job = Pass(output, self._workspace, self._seconds)
            job.run(self._key.missing(rows, output.rows(), census, self._slots()), self._show)
            self._written, self._failed = self._written + job.rows, self._failed + job.errors
            self._show(0, 0)
            if job.rows == census.missing and not job.lost:
                return
            if (fruitless := 0 if job.rows else fruitless + 1) == _FRUITLESS_PASSES:
                if job.lost:
                    raise failure(job.lost)
                raise DataError(
                    f"{census.missing:,} rows are missing, but {fruitless} passes found none of "
                    "them: the input gives other keys each time that it is read. Save it first."
                )
            had_all = job.rows > census.missing and not job.lost
            census = self._census(rows, output)
            if had_all:  # the input grows meanwhile, and might do so for ever
                return

    def _show(self, rows: int, errors: int) -> None:
        self._progress.show(self._written + rows, self._failed + errors)

    def _census(self, rows: DataFrame, output: Output) -> Census:
        return self._key.census(rows, output.rows(), self._has_error)

    def _retried(self) -> Output:
        return Files(self._output.driver, self._output.function, self._workspace.retried, "again")

    def _replace_failed_rows(self) -> None:
        """Also with those that a killed call had scored again."""
        if self._output.driver.names(self._workspace.retried):
            self._output.replace(self._workspace, self._retried().rows())
        self._workspace.clear()

    def _slots(self) -> int:
        conf = self._output.driver.spark.conf
        if str(conf.get("spark.dynamicAllocation.enabled", "false")).lower() == "true":
            return int(str(conf.get("spark.sql.shuffle.partitions")))  # more tasks bring executors
        return max(int(self._output.driver.ask("slots")), 1)
