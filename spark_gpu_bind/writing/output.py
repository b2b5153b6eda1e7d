"""What a folder of Parquet and a table have in common."""

import abc
import re
from collections.abc import Iterable

from pyspark.sql import DataFrame

from spark_gpu_bind.errors import OutputError
from spark_gpu_bind.writing.driver import Driver
from spark_gpu_bind.writing.function import Function
from spark_gpu_bind.writing.record import Record
from spark_gpu_bind.writing.workspace import Kind, Piece, Workspace

_FILE_BYTES = 256 << 20


class Output(abc.ABC):
    name: str
    work_dir: str
    commits_by_job: bool  # and so needs a task slot for it
    kind_of_pieces: Kind = "rows"

    def __init__(self, driver: Driver, function: Function) -> None:
        self.driver, self.function, self.key = driver, function, function.key

    @abc.abstractmethod
    def rows(self) -> DataFrame:
        """Those that are committed now."""

    @abc.abstractmethod
    def begin(self, workspace: Workspace) -> None:
        """Let readers find the columns."""

    @abc.abstractmethod
    def worth_a_commit(self, pieces: list[Piece]) -> list[Piece]:
        """The others wait for more. They are safe meanwhile."""

    @abc.abstractmethod
    def append(self, workspace: Workspace, rows: DataFrame) -> None:
        """Commit rows whose keys the output lacks."""

    @abc.abstractmethod
    def commit(self, workspace: Workspace, pieces: list[Piece]) -> None:
        """Show these rows to readers, and delete the pieces. Never give a piece twice."""

    @abc.abstractmethod
    def require_replaceable(self) -> None:
        """Refuse a retry that readers of the good rows would notice."""

    @abc.abstractmethod
    def replace(self, workspace: Workspace, rows: DataFrame) -> None:
        """Put these in the place of the failed rows with their keys. It may be repeated."""

    @abc.abstractmethod
    def finish(self, workspace: Workspace) -> None:
        """After the last commit."""

    @abc.abstractmethod
    def forget(self, workspace: Workspace) -> None:
        """Remove all trace of the columns of an output that has no rows."""

    def agree_on_record(self, workspace: Workspace) -> None:
        """An output without rows takes any, so that a first call that failed can be corrected."""
        stored: Record | None = workspace.stored_record()
        if stored and not (conflict := workspace.record.conflict_with(stored)):
            self.function.put_in_order(list(stored.columns))
            return
        if not self.rows().select().isEmpty() or (stored and workspace.leftovers("rows", stored)):
            if not stored:
                conflict = (
                    f"holds rows, but {workspace.folder} has no record of the model that made "
                    "them. Name a new output"
                )
            raise OutputError(f"{self.name} {conflict}. Nothing was changed.")
        self.forget(workspace)
        workspace.clear()
        workspace.store_record()

    def take_leftovers(self, workspace: Workspace) -> None:
        """A killed call's pieces may have waited long for their commit, or have had it."""
        if sizes := workspace.leftovers(self.kind_of_pieces, workspace.record):
            rows = self.read(sizes).dropDuplicates(self.key.names)
            rows = self.key.matched(rows, "anti", self.rows())
            self.append(workspace, rows.repartition(files_for(sum(sizes.values()))))

    def read(self, paths: Iterable[str]) -> DataFrame:
        """A file that was passed over would have its rows scored and written again."""
        reader = self.driver.spark.read.schema(self.function.schema)
        reader = reader.options(ignoreCorruptFiles=False, ignoreMissingFiles=False)
        return reader.parquet(*map(literal, paths))


def files_for(size: int) -> int:
    return size // _FILE_BYTES + 1


def literal(path: str) -> str:
    """Spark's readers take a path for a pattern."""
    return re.sub(r"[\\{}\[\]*?]", r"\\\g<0>", path)
