"""The user's function: what it gives, and whether a resume can rely on it."""

import functools
import operator
from collections.abc import Callable

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.writing.driver import Driver, unique_name
from spark_gpu_bind.writing.keys import Key


def _types_in(schema: StructType) -> dict[str, str]:
    return {field.name: field.dataType.simpleString() for field in schema}


class Function:
    """It is first applied to the whole input, which plans a query and scores nothing."""

    def __init__(
        self,
        driver: Driver,
        function: Callable[[DataFrame], DataFrame],
        rows: DataFrame,
        key: Key,
        error_col: str | None,
    ) -> None:
        self._function, self.key = function, key
        self.input_name = unique_name()  # by which Inspection.java finds the function's argument
        self._rows, self._whole = rows, self._applied(rows)
        columns = Columns(self._whole)
        for field in columns.fields:
            columns.find(field.name, "result")  # refuses a repeated name
        self.schema = self._whole.schema
        self._require_key_types()
        with driver.view(self._whole) as view:
            names = driver.ask("inspect", view=view, input=self.input_name, key=key.names)
        names += [] if error_col is None else [columns.find(error_col, "error").name]
        self.errors = [column(name) for name in names] + [
            column(field.name)["error"]
            for field in columns.fields
            if isinstance(field.dataType, StructType)
            and field.dataType.names == ["result", "error"]
            and field not in rows.schema.fields
        ]

    @property
    def types(self) -> dict[str, str]:
        return _types_in(self.schema)

    @property
    def has_error(self) -> Column:
        return functools.reduce(operator.or_, (e.isNotNull() for e in self.errors), F.lit(False))

    def put_in_order(self, names: list[str]) -> None:
        self.schema = StructType([self.schema[name] for name in names])

    def without_rows(self) -> DataFrame:
        return self._whole.select(*map(column, self.schema.names)).limit(0)

    def flagged(self, todo: DataFrame) -> DataFrame:
        """As PieceWriter.java takes rows: the last column says whether a row has an error."""
        scored = self._whole if todo is self._rows else self._applied(todo)
        if _types_in(scored.schema) != self.types:
            raise DataError("The function gives other columns at each call. Give the same ones.")
        return scored.select(*map(column, self.schema.names), self.has_error.alias(unique_name()))

    def _applied(self, rows: DataFrame) -> DataFrame:
        scored = self._function(rows.alias(self.input_name))
        if type(scored).__name__ != "DataFrame" or not hasattr(scored, "sparkSession"):
            raise SettingError(
                f"The function gave a {type(scored).__module__}.{type(scored).__name__}. Return a "
                "Spark DataFrame, as in `lambda todo: todo.withColumn('y', score('x'))`."
            )
        return scored

    def _require_key_types(self) -> None:
        for field in self.key.fields:
            before = field.dataType.simpleString()
            if (after := self.types.get(field.name, before)) != before:
                raise DataError(
                    f"The function alters the key {field.name} from {before} to {after}. Cast it "
                    "before the call."
                )
