"""Spark sends broadcast changes per connection, but a task may run in any worker.

So the front keeps the connection's full table, and each worker is brought in line with it.
"""

import os
import pickletools
from typing import IO

from spark_gpu_bind import processes
from spark_gpu_bind.errors import ProtocolError
from spark_gpu_bind.executor.protocol.header import TaskHeader
from spark_gpu_bind.spark.worker_internals import connect_to_jvm


class _Copying:
    def __init__(self, source: IO[bytes], target: IO[bytes]) -> None:
        self._source, self._target = source, target

    def read(self, size: int) -> bytes:
        self._target.write(data := self._source.read(size))
        return data

    def readline(self) -> bytes:
        self._target.write(data := self._source.readline())
        return data


class BroadcastTable:
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        self._decrypted: dict[int, IO[bytes]] = {}

    def apply(self, header: TaskHeader) -> None:
        for broadcast in header.removed_broadcasts:
            self.paths.pop(broadcast, None)
            if file := self._decrypted.pop(broadcast, None):
                file.close()
        self.paths |= {key: path for key, path in header.added_broadcasts.items() if path}
        if header.decryption_server:
            stream, connection = connect_to_jvm(*header.decryption_server)
            with connection, stream:
                for broadcast in header.added_broadcasts:
                    self._receive(broadcast, stream)
                stream.write(b"1")

    def _receive(self, broadcast: int, stream: IO[bytes]) -> None:
        if int.from_bytes(stream.read(8), "big") != broadcast:
            raise ProtocolError(f"Spark did not send encrypted broadcast {broadcast}. Retry.")
        # In memory only, since it is encrypted on disk.
        file = self._decrypted[broadcast] = os.fdopen(processes.memory_file("broadcast"), "wb")
        # The stream has no lengths. Walking the opcodes finds the end without unpickling.
        for _ in pickletools.genops(_Copying(stream, file)):  # type: ignore[arg-type]
            pass
        file.flush()
        self.paths[broadcast] = f"/proc/{os.getpid()}/fd/{file.fileno()}"

    def close(self) -> None:
        for file in self._decrypted.values():
            file.close()
