"""The checkpoints of `run`: a whole folder for each, with a file for each rank.

000000012-ATTEMPT/rank-0, rank-1, ...     written by the ranks, side by side
000000012-ATTEMPT/complete.json           see whole.py
000000012-ATTEMPT/finished/PROGRAM-RANK   empty: that rank's function returned after this save
runs/000000003-RUN                        empty: the third run that has used the folder
"""

import hashlib
import pickle
import re
import tempfile
from collections import Counter
from typing import IO, Any, NamedTuple, TypedDict

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage import states
from spark_gpu_bind.storage.systems import FileSystem, explaining
from spark_gpu_bind.storage.whole import WholeFolder

FORMAT = 2  # in 1, `rows` and `passes` have an older form, which their readers know
KEPT = 2
_NAME = re.compile(r"\d{9}-[0-9a-f]{12}")


class Part(TypedDict):
    """What complete.json says of one rank."""

    form: states.Form
    sha256: str
    rows: str  # a digest of its training rows
    passes: Any  # where its batches stood


class GangCheckpoint(NamedTuple):
    name: str
    parts: list[Part]
    program: str = ""  # the fingerprint of the function that saved it; format 1 has none

    @property
    def number(self) -> int:
        return int(self.name.partition("-")[0])


class GangCheckpoints(NamedTuple):
    """The folder `path` of `files`, which the user called `location`. Raises ModelFileError."""

    location: str
    files: FileSystem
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
            form = states.dump(state, digesting)
        return form, digesting.digest.hexdigest()

    def read(
        self, checkpoint: GangCheckpoint, rank: int, device: Device, scratch: str | None
    ) -> object:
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

    def folder(self, name: str) -> WholeFolder:
        return WholeFolder(self.files, f"{self.path}/{name}")

    def complete(self, checkpoint: GangCheckpoint) -> None:
        record = {"format": FORMAT, "ranks": checkpoint.parts, "program": checkpoint.program}
        with explaining("write", self.location):
            self.folder(checkpoint.name).complete(record)
        self.prune()

    def prune(self) -> None:
        """Delete all but the newest few that are complete."""
        with explaining("write", self.location):
            kept = 0
            for name in self._newest_first():
                if kept < KEPT and self._complete(name):
                    kept += 1
                else:
                    self.folder(name).delete()

    def mark_finished(self, name: str, program: str, rank: int) -> None:
        with explaining("write", self.location):
            self.files.write(f"{self.path}/{name}/finished/{program}-{rank}", b"")

    def finished_by(self, checkpoint: GangCheckpoint) -> set[str]:
        """The programs that have returned on every rank, with this as their last checkpoint."""
        with explaining("read", self.location):
            marks = self.files.names(f"{self.path}/{checkpoint.name}/finished")
        counts = Counter(mark.partition("-")[0] for mark in marks)
        return {program for program, ranks in counts.items() if ranks == len(checkpoint.parts)}

    def runs(self) -> list[str]:
        """The ids of the runs that have used the folder, in order."""
        with explaining("read", self.location):
            names = filter(_NAME.fullmatch, self.files.names(f"{self.path}/runs"))
            return [name.partition("-")[2] for name in sorted(names)]

    def add_run(self, run: str) -> str:
        """Make it the last of `runs`. Returns the path of the file that says so."""
        path = f"{self.path}/runs/{len(self.runs()) + 1:09d}-{run}"
        with explaining("write", self.location):
            self.files.write(path, b"")
        return path

    def _newest_first(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self.files.names(self.path)), reverse=True)

    def _complete(self, name: str) -> GangCheckpoint | None:
        if (record := self.folder(name).record()) is None:
            return None
        if record["format"] > FORMAT:
            raise ModelFileError(
                f"The checkpoint in {self.location} has format {record['format']}, and this "
                f"spark-gpu-bind reads formats up to {FORMAT}. Upgrade it."
            )
        return GangCheckpoint(name, record["ranks"], record.get("program", ""))


class _Digesting:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def write(self, data: bytes | pickle.PickleBuffer) -> int:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data  # in Fortran's order
        self.digest.update(view)
        return self._file.write(view)

    def flush(self) -> None:
        pass
