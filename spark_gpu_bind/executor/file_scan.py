"""Whether a DataFrame's columns come unchanged from a file scan, by Spark's private query plan."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

_PARQUET_FORMAT = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
_DROP_ROWS = ("Filter", "Sample")


@dataclass(frozen=True)
class FileScan:
    relation: Any
    filtered: bool  # whether the DataFrame may hold only some of the files' rows

    @property
    def is_parquet_folder(self) -> bool:
        """Not a table with a log or buckets, and with no column that is also in the paths."""
        relation = self.relation
        if _kind(relation) != "HadoopFsRelation":
            return False
        in_paths = set(relation.partitionSchema().fieldNames())
        return (
            relation.fileFormat().getClass().getName() == _PARQUET_FORMAT
            and _kind(relation.location()) == "InMemoryFileIndex"
            and relation.bucketSpec().isEmpty()
            # Spark takes a partition column from the path, even where the file has it too.
            and not (in_paths and in_paths & set(relation.dataSchema().fieldNames()))
        )

    @property
    def options(self) -> set[str]:
        return set(self.relation.options().keys().mkString("\n").lower().split())

    @property
    def file_count(self) -> int:
        """A file that was given twice counts twice, and is read twice."""
        return len(self.relation.inputFiles())

    @property
    def total_bytes(self) -> int:
        return int(self.relation.sizeInBytes())


def file_scan(frame: DataFrame) -> FileScan | None:
    """None unless nothing lies above the scan but choices of columns and of rows."""
    plan, filtered = frame._jdf.queryExecution().optimizedPlan(), False
    while (kind := _kind(plan)) != "LogicalRelation":
        only_picks = kind == "Project" and plan.outputSet().subsetOf(plan.child().outputSet())
        if not (only_picks or kind in _DROP_ROWS):
            return None
        plan, filtered = plan.child(), filtered or kind in _DROP_ROWS
    return FileScan(plan.relation(), filtered)


def _kind(node: Any) -> str:
    return str(node.getClass().getSimpleName())
