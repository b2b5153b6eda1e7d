"""Requests to parts/writing in the driver's JVM. They need no task slot, and work over Connect."""

import base64
import contextlib
import json
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, SparkSession

from spark_gpu_bind.errors import DataError, OutputError, PreflightError
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.spark.java import without_java_trace


def unique_name() -> str:
    return f"spark_gpu_bind_{uuid.uuid4().hex}"


class Entry(NamedTuple):
    size: int  # -1 for a folder
    millis: int


class Driver:
    """Also the file system of claims, so that a Connect client needs no access to the store."""

    def __init__(self, spark: SparkSession) -> None:
        if cause := java_parts.obstacle(spark, java_parts.Part.WRITING):
            raise PreflightError(
                f"write_resumable needs its Java, which could not be loaded ({cause}). "
                "Over Connect, install Java on the client, and let the server accept artifacts."
            )
        self.spark = spark

    def ask(self, verb: str, **given: object) -> Any:
        request = base64.b64encode(json.dumps({"verb": verb, **given}).encode()).decode()
        call = f"{java_parts.CATALOG}.Writing(named_struct('{request}', 0)) reply"
        (column,) = self.spark.range(0).selectExpr(call).schema.jsonValue()["fields"]
        reply = json.loads(column["type"]["fields"][0]["name"])
        if "refusal" in reply:
            raise (OutputError if "path" in given else DataError)(reply["refusal"])
        if "error" in reply:
            raise OutputError(
                f"The step {verb!r} failed on {given.get('path', 'the driver')}: "
                f"{without_java_trace(reply['error'])}\nWhat was committed is kept. Check the "
                "path, its permissions and the free space, and run the same call again."
            )
        return reply["value"]

    @contextlib.contextmanager
    def view(self, rows: DataFrame) -> Iterator[str]:
        """A name by which the JVM finds these rows."""
        rows.createTempView(name := unique_name())
        try:
            yield name
        finally:
            self.spark.catalog.dropTempView(name)

    def entries(self, folder: str) -> dict[str, Entry]:
        listed = self.ask("list", path=folder)
        if "" in listed:
            raise OutputError(f"{folder} is a file. Name a new folder for the output.")
        return {name: Entry(*entry) for name, entry in listed.items()}

    def names(self, folder: str) -> list[str]:
        return list(self.entries(folder))

    def modified(self, path: str) -> float | None:
        entry = self.ask("list", path=path).get("")
        return None if entry is None else Entry(*entry).millis / 1000

    def read(self, path: str) -> bytes | None:
        data = self.ask("read", path=path)
        return None if data is None else base64.b64decode(data)

    def write(self, path: str, data: bytes) -> None:
        self.ask("write", path=path, data=base64.b64encode(data).decode())

    def delete(self, path: str, folder: bool = False) -> None:
        self.ask("delete", path=path)
