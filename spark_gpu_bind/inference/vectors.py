"""Before Spark 4.1, a UDF cannot return a vector. It returns the struct that one is stored as."""

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_gpu_bind.data.columns import is_vector


def without_vectors(kind: T.DataType) -> T.DataType:
    if isinstance(kind, T.UserDefinedType) and is_vector(kind):
        return kind.sqlType()
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(without_vectors(kind.elementType), kind.containsNull)
    if isinstance(kind, T.StructType):
        fields = ((f.name, without_vectors(f.dataType), f.nullable, f.metadata) for f in kind)
        return T.StructType([T.StructField(*field) for field in fields])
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
