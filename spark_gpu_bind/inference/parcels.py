"""Values pass between a task, its preparers and a shared model in memory files without names.

Such a file counts against the container's memory and not against /dev/shm. Only those that were
handed its descriptor can read it, and it goes when they do.
"""

import itertools
import mmap
import os
import pickle
import weakref
from typing import BinaryIO, Generic, Self, TypeVar

import numpy as np
import pyarrow as pa

from spark_gpu_bind import processes

T = TypeVar("T")
_ALIGNMENT = 64
_NAME = "spark-gpu-bind-parcel"


class Parcel(Generic[T]):
    """One pickled value, or one table. Arrays are copied on the way in, and not on the way out.

    Filling one again saves the cost of new pages, but changes what was opened from it.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = processes.memory_file(_NAME) if descriptor is None else descriptor
        self._closing = weakref.finalize(self, os.close, self.descriptor)

    def return_to(self, spare: list["Parcel[T]"]) -> None:
        """Once nothing refers to this object, its file goes there to be filled again."""
        self._closing.detach()
        weakref.finalize(self, lambda file: spare.append(Parcel(file)), self.descriptor)

    @classmethod
    def of(cls, value: T) -> Self:
        return cls().filled(value)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def filled(self, value: T) -> Self:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        chunks = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        with self._from_start() as file:
            for chunk in [np.array([len(chunks), *map(len, chunks)], np.int64).data, *chunks]:
                file.write(chunk)
                file.write(bytes(-chunk.nbytes % _ALIGNMENT))
            if buffers:
                file.truncate()  # or each would keep the memory of the largest that it ever held
        return self

    def filled_with_table(self, table: pa.Table) -> Self:
        """Pickled, a slice would carry the whole of its table."""
        with self._from_start() as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)
        return self

    def _from_start(self) -> BinaryIO:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return open(self.descriptor, "wb", closefd=False)

    def open_table(self) -> pa.Table:
        memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(memory)).read_all()

    def open(self) -> T:
        """A fresh value at each call: what is written to its arrays stays with them."""
        memory = memoryview(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY))
        numbers = memory.cast("q")
        sizes = [8 * (numbers[0] + 1), *numbers[1 : numbers[0] + 1]]
        starts = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        _, pickled, *buffers = (memory[at : at + n] for n, at in zip(sizes, starts, strict=False))
        value: T = pickle.loads(pickled, buffers=buffers)
        return value
