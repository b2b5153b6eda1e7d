"""From the arguments that name an output to that output. A table is created if it is absent."""

import os

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.spark.driver_internals import is_connect
from spark_gpu_bind.writing.driver import Driver
from spark_gpu_bind.writing.files import Files, require_nothing_else
from spark_gpu_bind.writing.function import Function
from spark_gpu_bind.writing.output import Output
from spark_gpu_bind.writing.tables import Table, quoted, table_name

Location = str | os.PathLike[str]


def output_at(
    driver: Driver,
    function: Function,
    path: Location | None,
    table: str | None,
    format: str | None,
    work_dir: Location | None,
) -> Output:
    if format is not None:
        format = settings.choice("format", format, ("parquet", "delta", "iceberg"))
    if format == "iceberg" and table is None and "/" not in str(path):
        path, table = None, str(path)
    if (path is None) == (table is None):
        raise SettingError("Name the output by either a path or table=, and not both.")
    work = None if work_dir is None else _qualified(driver, "work_dir", work_dir)
    if path is None:
        name = table_name(str(table))
        if not driver.spark.catalog.tableExists(name):
            if format not in ("delta", "iceberg"):
                raise SettingError(f"To create {name}, pass format='delta' or format='iceberg'.")
            function.without_rows().writeTo(name).using(format).create()
        return Table(driver, function, name, format, work)
    if format == "iceberg":
        raise SettingError("An Iceberg table is found by its name. Pass table='catalog.db.name'.")
    names = driver.names(folder := _qualified(driver, "path", path))
    if format == "parquet" or (format is None and "_delta_log" not in names):
        if work:
            raise SettingError("work_dir is only for a Delta or Iceberg table. Leave it out.")
        return Files(driver, function, folder)
    name = quoted("delta", folder)
    if "_delta_log" not in names:
        require_nothing_else(folder, names)
    if "_delta_log" not in names or not _has_commit(driver, folder):
        function.without_rows().write.format("delta").save(folder, mode="append")
    return Table(driver, function, name, "delta", work)


def _has_commit(driver: Driver, folder: str) -> bool:
    """A driver may have been killed as it created the table."""
    return any(name.endswith(".json") for name in driver.names(f"{folder}/_delta_log"))


def _qualified(driver: Driver, argument: str, path: Location) -> str:
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path).strip()):
        raise SettingError(f"{argument} is {path!r}; give a folder's path or URI.")
    text = text if is_connect(driver.spark) else os.path.expanduser(text)
    return str(driver.ask("qualify", path=text)).rstrip("/")
