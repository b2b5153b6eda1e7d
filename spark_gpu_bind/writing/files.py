"""A folder of Parquet files as an output. The driver commits, and needs no task for it."""

import re
import time

from pyspark.sql import Column, DataFrame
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


def _by_failure(pieces: list[Piece]) -> dict[bool, list[Piece]]:
    groups: dict[bool, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.errors > 0, []).append(piece)
    return groups


def _file_name() -> Column:
    return F.substring_index(F.input_file_name(), "/", -1)


class Files(Output):
    """No store swaps many files for one at once, so pieces are merged before readers see them.

    They wait until they are worth a file of their own. Adding them to an earlier file would hide
    them from a stream, which reads each name once. Failed rows have files of their own, so that a
    retry never takes a good row from readers.
    """

    commits_by_job = False

    def __init__(
        self, driver: Driver, function: Function, folder: str, kind: Kind = "rows"
    ) -> None:
        super().__init__(driver, function)
        self.name, self.work_dir = folder, f"{folder}/{HIDDEN}"
        self.kind_of_pieces = kind
        self._began = time.monotonic()
        self._committed = dict.fromkeys((False, True), self._began)  # by whether rows have failed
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

    def worth_a_commit(self, pieces: list[Piece]) -> list[Piece]:
        groups = _by_failure(pieces).items()
        return [p for failed, group in groups if self._is_due(failed, group) for p in group]

    def _is_due(self, failed: bool, pieces: list[Piece]) -> bool:
        """The waits grow, so that the first rows show at once and the files are few."""
        wait = min((self._committed[failed] - self._began) / 2, _LONGEST_WAIT_SECONDS)
        fill_a_file = len(pieces) >= _MOST_PIECES or sum(p.size for p in pieces) >= _FILE_BYTES
        return fill_a_file or time.monotonic() - self._committed[failed] >= wait

    def commit(self, workspace: Workspace, pieces: list[Piece]) -> None:
        for failed, group in _by_failure(pieces).items():
            self._publish(workspace, [piece.path for piece in group])
            self._committed[failed] = time.monotonic()

    def append(self, workspace: Workspace, rows: DataFrame) -> None:
        for drafts in self._drafted(workspace, rows):
            self._publish(workspace, drafts)

    def _publish(self, workspace: Workspace, paths: list[str]) -> None:
        workspace.change("publish", self.name, pieces=paths)

    def _drafted(self, workspace: Workspace, rows: DataFrame) -> list[list[str]]:
        """The files of the good rows, and those of the failed ones. A kill makes them leftovers."""
        folder, failed = workspace.new_folder(self.kind_of_pieces), unique_name()
        rows.withColumn(failed, self.function.has_error).write.partitionBy(failed).parquet(folder)
        groups = [name for name in self.driver.names(folder) if name.startswith(failed)]
        return [self._written_in(f"{folder}/{name}") for name in groups]

    def _written_in(self, folder: str) -> list[str]:
        return [f"{folder}/{n}" for n in self.driver.names(folder) if n.startswith("part-")]

    def require_replaceable(self) -> None:
        """A swap would hide good rows, and readers keep an overwritten file's old length."""
        if mixed := self._mixed_files():
            raise OutputError(
                f"retry_errors cannot take the failed rows out of {self.name}/{min(mixed)} without "
                "disturbing its good ones. The call that wrote it did not set them apart, as when "
                "it lacked error_col. Copy the good rows to a new output, with write_resumable("
                "good, lambda rows: rows, new_path) and the same key and version. Then run this "
                "call on that output."
            )

    def _mixed_files(self) -> list[str]:
        rows = self.rows().select(_file_name().alias("file"), self.function.has_error.alias("e"))
        mixed = rows.groupBy("file").agg((F.min("e") != F.max("e")).alias("mix")).where("mix")
        return [row.file for row in mixed.collect()]

    def replace(self, workspace: Workspace, rows: DataFrame) -> None:
        """The failed rows go before their successors come, so that no key shows twice."""
        file, failed = unique_name(), self.rows().where(self.function.has_error)
        placed = self.key.with_value(rows, failed, _file_name().alias(file))
        # A killed call may have had another error_col than this one.
        placed = placed.where(~F.col(file).isin(self._mixed_files()))
        paths = [f"{self.name}/{name}" for (name,) in placed.select(file).distinct().collect()]
        if not paths:
            return
        not_retried = self.key.matched(self.read(paths), "anti", rows)
        successors = self._drafted(workspace, placed.drop(file).union(not_retried))
        for path in paths:
            workspace.change("delete", path)
        for drafts in successors:
            self._publish(workspace, drafts)

    def finish(self, workspace: Workspace) -> None:
        self.driver.spark.catalog.refreshByPath(self.name)

    def forget(self, workspace: Workspace) -> None:
        for file in self._files():
            workspace.change("delete", file)
