"""The few things that are asked of a file system. Renaming is not one: stores differ too much."""

import contextlib
import io
import shutil
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Protocol

from spark_gpu_bind.errors import GpuBindError, ModelFileError

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject, JVMView
    from pyarrow import fs


class SmallFiles(Protocol):
    """Paths are literal text. Another process may delete any file at any moment."""

    def names(self, folder: str) -> list[str]:
        """What a folder holds; nothing if it is absent. Raises NotADirectoryError for a file."""

    def modified(self, path: str) -> float | None:
        """Seconds by the store's own clock, or None if the file is absent or it cannot tell."""

    def read(self, path: str) -> bytes | None:
        """A file's bytes, or None if it is absent."""

    def write(self, path: str, data: bytes) -> None:
        """Create a file and the folders above it. Readers may see it half written."""

    def delete(self, path: str, folder: bool = False) -> None:
        """Delete a file, or a folder and all in it, if it exists."""


class FileSystem(SmallFiles, Protocol):
    def copy_to(self, path: str, file: IO[bytes]) -> None:
        """Copy a file of any size to an empty local one, which has a name."""

    def writing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """As `write`, for a stream."""


class Hadoop:
    """A file system that the driver's JVM reaches."""

    def __init__(self, jvm: "JVMView", system: "JavaObject", settings: "JavaObject") -> None:
        self._jvm, self._settings = jvm, settings
        self._system, self._path = system, jvm.org.apache.hadoop.fs.Path
        self._all_bytes = jvm.org.apache.commons.io.IOUtils.toByteArray

    def uri(self, path: str) -> str:
        return str(self._system.makeQualified(self._at(path)).toString())

    def settings(self) -> str:
        """As Hadoop's XML."""
        self._settings.writeXml(text := self._jvm.java.io.StringWriter())
        return str(text.toString())

    def _at(self, path: str) -> object:
        return self._path(None, None, path)  # the one form in which a colon is only a colon

    @contextlib.contextmanager
    def _unless_absent(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            java = getattr(error, "java_exception", None)
            kind = java.getClass().getSimpleName() if java is not None else ""
            if kind not in ("FileNotFoundException", "NoSuchFileException"):
                raise

    def names(self, folder: str) -> list[str]:
        with self._unless_absent():
            if self._system.getFileStatus(self._at(folder)).isFile():
                raise NotADirectoryError("it is a file, not a folder")
            return [
                entry.getPath().getName() for entry in self._system.listStatus(self._at(folder))
            ]
        return []

    def modified(self, path: str) -> float | None:
        with self._unless_absent():
            return float(self._system.getFileStatus(self._at(path)).getModificationTime()) / 1000
        return None

    def read(self, path: str) -> bytes | None:
        with self._unless_absent(), contextlib.closing(self._system.open(self._at(path))) as stream:
            return bytes(self._all_bytes(stream))
        return None

    def write(self, path: str, data: bytes) -> None:
        with contextlib.closing(self._system.create(self._at(path))) as stream:
            stream.write(data)

    def copy_to(self, path: str, file: IO[bytes]) -> None:
        source, target = self._system.open(self._at(path)), self._jvm.java.io.FileOutputStream
        self._jvm.org.apache.hadoop.io.IOUtils.copyBytes(source, target(file.name), 1 << 20, True)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        yield (data := io.BytesIO())
        self.write(path, data.getvalue())

    def delete(self, path: str, folder: bool = False) -> None:
        if not self._system.delete(self._at(path), folder) and self._system.exists(self._at(path)):
            raise OSError(f"{path} could not be deleted")


class Arrow:
    """The local disk; and any store for Spark Connect clients and programs without Spark."""

    def __init__(self, system: "fs.FileSystem") -> None:
        self._system = system

    def names(self, folder: str) -> list[str]:
        from pyarrow import fs

        if self._system.get_file_info(folder).is_file:
            raise NotADirectoryError("it is a file, not a folder")
        entries = self._system.get_file_info(fs.FileSelector(folder, allow_not_found=True))
        return [entry.base_name for entry in entries]

    def modified(self, path: str) -> float | None:
        nanoseconds = self._system.get_file_info(path).mtime_ns
        return None if nanoseconds is None else float(nanoseconds) / 1e9

    def read(self, path: str) -> bytes | None:
        with (
            contextlib.suppress(FileNotFoundError),
            self._system.open_input_stream(path, compression=None) as stream,
        ):
            return bytes(stream.read())
        return None

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as stream:
            stream.write(data)

    def copy_to(self, path: str, file: IO[bytes]) -> None:
        with self._system.open_input_stream(path, compression=None) as stream:
            shutil.copyfileobj(stream, file, 1 << 20)

    def writing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        # An object store needs no folders, and making one takes the right to the whole bucket.
        if self._system.type_name not in ("s3", "gcs"):
            self._system.create_dir(path.rpartition("/")[0] or "/")
        stream: IO[bytes] = self._system.open_output_stream(path, compression=None)
        return stream

    def delete(self, path: str, folder: bool = False) -> None:
        try:
            (self._system.delete_dir if folder else self._system.delete_file)(path)
        except OSError:
            if self._system.get_file_info(path).type.name != "NotFound":
                raise


@contextlib.contextmanager
def explaining(action: str, location: str) -> Iterator[None]:
    """Turn whatever a file system raises into a ModelFileError that names the place."""
    try:
        yield
    except GpuBindError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split("\n\tat ")[0].split())[:500]
        raise ModelFileError(
            f"Cannot {action} {location!r}: {cause}. What was saved there before is unchanged. "
            "Check the path, its permissions and the free space."
        ) from None
