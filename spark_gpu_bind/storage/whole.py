"""How a checkpoint's folder of files appears whole, or not at all, on any store.

Its files are written first, and then complete.json with their checksums. That record is also the
first to be deleted. Nothing is renamed or written twice, so a writer may be killed at any step.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from spark_gpu_bind.storage.systems import FileSystem

Files = Mapping[str, bytes]
_RECORD = "complete.json"


class WholeFolder(NamedTuple):
    system: FileSystem
    path: str

    def record(self) -> dict[str, Any] | None:
        """None unless the folder is whole."""
        try:
            return dict(json.loads(self.system.read(f"{self.path}/{_RECORD}") or b""))
        except ValueError:
            return None

    def complete(self, record: Mapping[str, object]) -> None:
        """Make it whole, once its files are written. `record` holds their checksums."""
        self.system.write(f"{self.path}/{_RECORD}", json.dumps(record).encode())

    def delete(self) -> None:
        self.system.delete(f"{self.path}/{_RECORD}")
        with contextlib.suppress(Exception):  # what remains counts for nothing
            self.system.delete(self.path, folder=True)

    @contextlib.contextmanager
    def deleted_on_failure(self) -> Iterator[None]:
        """What a failed save wrote may be what fills the disk."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self.delete()
            raise

    def write(self, files: Files) -> None:
        """All the steps, for files that one process has in memory."""
        with self.deleted_on_failure():
            for name, data in files.items():
                self.system.write(f"{self.path}/{name}", data)
            self.complete({"sha256": {name: _checksum(data) for name, data in files.items()}})

    def read(self) -> Files | None:
        """What `write` was given. None unless all of it is there, unchanged."""
        if (record := self.record()) is None:
            return None
        files = {name: self.system.read(f"{self.path}/{name}") or b"" for name in record["sha256"]}
        checksums = {name: _checksum(data) for name, data in files.items()}
        return files if checksums == record["sha256"] else None


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
