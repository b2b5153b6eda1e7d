"""Before Spark 4.1, a column function's batches are pandas objects and not Arrow's."""

from typing import Any

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_gpu_bind.data.columns import is_vector
from spark_gpu_bind.spark.arrow_types import arrow_type

_VECTOR_PARTS = (
    T.StructType()
    .add("type", T.ByteType())
    .add("size", T.IntegerType())
    .add("indices", T.ArrayType(T.IntegerType()))
    .add("values", T.ArrayType(T.DoubleType()))
)


def from_pandas(values: Any) -> pa.Array:
    if values.ndim == 2:
        fields = [from_pandas(values[name]) for name in values.columns]
        # pandas has no null struct: a null vector arrives as a row of nulls.
        absent = fields[0].is_null() if list(values.columns[:2]) == ["type", "size"] else None
        return pa.StructArray.from_arrays(fields, list(values.columns), mask=absent)
    first = values.first_valid_index() if values.dtype == object else None
    if first is not None and (udt := getattr(values[first], "__UDT__", None)):
        return pa.array([udt.toInternal(value) for value in values], arrow_type(udt.sqlType()))
    array = pa.array(values, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def as_pandas_would(column: pa.Array) -> pa.Array:
    """Integers with a null become floats, so that the route does not change what a model gets."""
    if column.null_count and pa.types.is_integer(column.type):
        return column.cast(pa.float64(), safe=False)
    return column


def without_vectors(kind: T.DataType) -> T.DataType:
    """A pandas UDF cannot return a vector, so it returns the struct that Spark stores one as."""
    if is_vector(kind):
        return _VECTOR_PARTS
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(without_vectors(kind.elementType), kind.containsNull)
    if isinstance(kind, T.StructType):
        return T.StructType(
            [
                T.StructField(f.name, without_vectors(f.dataType), f.nullable, f.metadata)
                for f in kind
            ]
        )
    return kind


def with_vectors(results: Column, kind: T.DataType) -> Column:
    """Undo `without_vectors`. Results' vectors are always dense."""
    from pyspark.ml.functions import array_to_vector

    def restore(value: Column, kind: T.DataType) -> Column:
        if without_vectors(kind) == kind:
            return value
        if isinstance(kind, T.ArrayType):
            return F.transform(value, lambda element: restore(element, kind.elementType))
        if isinstance(kind, T.StructType):
            fields = (restore(value[f.name], f.dataType).alias(f.name) for f in kind)
            return F.when(value.isNotNull(), F.struct(*fields))
        return F.when(value["values"].isNotNull(), array_to_vector(value["values"]))

    # As a lambda's argument, the UDF stands once in the plan, however often its result is read.
    return F.transform(F.array(results), lambda result: restore(result, kind))[0]
