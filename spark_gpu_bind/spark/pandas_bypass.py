"""Before Spark 4.1, a UDF's batches pass through pandas, which changes values. These do not."""

import functools
import threading
from collections.abc import Iterator

import pyarrow as pa

from spark_gpu_bind import patches

_SERIALIZER = "pyspark.ArrowStreamPandasUDFSerializer"
_WHOLE = "spark_gpu_bind_whole"
_reading = threading.local()


def from_spark(inputs: Iterator[object]) -> Iterator[list[pa.Array]]:
    """Each batch's columns. Read them on a thread that ends with the task."""
    _install()
    _reading.raw = isinstance(inputs, map)  # or else Spark has chained another UDF before this
    for batch in inputs:
        yield list(map(_as_arrow, batch if isinstance(batch, tuple) else [batch]))


def to_spark(array: pa.Array) -> object:
    """The pandas object that Spark asks for. It sends the array itself."""
    import pandas as pd

    if pa.types.is_struct(array.type):
        fields = map(pd.arrays.ArrowExtensionArray, array.flatten())
        names = [field.name for field in array.type]
        carrier = pd.DataFrame(dict(zip(names, fields, strict=True)), copy=False)
    else:
        carrier = pd.Series(pd.arrays.ArrowExtensionArray(array), copy=False)
    vars(carrier)[_WHOLE] = array
    return carrier


def _as_arrow(column: object) -> pa.Array:
    column = getattr(column, _WHOLE, column)
    if hasattr(column, "columns"):
        column = pa.RecordBatch.from_pandas(column, preserve_index=False).to_struct_array()
    elif hasattr(column, "iloc"):
        column = pa.array(column)
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


@functools.cache
def _install() -> None:
    from pyspark.sql.pandas import serializers

    stock = vars(serializers)["ArrowStreamPandasUDFSerializer"]
    read, write = stock.arrow_to_pandas, stock._create_batch

    def arrow_to_pandas(self: object, column: object, *others: object) -> object:
        return column if getattr(_reading, "raw", False) else read(self, column, *others)

    def create_batch(self: object, series: object) -> object:
        whole = getattr(series[0], _WHOLE, None) if isinstance(series, tuple) else None
        return write(self, series) if whole is None else pa.record_batch([whole], ["_0"])

    patches.install(f"{_SERIALIZER}.arrow_to_pandas", stock, arrow_to_pandas)
    patches.install(f"{_SERIALIZER}._create_batch", stock, create_batch)
