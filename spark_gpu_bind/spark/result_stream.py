"""Spark's worker sends results when 64 KB have gathered, which can take a slow model an hour."""

import functools
from collections.abc import Iterable, Iterator
from typing import IO

from spark_gpu_bind import patches


@functools.cache
def flush_each_batch() -> None:
    """For the rest of this worker's life. Call it before the task's function starts."""
    from pyspark.sql.pandas import serializers

    stock = vars(serializers)["ArrowStreamSerializer"]  # the base of every version's serializer
    write = stock.dump_stream

    def dump_stream(self: object, iterator: Iterable[object], stream: IO[bytes]) -> object:
        return write(self, _flushing(iterator, stream), stream)

    patches.install("pyspark.ArrowStreamSerializer.dump_stream", stock, dump_stream)


def _flushing(batches: Iterable[object], stream: IO[bytes]) -> Iterator[object]:
    for batch in batches:
        yield batch
        stream.flush()
