"""Prove, on the driver, that reading a DataFrame's Parquet files directly gives Spark's rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, DataType

from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.executor import driver_internals
from spark_gpu_bind.executor.header import spark_version

MAX_FILES = 2000  # the driver reads each footer
ROW_ADDRESS = ("_metadata.file_path", "_metadata.row_index")
_PARQUET_FORMAT = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
_SAME_IN_BOTH_READERS = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
}
_SETTINGS_THAT_CHANGE_ROWS = (
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.files.ignoreMissingFiles",
    "spark.sql.parquet.fieldId.read.enabled",
)
_HARMLESS_OPTIONS = {"path", "paths", "basepath", "mergeschema", "recursivefilelookup"}


@dataclass(frozen=True)
class ParquetFile:
    path: str
    size: int
    group_rows: tuple[int, ...]


@dataclass(frozen=True)
class ParquetSource:
    files: tuple[ParquetFile, ...]
    stored_names: tuple[str, ...]  # for each field of `schema`
    schema: pa.Schema


def local_path(uri: str) -> str | None:
    parts = urlsplit(uri)
    return unquote(parts.path) if parts.scheme == "file" and not parts.netloc else None


def has_columns(stored: pa.Schema, names: tuple[str, ...], wanted: pa.Schema) -> bool:
    folded = [name.lower() for name in stored.names]
    unique = len(set(folded)) == len(folded)
    # Whether a list's elements may be null makes no difference to its values.
    types = {
        f.name: pa.list_(f.type.value_type) if pa.types.is_list(f.type) else f.type for f in stored
    }
    return unique and all(types.get(n) == t for n, t in zip(names, wanted.types, strict=True))


def plain_parquet(frame: DataFrame, columns: Mapping[str, str]) -> ParquetSource | None:
    """`columns` maps new names to the frame's. None unless the frame is a bare scan of them."""
    spark = frame.sparkSession
    if driver_internals.is_connect(spark) or frame.isStreaming or not columns:
        return None
    if any(str(spark.conf.get(key)).lower() == "true" for key in _SETTINGS_THAT_CHANGE_ROWS):
        return None
    in_frame = {field.name: field.dataType for field in frame.schema}
    types = [_arrow_type(in_frame[name]) for name in columns.values()]
    if any(kind is None for kind in types):
        return None
    names, schema = tuple(columns.values()), pa.schema(zip(columns, types, strict=True))
    plan = _under_column_picking(frame, names)
    if not _is_parquet_scan(plan) or not 0 < len(uris := frame.inputFiles()) <= MAX_FILES:
        return None
    if len(uris) != len(plan.relation().inputFiles()):
        return None  # a file that was given twice is read twice
    files = [_describe(local_path(uri), names, schema) for uri in sorted(uris)]
    if not all(files) or sum(f.size for f in files if f) != plan.relation().sizeInBytes():
        return None
    return ParquetSource(tuple(filter(None, files)), names, schema)


def addressable_parquet(frame: DataFrame, columns: Mapping[str, str]) -> ParquetSource | None:
    """As `plain_parquet`, where Spark can also give each row's ROW_ADDRESS."""
    if "_metadata" in Columns(frame) or not (source := plain_parquet(frame, columns)):
        return None
    try:
        frame.select(*ROW_ADDRESS)
    except AnalysisException:  # a view hides where its rows came from
        return None
    return source


def with_row_input(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """The same rows, for a UDF that takes an expression over these columns.

    Straight over a file scan, Spark 4.2 evaluates the expression on columnar batches, at under
    half the speed. A filter that keeps every row steers it off that path.
    """
    spark = frame.sparkSession
    if driver_internals.is_connect(spark) or frame.isStreaming or spark_version() < (4, 2):
        return frame
    if _kind(_under_column_picking(frame, names)) != "LogicalRelation":
        return frame
    return frame.where(column(names[0]).isNull() | column(names[0]).isNotNull())


def _under_column_picking(frame: DataFrame, names: Sequence[str]) -> Any:
    plan = driver_internals.optimized_plan(frame)
    if _kind(plan) == "Project" and not _only_picks_columns(plan):
        plan = driver_internals.optimized_plan(frame.select(*map(column, set(names))))
    return plan.child() if _kind(plan) == "Project" and _only_picks_columns(plan) else plan


def _arrow_type(data_type: DataType) -> pa.DataType | None:
    if isinstance(data_type, ArrayType):
        element = _SAME_IN_BOTH_READERS.get(data_type.elementType.simpleString())
        return None if element is None else pa.list_(element)
    return _SAME_IN_BOTH_READERS.get(data_type.simpleString())


def _kind(node: Any) -> str:
    return str(node.getClass().getSimpleName())


def _only_picks_columns(project: Any) -> bool:
    return bool(project.outputSet().subsetOf(project.child().outputSet()))


def _is_parquet_scan(plan: Any) -> bool:
    if _kind(plan) != "LogicalRelation" or _kind(relation := plan.relation()) != "HadoopFsRelation":
        return False
    options = relation.options().keys().mkString("\n").lower().split()
    return (
        relation.fileFormat().getClass().getName() == _PARQUET_FORMAT
        and _kind(relation.location()) == "InMemoryFileIndex"
        and relation.bucketSpec().isEmpty()
        and _HARMLESS_OPTIONS.issuperset(options)
        # Spark takes a partition column from the path, even where the file has it too.
        and not set(relation.partitionSchema().fieldNames()) & _stored_names(relation)
    )


def _stored_names(relation: Any) -> set[str]:
    return set(relation.dataSchema().fieldNames()) if relation.partitionSchema().size() else set()


def _describe(path: str | None, names: tuple[str, ...], schema: pa.Schema) -> ParquetFile | None:
    if path is None:
        return None
    try:
        with pq.ParquetFile(path) as file:
            if not has_columns(file.schema_arrow, names, schema):
                return None
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return ParquetFile(path, os.path.getsize(path), tuple(g.num_rows for g in groups))
    except (OSError, pa.ArrowException):
        return None  # Spark's reader will read it, or say why not
