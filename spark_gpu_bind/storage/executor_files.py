"""A rank's way to any Hadoop file system: through its own executor's JVM, and not the driver.

jvm/parts/files/ is the other end. So ranks need no libhdfs, and no keys of their own.
"""

import contextlib
import io
import socket
from collections.abc import Iterator
from typing import IO, ClassVar

_DONE, _ABSENT = 0, -1


class ExecutorFiles:
    """Paths are whole URIs. `settings` is the driver's Hadoop XML, or empty for the executor's."""

    address: ClassVar[str] = ""  # a port and a secret, which come with the rank's rows

    def __init__(self, settings: str) -> None:
        self._settings = settings

    def names(self, folder: str) -> list[str]:
        listing = io.BytesIO()
        self._fetch("list", folder, listing)
        return listing.getvalue().decode().split("/")[:-1]

    def modified(self, path: str) -> float | None:
        return None  # the JVM's end does not tell

    def read(self, path: str) -> bytes | None:
        return data.getvalue() if self._fetch("read", path, data := io.BytesIO()) else None

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as stream:
            stream.write(data)

    def copy_to(self, path: str, file: IO[bytes]) -> None:
        if not self._fetch("read", path, file):
            raise FileNotFoundError(f"{path} is absent")

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        with self._request("write", path) as server:
            with server.makefile("wb") as stream:
                yield stream
            if not _answer(server, io.BytesIO()):
                raise FileNotFoundError(f"{path} cannot be created")

    def delete(self, path: str, folder: bool = False) -> None:
        self._fetch("delete", path, io.BytesIO())

    def _fetch(self, verb: str, path: str, into: IO[bytes]) -> bool:
        with self._request(verb, path) as server:
            return _answer(server, into)

    def _request(self, *texts: str) -> socket.socket:
        port, secret = self.address.split()
        server = socket.create_connection(("127.0.0.1", int(port)), timeout=None)
        parts = [text.encode() for text in (self._settings, *texts)]
        server.sendall(secret.encode() + b"".join(len(part).to_bytes(4) + part for part in parts))
        return server


def _answer(server: socket.socket, into: IO[bytes]) -> bool:
    """False if the file is absent."""
    server.shutdown(socket.SHUT_WR)
    with server.makefile("rb") as stream:
        while (size := int.from_bytes(head := stream.read(4), signed=True)) > 0:
            into.write(stream.read(size))
        if len(head) < 4 or size not in (_DONE, _ABSENT):
            raise OSError(stream.read().decode() or "the executor's JVM gave no answer")
    return size == _DONE
