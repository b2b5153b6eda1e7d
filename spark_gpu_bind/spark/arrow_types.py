"""Spark's types as Arrow's, on every Spark version."""

import inspect

import pyarrow as pa
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType


def arrow_type(data_type: DataType) -> pa.DataType:
    if "timezone" in inspect.signature(to_arrow_type).parameters:  # from Spark 4.2
        return to_arrow_type(data_type, timezone="UTC")
    return to_arrow_type(data_type)
