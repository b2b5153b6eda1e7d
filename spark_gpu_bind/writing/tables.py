"""A Delta or Iceberg table as an output. Each commit is one of the table's own transactions."""

import re
import uuid
from collections.abc import Sequence

from pyspark.sql import DataFrame

from spark_gpu_bind import logs
from spark_gpu_bind.data.columns import column
from spark_gpu_bind.errors import OutputError, SettingError
from spark_gpu_bind.spark.java import without_java_trace
from spark_gpu_bind.writing.driver import Driver
from spark_gpu_bind.writing.function import Function
from spark_gpu_bind.writing.output import Output, files_for
from spark_gpu_bind.writing.record import column_conflict
from spark_gpu_bind.writing.workspace import HIDDEN, Piece, Workspace

log = logs.logger(__name__)
_SMALL_BYTES = 32 << 20
_SMALL_FILES_MEANWHILE, _SMALL_FILES_AT_THE_END = 100, 5
_WORK_DIR = "spark_gpu_bind.work_dir"
_PART = r"`(?:[^`]|``)+`|[\w-]+"


def quoted(*parts: str) -> str:
    if any("${" in part for part in parts):  # no quoting stops Spark from substituting it
        raise SettingError(f"Spark's SQL cannot hold the name {'.'.join(parts)}. Leave out '${{'.")
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


def table_name(text: str) -> str:
    if not isinstance(text, str) or not re.fullmatch(rf"({_PART})(\.({_PART}))*", text.strip()):
        raise SettingError(f"table is {text!r}; give a name such as 'lake.scores.people'.")
    parts = re.findall(_PART, text)
    return quoted(*(p[1:-1].replace("``", "`") if p[0] == "`" else p for p in parts))


class Table(Output):
    commits_by_job = True

    def __init__(
        self,
        driver: Driver,
        function: Function,
        name: str,
        format: str | None,
        work_dir: str | None,
    ) -> None:
        super().__init__(driver, function)
        self.name, self._small_files = name, 0
        self._same_key = " AND ".join(f"t.{n} = s.{n}" for n in map(quoted, self.key.names))
        described = driver.spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()
        facts = {row[0]: row[1] for row in described}  # those of the table follow its columns
        self._format = str(facts.get("Provider")).lower()
        if self._format not in ((format,) if format else ("delta", "iceberg")):
            raise OutputError(
                f"{name} is not a table of {format or 'Delta or Iceberg'}, but of {self._format}. "
                "Name a new table, or give a path for Parquet."
            )
        self._catalog = facts.get("Catalog") or facts["Name"].split(".")[0].strip("`")
        self._require_columns()
        self.work_dir = self._chosen(work_dir) or f"{facts['Location'].rstrip('/')}/{HIDDEN}"

    def _require_columns(self) -> None:
        def as_stored(kind: str) -> str:
            return (
                re.sub(r"\b(tiny|small)int\b", "int", kind) if self._format == "iceberg" else kind
            )

        stored = {}
        for field in self.rows().schema:
            declared = field.metadata.get("__CHAR_VARCHAR_TYPE_STRING", "")  # CHAR pads its values
            stored[field.name] = (
                declared if declared.startswith("char") else field.dataType.simpleString()
            )
        given, stored = (
            {n: as_stored(t) for n, t in c.items()} for c in (self.function.types, stored)
        )
        if conflict := column_conflict(given, stored):
            raise OutputError(f"{self.name} {conflict}. Nothing was changed.")
        self._order = list(stored)

    def _chosen(self, work_dir: str | None) -> str | None:
        """The table remembers it, so that all writers meet in one folder."""
        properties = self.driver.spark.sql(f"SHOW TBLPROPERTIES {self.name}").collect()
        known: str | None = {row[0]: row[1] for row in properties}.get(_WORK_DIR)
        if not work_dir:
            return known
        # Of its own, since several tables may be given one folder.
        folder = f"{work_dir}/{HIDDEN}_{uuid.uuid4().hex}"
        if known and known.rpartition("/")[0] != work_dir:
            raise OutputError(f"{self.name} has its work in {known}. Leave work_dir out.")
        if not known:
            if not self.rows().isEmpty():
                raise OutputError(f"{self.name} was written without a work_dir. Leave it out.")
            setting = f"'{_WORK_DIR}' = {_text(folder)}"
            self.driver.spark.sql(f"ALTER TABLE {self.name} SET TBLPROPERTIES ({setting})")
        return known or folder

    def rows(self) -> DataFrame:
        self.driver.spark.sql(f"REFRESH TABLE {self.name}")  # another driver may have written
        return self.driver.spark.table(self.name)

    def begin(self, workspace: Workspace) -> None:
        """It was created with them."""

    def worth_a_commit(self, pieces: list[Piece]) -> list[Piece]:
        return pieces  # small files are merged later

    def append(self, workspace: Workspace, rows: DataFrame, spent: Sequence[str] = ()) -> None:
        with self.driver.view(rows.select(*map(column, self._order))) as view:
            text = f"INSERT INTO {self.name} SELECT * FROM {view}"
            workspace.change("sql", workspace.folder, text=text, pieces=spent)

    def commit(self, workspace: Workspace, pieces: list[Piece]) -> None:
        size, paths = sum(piece.size for piece in pieces), [piece.path for piece in pieces]
        self.append(workspace, self.read(paths).coalesce(files_for(size)), paths)
        self._small_files += size < _SMALL_BYTES
        if self._small_files >= _SMALL_FILES_MEANWHILE:
            self._compact(workspace)

    def require_replaceable(self) -> None:
        """Any rows are, in one transaction."""

    def replace(self, workspace: Workspace, rows: DataFrame) -> None:
        with self.driver.view(rows) as view:
            text = f"MERGE INTO {self.name} t USING {view} s ON {self._same_key}"
            workspace.change("sql", workspace.folder, text=f"{text} WHEN MATCHED THEN UPDATE SET *")

    def finish(self, workspace: Workspace) -> None:
        if self._small_files >= _SMALL_FILES_AT_THE_END:
            self._compact(workspace)

    def _compact(self, workspace: Workspace) -> None:
        self._small_files, text = 0, f"OPTIMIZE {self.name}"
        if self._format == "iceberg":
            text = f"CALL {quoted(self._catalog)}.system.rewrite_data_files({_text(self.name)})"
        try:
            workspace.change("sql", workspace.folder, text=text)
        except OutputError as error:
            cause = without_java_trace(error).splitlines()[0]
            log.warning("%s has all its rows, but its files were not merged. %s", self.name, cause)

    def forget(self, workspace: Workspace) -> None:
        """Its columns are its own, and were compared."""


def _text(value: str) -> str:
    """As a literal of SQL."""
    return "'" + re.sub(r"[\\'{]", r"\\\g<0>", value) + "'"
