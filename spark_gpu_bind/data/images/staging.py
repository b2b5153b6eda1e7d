"""A column of files, made ready on the host. Each is checked for the GPU, or decoded by a core."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind.data.images import jpeg, pillow
from spark_gpu_bind.data.images.spec import Images
from spark_gpu_bind.data.protocols import HostArray
from spark_gpu_bind.errors import DataError, SettingError

DECODED = -1
_NICENESS = 5  # the thread that feeds the GPU must not wait for a core


class Encoded(NamedTuple):
    block: int
    start: int
    end: int
    header: jpeg.Header


@dataclass(frozen=True)
class Pictures:
    """A batch for the GPU's decoder. It pickles as a few large buffers, and plain numbers."""

    images: Images
    blocks: list[NDArray[np.uint8]]  # files, end to end
    table: NDArray[np.int64]  # for each row, a flat `Encoded` and its `Framing`
    pixels: NDArray[np.uint8]  # of the rows in block DECODED, by `start`, with the channels last

    @property
    def batch_bytes(self) -> int:
        return len(self.table) * self.images.row_bytes

    def addresses(self) -> NDArray[np.int64]:
        """Each file's address in this process, and its size. A decoded row's mean nothing."""
        bases = np.array([*(block.ctypes.data for block in self.blocks), 0], np.int64)
        blocks, starts, ends = self.table.T[:3]
        return np.stack([bases[blocks] + starts, ends - starts], 1)

    def file(self, row: int) -> NDArray[np.uint8]:
        block, start, end = map(int, self.table[row, :3].tolist())
        return self.blocks[block][start:end]


class Stager:
    def __init__(self, images: Images, cores: int) -> None:
        pillow.require_pillow()
        self._images = images
        self._threads = ThreadPoolExecutor(cores, "spark-gpu-bind-image", _step_back)

    def runs(
        self, column: pa.ChunkedArray, share_for_cores: float = 0
    ) -> Iterator[tuple[int, Pictures | HostArray | DataError]]:
        """In order: each run of good files, and each bad one, after its number of rows."""
        blocks, files = _files(column)
        share = share_for_cores if self._images.decoder == "auto" else 0
        # Spread evenly from a random start, so that batches of few rows give their share too.
        turns = np.floor(np.arange(len(files) + 1) * share + os.urandom(1)[0] / 256)
        rows = [
            self._threads.submit(self._decoded, file)
            if for_cores or not (header := self._header(file))
            else Encoded(*place, header)
            for (file, place), for_cores in zip(files, np.diff(turns).tolist(), strict=True)
        ]
        run: list[Encoded | NDArray[np.uint8]] = []
        for row in rows:
            made = row if isinstance(row, Encoded) else row.result()
            if not isinstance(made, DataError):
                run.append(made)
                continue
            if run:
                yield len(run), self._joined(run, blocks)
            yield 1, made
            run = []
        if run:
            yield len(run), self._joined(run, blocks)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _header(self, file: memoryview | None) -> jpeg.Header | None:
        header = jpeg.plain_header(file) if file and self._images.uses_gpu else None
        return (
            header if header and header.height * header.width <= self._images.max_pixels else None
        )

    def _decoded(self, file: memoryview | None) -> NDArray[np.uint8] | DataError:
        try:
            return pillow.decoded(self._images, file)
        except DataError as error:
            return error

    def _joined(
        self, run: list[Encoded | NDArray[np.uint8]], blocks: list[NDArray[np.uint8]]
    ) -> Pictures | HostArray:
        images, done = self._images, [row for row in run if not isinstance(row, Encoded)]
        pixels = np.stack(done) if done else np.empty((0, *images.crop, 3), np.uint8)
        if not images.uses_gpu:
            return as_batch(images, pixels)
        numbers = iter(range(len(done)))
        table = np.array(
            [
                (*row[:3], *row.header, *images.framing(*row.header.upright))
                if isinstance(row, Encoded)
                else (DECODED, next(numbers), 0, *images.crop, 1, *images.crop, 0, 0)
                for row in run
            ],
            np.int64,
        )
        needed = []
        for number, block in enumerate(blocks):  # only the bytes that this run has
            own = table[:, 0] == number
            start, end = (table[own, 1].min(), table[own, 2].max()) if own.any() else (0, 0)
            table[own, 1:3] -= start
            needed.append(block[start:end])
        return Pictures(images, needed, table, pixels)


def as_batch(images: Images, pixels: NDArray[np.uint8]) -> HostArray:
    """With the channels first, and scaled."""
    planes = pixels.transpose(0, 3, 1, 2)
    if images.levels is None:
        return np.ascontiguousarray(planes)
    return np.stack([levels[planes[:, n]] for n, levels in enumerate(images.levels)], 1)


def require_files(kind: pa.DataType, title: str) -> None:
    if kind not in (pa.binary(), pa.large_binary(), pa.null()):
        raise SettingError(
            f"Images takes each file's bytes, but column {title!r} is of type {kind}. Read files "
            "with spark.read.format('binaryFile'), and pass its column `content`."
        )


def _files(
    column: pa.ChunkedArray,
) -> tuple[list[NDArray[np.uint8]], list[tuple[memoryview | None, tuple[int, int, int]]]]:
    """The column's blocks of bytes, and each file with its place in them. Nothing is copied."""
    blocks, files = [], []
    for number, chunk in enumerate(each for each in column.chunks if len(each)):
        _, offsets, data = (chunk := chunk.cast(pa.large_binary())).buffers()
        blocks.append(np.frombuffer(data or b"", np.uint8))
        ends = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset).tolist()
        view, valid = blocks[-1].data, chunk.is_valid().to_pylist()
        files += [
            (view[start:end] if here else None, (number, start, end))
            for here, start, end in zip(valid, ends, ends[1:], strict=False)
        ]
    return blocks, files


def _step_back() -> None:
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)  # on Linux, this thread's alone
