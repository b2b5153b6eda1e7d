"""Which of the input's keys an output lacks. Only a bounded number ever pass through the driver."""

import functools
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType, StructField

from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.errors import DataError, OutputError, SettingError
from spark_gpu_bind.writing.driver import unique_name

_BROADCAST_BYTES = 32 << 20
_BYTES_IN_A_HASH_TABLE = 48  # for each key, beside its own
_ROWS_WORTH_A_TASK = 10_000
_HASHED_AS_COMPARED = ("smallint", "int", "bigint", "string", "binary", "date")


class Census(NamedTuple):
    total: int  # the input's rows
    missing: int  # those that the output lacks
    failed: int  # those that it holds with an error
    stored: int  # the output's rows
    key_bytes: float  # on average

    @property
    def few(self) -> float:
        """How many keys may be broadcast."""
        return _BROADCAST_BYTES / (self.key_bytes + _BYTES_IN_A_HASH_TABLE)


class Key:
    def __init__(self, rows: DataFrame, names: str | Sequence[str]) -> None:
        listed = list(names) if isinstance(names, list | tuple) else [names]
        columns = Columns(rows)
        self.fields: list[StructField] = [columns.find(name, "key") for name in listed]  # type: ignore[arg-type]
        self.names = [field.name for field in self.fields]
        if not listed or len(set(self.names)) < len(listed):
            raise SettingError(f"key is {names!r}; name one column, or several different ones.")
        rounds = rows.sparkSession.conf.get("spark.sql.parquet.outputTimestampType")
        for field in self.fields:
            kind = field.dataType.simpleString()
            if "map<" in kind or kind == "variant":
                raise DataError(
                    f"Spark cannot compare the key {field.name!r}, of type {kind}. Use other "
                    "columns, or add one with to_json."
                )
            if "timestamp" in kind and str(rounds).upper() == "TIMESTAMP_MILLIS":
                raise DataError(
                    f"Parquet would round the key {field.name!r} to milliseconds. Set "
                    "spark.sql.parquet.outputTimestampType to TIMESTAMP_MICROS."
                )
        self._aliases = [unique_name() for _ in self.names]

    def _of(self, rows: DataFrame, *more: Column) -> DataFrame:
        pairs = zip(self.names, self._aliases, strict=True)
        return rows.select(*(column(name).alias(alias) for name, alias in pairs), *more)

    def matched(
        self,
        rows: DataFrame,
        how: Literal["semi", "anti"],
        others: DataFrame,
        hint: Literal["broadcast", "merge"] = "merge",
    ) -> DataFrame:
        """The rows whose key is, or is not, among the others'."""
        return rows.join(self._of(others).hint(hint), self._is_equal(), how)

    def with_value(self, rows: DataFrame, others: DataFrame, value: Column) -> DataFrame:
        """The rows whose key is among the others', each with a value of its match."""
        return rows.join(self._of(others, value), self._is_equal()).drop(*self._aliases)

    def _is_equal(self) -> list[Column]:
        return [column(n) == F.col(a) for n, a in zip(self.names, self._aliases, strict=True)]

    def census(self, rows: DataFrame, stored: DataFrame, has_error: Column) -> Census:
        """One pass over the keys of both. It refuses those that are null or repeated."""
        null = functools.reduce(operator.or_, map(F.isnull, self._aliases))
        if stored.select().isEmpty() and (total := self._count_if_sound(rows, null)):
            return Census(total, missing=total, failed=0, stored=0, key_bytes=0)
        wanted = self._of(rows, F.lit(1).alias("w"), F.lit(0).alias("s"), F.lit(0).alias("f"))
        held = self._of(stored, F.lit(0), F.lit(1), has_error.cast("int"))
        both = wanted.union(held).repartition(*self._aliases)  # grouping first would save no row
        counts = both.groupBy(*self._aliases).agg(*(F.sum(n).alias(n) for n in "wsf"))
        shown = F.concat_ws(", ", *(F.col(a).cast("string") for a in self._aliases)).substr(1, 200)
        lengths = [
            F.lit(8)
            if isinstance(f.dataType, NumericType)
            else F.octet_length(F.col(a).cast("string"))
            for f, a in zip(self.fields, self._aliases, strict=True)
        ]
        (seen,) = counts.agg(
            F.sum("w").alias("total"),
            F.count_if(F.expr("s = 0")).alias("missing"),
            F.count_if(F.expr("w > 0 and f > 0")).alias("failed"),
            F.sum("s").alias("stored"),
            F.avg(functools.reduce(operator.add, lengths)).alias("key_bytes"),
            F.sum(F.when(null, F.col("w"))).alias("nulls"),
            F.count_if(F.expr("w > 1")).alias("repeats"),
            F.min(F.when(F.expr("w > 1"), shown)).alias("repeated"),
            F.min(F.when(F.expr("s > 1"), shown)).alias("stored_twice"),
        ).collect()
        name = ", ".join(self.names)
        if seen.nulls:
            raise DataError(
                f"The key ({name}) is null in {seen.nulls:,} rows, which a resume could not find. "
                "Filter them out, or fill the key in."
            )
        if seen.repeats:
            raise DataError(
                f"The key ({name}) is not unique: {seen.repeats:,} values repeat, such as "
                f"({seen.repeated}). Call dropDuplicates on it, or add a column to the key."
            )
        if seen.stored_twice is not None:
            raise OutputError(
                f"The output holds the key ({name}) = ({seen.stored_twice}) more than once. Remove "
                "the rows that were added to it from elsewhere, or name a new output."
            )
        return Census(*(seen[field] or 0 for field in Census._fields))

    def _count_if_sound(self, rows: DataFrame, null: Column) -> int:
        """Distinct hashes prove that the keys are, in half the time. It gives 0 if in doubt."""
        if any(field.dataType.simpleString() not in _HASHED_AS_COMPARED for field in self.fields):
            return 0
        hashes = self._of(rows).select(F.when(~null, F.xxhash64(*self._aliases)).alias("hash"))
        counts = hashes.repartition("hash").groupBy("hash").count()
        ((total, distinct),) = counts.agg(F.sum("count"), F.count("hash")).collect()
        return int(total) if total == distinct else 0

    def missing(self, rows: DataFrame, stored: DataFrame, census: Census, slots: int) -> DataFrame:
        """Whole rows are shuffled only if they are few, or if neither set of keys is small."""
        if not census.stored:
            return rows
        if census.stored <= min(census.few, census.missing):
            return self.matched(rows, "anti", stored, "broadcast")
        if census.missing <= census.few:
            lacking = self.matched(rows.select(*map(column, self.names)), "anti", stored)
            return self.among(rows, lacking, census.missing, census, slots)
        return self.matched(self._spread(rows, census.missing, slots), "anti", stored)

    def among(
        self, rows: DataFrame, chosen: DataFrame, count: int, census: Census, slots: int
    ) -> DataFrame:
        """The `count` rows that have a chosen key."""
        if count <= census.few:
            return self._spread(self.matched(rows, "semi", chosen, "broadcast"), count, slots)
        return self.matched(self._spread(rows, count, slots), "semi", chosen)

    def _spread(self, rows: DataFrame, count: int, slots: int) -> DataFrame:
        """Spark would merge small partitions, or leave the rest of a lost one to a single GPU."""
        most = int(str(rows.sparkSession.conf.get("spark.sql.shuffle.partitions"))) // slots
        waves = max(1, min(count // (_ROWS_WORTH_A_TASK * slots), most))
        return rows.repartition(slots * waves, *map(column, self.names))
