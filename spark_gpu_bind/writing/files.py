"""A folder of Parquet files as an output. The driver commits, and needs no task for it."""

import re
import uuid

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_gpu_bind.data.columns import column
from spark_gpu_bind.errors import OutputError
from spark_gpu_bind.writing.driver import Driver, unique_name
from spark_gpu_bind.writing.function import Function
from spark_gpu_bind.writing.output import Output
from spark_gpu_bind.writing.workspace import HIDDEN, Piece, Workspace

_OURS = re.compile(r"part-[0-9a-f-]{36}\.parquet")  # as Store.java names them
_HARMLESS = re.compile(rf"\..*|_SUCCESS|{HIDDEN}.*")


def require_nothing_else(folder: str, names: list[str]) -> None:
    if others := sorted(name for name in names if not _HARMLESS.fullmatch(name)):
        raise OutputError(
            f"{folder} holds something that write_resumable did not put there: "
            f"{', '.join(others[:3])}{', ...' * (len(others) > 3)}. Name a new folder, or move "
            "that away. Nothing was changed."
        )


class Files(Output):
    commits_by_job = False

    def __init__(self, driver: Driver, function: Function, folder: str) -> None:
        super().__init__(driver, function)
        self.name, self.work_dir = folder, f"{folder}/{HIDDEN}"
        self._open: str | None = None  # takes small pieces. No file of an earlier call does.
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
        self._open = f"part-{uuid.uuid4()}.parquet"
        workspace.change("replace", f"{self.name}/{self._open}", source=draft)

    def commit(self, workspace: Workspace, pieces: list[Piece]) -> None:
        paths = [piece.path for piece in pieces]
        self._open = workspace.change("publish", self.name, pieces=paths, open=self._open)

    def replace(self, workspace: Workspace, rows: DataFrame) -> None:
        """A row stays in its file, so that one rename swaps the old for the new."""
        file, drafts = unique_name(), workspace.new_folder("draft")
        file_name = F.substring_index(F.input_file_name(), "/", -1).alias(file)
        keys = {name: unique_name() for name in self.key.names}
        places = self.rows().select(*(column(n).alias(a) for n, a in keys.items()), file_name)
        placed = rows.join(places, [column(n) == F.col(a) for n, a in keys.items()])
        placed = placed.drop(*keys.values())
        if not (names := [name for (name,) in placed.select(file).distinct().collect()]):
            return
        beside = self.read(f"{self.name}/{name}" for name in names).select("*", file_name)
        whole = self.key.matched(beside, "anti", rows).union(placed).repartition(file)
        whole.write.option("maxRecordsPerFile", 0).partitionBy(file).parquet(drafts)
        for name in names:
            folder = f"{drafts}/{file}={name}"
            (draft,) = (each for each in self.driver.names(folder) if each.startswith("part-"))
            workspace.change("replace", f"{self.name}/{name}", source=f"{folder}/{draft}")

    def finish(self, workspace: Workspace) -> None:
        self.driver.spark.catalog.refreshByPath(self.name)

    def forget(self, workspace: Workspace) -> None:
        for file in self._files():
            workspace.change("delete", file)
