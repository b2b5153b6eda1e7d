"""The checkpoints of `run`: a folder for each, with a file for each rank.

    000000012-ATTEMPT/rank-0, rank-1, ...     written by the ranks, side by side
    000000012-ATTEMPT/complete.json           written last, and deleted first

A checkpoint exists once its complete.json can be parsed. Nothing is renamed or written twice.
"""

import contextlib
import hashlib
import json
import re
import tempfile
from typing import IO, Any, NamedTuple, Protocol, TypedDict, cast

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage import states
from spark_gpu_bind.storage.systems import explaining

FORMAT = 2  # in 1, `rows` and `passes` have an older form, which their readers know
KEPT = 2
_NAME, _COMPLETE = re.compile(r"\d{9}-[0-9a-f]{12}"), "complete.json"


class Files(Protocol):
    def names(self, folder: str) -> list[str]: ...
    def read(self, path: str) -> bytes | None: ...
    def copy_to(self, path: str, file: IO[bytes]) -> None: ...
    def writing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...
    def delete(self, path: str, folder: bool = False) -> None: ...


class Part(TypedDict):
    """What complete.json says of one rank."""

    form: states.Form
    sha256: str
    rows: str  # a digest of its training rows
    passes: Any  # where its batches stood


class GangCheckpoint(NamedTuple):
    name: str
    parts: list[Part]

    @property
    def number(self) -> int:
        return int(self.name.partition("-")[0])


class GangCheckpoints(NamedTuple):
    """The folder `path` of `files`, which the user called `location`. Raises ModelFileError."""

    location: str
    files: Files
    path: str

    def latest(self) -> GangCheckpoint | None:
        with explaining("read", self.location):
            return next(filter(None, map(self._complete, self._newest_first())), None)

    def write(self, name: str, rank: int, state: object) -> tuple[states.Form, str]:
        """Returns the file's form and digest."""
        with (
            explaining("write", self.location),
            self.files.writing(f"{self.path}/{name}/rank-{rank}") as file,
        ):
            digesting = _Digesting(file)
            form = states.dump(state, cast(IO[bytes], digesting))
        return form, digesting.digest.hexdigest()

    def read(
        self, checkpoint: GangCheckpoint, rank: int, device: Device, scratch: str | None
    ) -> Any:
        part, path = checkpoint.parts[rank], f"{self.path}/{checkpoint.name}"
        with tempfile.NamedTemporaryFile(dir=scratch) as file:
            with explaining("read", self.location):
                self.files.copy_to(f"{path}/rank-{rank}", file)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != part["sha256"]:
                raise ModelFileError(
                    f"{path}/rank-{rank} has changed since it was saved. Delete {path} to go back "
                    "to the checkpoint before it."
                )
            file.seek(0)
            return states.load(file.file, part["form"], device)

    def complete(self, checkpoint: GangCheckpoint) -> None:
        """Make it the latest, and then delete all but the newest few that are complete."""
        record = json.dumps({"format": FORMAT, "ranks": checkpoint.parts})
        with explaining("write", self.location):
            with self.files.writing(f"{self.path}/{checkpoint.name}/{_COMPLETE}") as file:
                file.write(record.encode())
            kept = 0
            for name in self._newest_first():
                if kept < KEPT and self._complete(name):
                    kept += 1
                else:
                    self.files.delete(f"{self.path}/{name}/{_COMPLETE}")
                    self.files.delete(f"{self.path}/{name}", folder=True)

    def _newest_first(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self.files.names(self.path)), reverse=True)

    def _complete(self, name: str) -> GangCheckpoint | None:
        try:
            record = json.loads(self.files.read(f"{self.path}/{name}/{_COMPLETE}") or b"")
        except ValueError:
            return None
        if record["format"] > FORMAT:
            raise ModelFileError(
                f"The checkpoint in {self.location} has format {record['format']}, and this "
                f"spark-gpu-bind reads formats up to {FORMAT}. Upgrade it."
            )
        return GangCheckpoint(name, record["ranks"])


class _Digesting:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def write(self, data: Any) -> int:
        view = data.raw() if hasattr(data, "raw") else data  # an array in Fortran's order
        self.digest.update(view)
        return self._file.write(view)

    def flush(self) -> None:
        pass
