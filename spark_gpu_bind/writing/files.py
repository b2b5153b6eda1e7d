"""A folder of Parquet files as an output. The driver commits, and needs no task for it."""

import re
import time

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_gpu_bind.errors import OutputError
from spark_gpu_bind.writing.driver import Driver, unique_name
from spark_gpu_bind.writing.function import Function
from spark_gpu_bind.writing.output import Output
from spark_gpu_bind.writing.workspace import HIDDEN, Kind, Piece, Workspace

_OURS = re.compile(r"part-[0-9a-f-]{36}\.parquet")  # as Store.java names them
_HARMLESS = re.compile(rf"\..*|_SUCCESS|{HIDDEN}.*")
_FILE_BYTES, _MOST_PIECES = 32 << 20, 1000  # as in MergedFile.java
_LONGEST_WAIT_SECONDS = 3600.0


def require_nothing_else(folder: str, names: list[str]) -> None:
    if others := sorted(name for name in names if not _HARMLESS.fullmatch(name)):
        raise OutputError(
            f"{folder} holds something that write_resumable did not put there: "
            f"{', '.join(others[:3])}{', ...' * (len(others) > 3)}. Name a new folder, or move "
            "that away. Nothing was changed."
        )


class Files(Output):
    """No store swaps many files for one at once, so pieces are merged before readers see them.

    They wait until they are worth a file of their own. Adding them to an earlier file would hide
    them from a stream, which reads each name once.
    """

    commits_by_job = False

    def __init__(
        self, driver: Driver, function: Function, folder: str, kind: Kind = "rows"
    ) -> None:
        super().__init__(driver, function)
        self.name, self.work_dir = folder, f"{folder}/{HIDDEN}"
        self.kind_of_pieces = kind
        self._began = self._committed = time.monotonic()
        require_nothing_else(folder, [n for n in driver.names(folder) if not _OURS.fullmatch(n)])

    def _files(self) -> list[str]:
        return [f"{self.name}/{n}" for n in self.driver.names(self.name) if _OURS.fullmatch(n)]

    def rows(self) -> DataFrame:
        if not self._files():
            return self.function.without_rows()
        self.driver.spark.catalog.refreshByPath(self.name)  # the user may have cached it
        return self.read([self.name])

    def begin(self, workspace: Workspace) -> None:
        if self._files():
            return
        folder = workspace.new_folder("draft")
        with self.driver.view(self.function.without_rows().select("*", F.lit(False))) as view:
            workspace.change("empty", draft := f"{folder}/empty", view=view)
        self._publish(workspace, [draft])

    def is_worth_a_commit(self, pieces: list[Piece]) -> bool:
        """The waits grow, so that the first rows show at once and the files are few."""
        wait = min((self._committed - self._began) / 2, _LONGEST_WAIT_SECONDS)
        fill_a_file = len(pieces) >= _MOST_PIECES or sum(p.size for p in pieces) >= _FILE_BYTES
        return fill_a_file or time.monotonic() - self._committed >= wait

    def commit(self, workspace: Workspace, pieces: list[Piece]) -> None:
        self._publish(workspace, [piece.path for piece in pieces])
        self._committed = time.monotonic()

    def append(self, workspace: Workspace, rows: DataFrame) -> None:
        rows.write.parquet(folder := workspace.new_folder("draft"))
        self._publish(workspace, self._written_in(folder))

    def _publish(self, workspace: Workspace, paths: list[str]) -> None:
        workspace.change("publish", self.name, pieces=paths)

    def _written_in(self, folder: str) -> list[str]:
        return [f"{folder}/{n}" for n in self.driver.names(folder) if n.startswith("part-")]

    def replace(self, workspace: Workspace, rows: DataFrame) -> None:
        """A row stays with its file's others, so that one file is swapped for one."""
        file, drafts = unique_name(), workspace.new_folder(self.kind_of_pieces)
        file_name = F.substring_index(F.input_file_name(), "/", -1).alias(file)
        placed = self.key.with_value(rows, self.rows(), file_name)
        if not (names := [name for (name,) in placed.select(file).distinct().collect()]):
            return
        beside = self.read(f"{self.name}/{name}" for name in names).select("*", file_name)
        whole = self.key.matched(beside, "anti", rows).union(placed).repartition(file)
        whole.write.option("maxRecordsPerFile", 0).partitionBy(file).parquet(drafts)
        for name in names:
            (draft,) = self._written_in(f"{drafts}/{file}={name}")
            if self.name.startswith("file:"):
                workspace.change("replace", f"{self.name}/{name}", source=draft)
            else:  # after a kill between the two, the draft is a leftover
                workspace.change("delete", f"{self.name}/{name}")
                self._publish(workspace, [draft])

    def finish(self, workspace: Workspace) -> None:
        self.driver.spark.catalog.refreshByPath(self.name)

    def forget(self, workspace: Workspace) -> None:
        for file in self._files():
            workspace.change("delete", file)
