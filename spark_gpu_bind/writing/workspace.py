"""The hidden folder of an output: its claim, its record, and the pieces that await a commit."""

import contextlib
import hashlib
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from spark_gpu_bind.errors import OutputError
from spark_gpu_bind.storage.claims import CLAIM, claimed
from spark_gpu_bind.writing.driver import Driver
from spark_gpu_bind.writing.record import Record

HIDDEN = "_spark_gpu_bind"  # readers, VACUUM and remove_orphan_files all pass over such a name
_RECORD = "record.json"
_PIECE = re.compile(r"\d+-\d+-(?P<rows>\d+)-(?P<errors>\d+)\.piece")  # from PieceWriter.java
# The next call takes a folder's rows as new ones, or in the place of failed ones, or not at all.
Kind = Literal["rows", "again", "draft"]


class Piece(NamedTuple):
    """A whole Parquet file of one task's good rows between two commits, or of its failed ones."""

    path: str
    size: int
    rows: int
    errors: int


@dataclass
class Workspace:
    """Each change is made by the JVM, and only while this writer's claim stands."""

    driver: Driver
    folder: str
    claim: str
    record: Record

    @property
    def tag(self) -> str:
        """Of the Spark jobs that write this output."""
        return f"spark-gpu-bind-{hashlib.sha256(self.folder.encode()).hexdigest()[:24]}"

    @property
    def retried(self) -> str:
        """The folder of rows that were scored again, and are yet to replace the failed ones."""
        return f"{self.folder}/retried-{self.record.digest}"

    def change(self, verb: str, path: str, **given: object) -> None:
        self.driver.ask(verb, path=path, claim=self.claim, tag=self.tag, **given)

    def new_folder(self, kind: Kind) -> str:
        return f"{self.folder}/{kind}-{self.record.digest}-{uuid.uuid4().hex}"

    def pieces_in(self, folder: str) -> list[Piece]:
        return [
            Piece(f"{folder}/{name}", entry.size, int(found["rows"]), int(found["errors"]))
            for name, entry in sorted(self.driver.entries(folder).items())
            if (found := _PIECE.fullmatch(name))
        ]

    def leftovers(self, kind: Kind, record: Record) -> dict[str, int]:
        """The whole files that earlier calls left, and their sizes. Rows in them may be repeats."""
        folders = [
            f"{self.folder}/{n}" for n in self._names() if n.startswith(f"{kind}-{record.digest}")
        ]
        sizes = {}
        while folders:
            for name, entry in self.driver.entries(folder := folders.pop()).items():
                if entry.size < 0 and "=" in name:  # from Spark's writer, which has committed it
                    folders.append(f"{folder}/{name}")
                elif name.endswith((".piece", ".parquet")):
                    sizes[f"{folder}/{name}"] = entry.size
        return sizes

    def clear(self) -> None:
        for name in self._names():
            self.change("delete", f"{self.folder}/{name}")

    def _names(self) -> list[str]:
        names = self.driver.names(self.folder)
        return [n for n in names if re.match(r"(rows|again|draft|retried)-[0-9a-f]{16}", n)]

    def stored_record(self) -> Record | None:
        data = self.driver.read(path := f"{self.folder}/{_RECORD}")
        return None if data is None else Record.parse(data, path)

    def store_record(self) -> None:
        self.driver.write(draft := self.new_folder("draft"), self.record.as_bytes())
        self.change("replace", f"{self.folder}/{_RECORD}", source=draft)


@contextlib.contextmanager
def opened(driver: Driver, folder: str, output: str, record: Record) -> Iterator[Workspace]:
    def refuse() -> NoReturn:
        holders = " and ".join(filter(CLAIM.fullmatch, driver.names(folder)))
        raise OutputError(
            f"Another call is writing {output}. Wait until it ends, or end it. The claims in "
            f"{folder} are {holders}."
        )

    with claimed(driver, folder, if_in_use=refuse) as claim:
        workspace = Workspace(driver, folder, claim.path, record)
        workspace.change("take over", folder)
        yield workspace
