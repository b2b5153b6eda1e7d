"""A few files in a folder, replaced together: a reader gets all the old ones or all the new.

    claim the folder -> copy the old files into one archive -> write -> delete the archive

While a whole archive is there, readers use it, so a save may fail or be killed at any step. Nothing
is renamed, so object stores, links and mount points need no care, and other files are left alone.

Earlier versions may save to the same folder, so the archive's name and form must not change.
"""

import contextlib
import io
import posixpath
import zipfile
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.claims import CLAIM, claimed
from spark_gpu_bind.storage.locations import PathLike, locate
from spark_gpu_bind.storage.systems import FileSystem, explaining
from spark_gpu_bind.storage.whole import Files

log = logs.logger(__name__)
T = TypeVar("T")
_ARCHIVE = ".spark-gpu-bind-previous.zip"
_FORMAT_1_COPY = ".spark-gpu-bind-previous"  # beside the folder, if a save of format 1 was killed
_LAPSE_SECONDS = 600  # earlier versions do not renew their claims, and count on this long
_READINGS = 50


class _Writer(NamedTuple):
    """Changes nothing once its claim is lost: the files are then another save's."""

    system: FileSystem
    require_held: Callable[[], None]

    def write(self, path: str, data: bytes) -> None:
        self.require_held()
        self.system.write(path, data)

    def delete(self, path: str, folder: bool = False) -> None:
        self.require_held()
        self.system.delete(path, folder=folder)


class Folder:
    """The files called `names` in the folder at `location`.

    Args:
        location: A path or a URI.
        spark: The session whose Hadoop settings reach it, if any.
        names: Every file that may be saved, in the order in which they are read.

    Raises:
        ModelFileError: Here and in each method, when the file system fails.
    """

    def __init__(
        self, location: PathLike, spark: SparkSession | None, names: Sequence[str]
    ) -> None:
        self.location, self._system, self._path = locate(location, spark)
        self._names = names

    def read(self, parse: Callable[[Files], T]) -> T:
        """What `parse` makes of the files that exist.

        `parse` must refuse, with ModelFileError, files that do not belong together. They are then
        read again, for as long as someone seems to be saving.
        """
        with explaining("read", self.location):
            try:
                self._system.names(self._path)
            except NotADirectoryError:
                return parse({})
            except Exception as error:  # a store may allow reading and not listing
                log.debug("Cannot list %s: %s", self._path, error)
        last: object = None
        for _ in range(_READINGS):
            files = None
            with contextlib.suppress(ModelFileError):
                return parse(files := self._current())
            with explaining("read", self.location):
                saving = any(map(CLAIM.fullmatch, self._system.names(self._path)))
            if last == [files] and not saving:
                break
            last = [files]
        return parse(self._current())

    def replace(self, files: Files, approve: Callable[[Files], None]) -> None:
        """Save `files` in place of the old ones.

        If the folder holds anything, `approve` is called with the old files, and may raise.
        """
        system, path, archive = self._system, self._path, f"{self._path}/{_ARCHIVE}"
        with explaining("write", self.location):
            system.names(path)  # refuses a plain file
            with claimed(system, path, lapse=_LAPSE_SECONDS) as require_held:
                writer, unfinished = _Writer(system, require_held), self._archived()
                old = self._in_place() if unfinished is None else unfinished
                if old or (unfinished is None and self._holds_anything()):
                    approve(old)
                if unfinished is None:
                    self._archive(writer, old)
                try:
                    self._write(writer, files)
                except BaseException:
                    with contextlib.suppress(Exception):  # or else the archive stays, and is read
                        self._write(writer, old)
                        writer.delete(archive)
                    raise
                writer.delete(archive)
                with contextlib.suppress(Exception):
                    writer.delete(path + _FORMAT_1_COPY, folder=True)

    def _current(self) -> Files:
        with explaining("read", self.location):
            return self._in_place() if (old := self._archived()) is None else old

    def _archived(self) -> Files | None:
        """None unless it is whole. Its index comes last, and each file has a checksum."""
        data = self._system.read(f"{self._path}/{_ARCHIVE}") or b""
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {name: archive.read(name) for name in self._names if name in archive.namelist()}
        return None

    def _archive(self, writer: _Writer, files: Files) -> None:
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        try:
            writer.write(f"{self._path}/{_ARCHIVE}", data.getvalue())
        except BaseException:
            with contextlib.suppress(Exception):  # it may be what fills the disk
                writer.delete(f"{self._path}/{_ARCHIVE}")
            raise

    def _in_place(self) -> Files:
        if not (files := self._files_in(self._path)):
            with contextlib.suppress(Exception):  # the user's rights may end at the folder
                return self._files_in(self._path + _FORMAT_1_COPY)
        return files

    def _files_in(self, folder: str) -> Files:
        found = {name: self._system.read(f"{folder}/{name}") for name in self._names}
        return {name: data for name, data in found.items() if data is not None}

    def _holds_anything(self) -> bool:
        """A first save that failed leaves empty folders behind."""
        ours = {posixpath.dirname(name) for name in self._names}
        return any(
            self._system.names(f"{self._path}/{name}") if name in ours else True
            for name in self._system.names(self._path)
            if name != _ARCHIVE and not CLAIM.fullmatch(name)
        )

    def _write(self, writer: _Writer, files: Files) -> None:
        # Deleted first: a hard link elsewhere keeps its bytes, and old and new never lie together.
        for name in self._names:
            folder, file = posixpath.split(f"{self._path}/{name}")
            writer.delete(f"{folder}/{file}")
            writer.delete(f"{folder}/.{file}.crc")  # Hadoop's checksum of the old bytes
        for name, data in files.items():
            writer.write(f"{self._path}/{name}", data)
