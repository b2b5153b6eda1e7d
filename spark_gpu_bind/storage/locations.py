"""What a path means: the same with a Spark session, over Spark Connect, and with neither."""

import os
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.storage.systems import Arrow, FileSystem, Hadoop, explaining

log = logs.logger(__name__)
PathLike = str | os.PathLike[str]
_URI = re.compile(r"(?s)(?P<scheme>[A-Za-z][\w+.-]*):(?://(?P<host>[^/?]*)|(?=/))(?P<path>.*)")


class StoredFolder(NamedTuple):
    """A folder: `path` on `system`, which the user called `location`."""

    location: str
    system: FileSystem
    path: str


def locate(given: PathLike, spark: SparkSession | None) -> StoredFolder:
    """Find the file system and the folder that a path or a URI names.

    Args:
        given: A URI, or a path on the session's default file system.
        spark: Its Hadoop settings are used. With None or Spark Connect, PyArrow's are.

    Raises:
        ModelFileError: The path is empty, or its file system cannot be opened.
    """
    with explaining("open", str(given)):
        if not (location := os.fspath(given)).strip():
            raise ValueError("the path is empty")
        classic = None if spark is None or driver_internals.is_connect(spark) else spark
        system, path = _open(location, classic)
    log.debug("The folder %s is reached through %s", path, type(system).__name__)
    return StoredFolder(location, system, path.rstrip("/") or "/")


def is_remote(given: PathLike) -> bool:
    """Whether it is a URI of something other than the local disk."""
    return bool((uri := _URI.fullmatch(os.fspath(given))) and uri["scheme"].lower() != "file")


def _open(location: str, spark: SparkSession | None) -> tuple[FileSystem, str]:
    from pyarrow import fs

    local, uri = Arrow(fs.LocalFileSystem()), _URI.fullmatch(location)
    scheme, host, path = uri.groups() if uri else ("", None, location)
    if (scheme := scheme.lower()) == "file":
        if host not in (None, "", "localhost"):
            raise ValueError(f"{host!r} is taken for a host; write file:///{host}{path}")
        meant = unquote(path, errors="surrogateescape")
        # Earlier versions wrote to the undecoded name, as Spark does.
        literal = _in_spark_model(path) or (os.path.exists(path) and not os.path.exists(meant))
        return local, path if literal else meant
    if spark is None and not scheme:
        return local, os.path.abspath(os.path.expanduser(path))
    if spark is None:
        path, mark, options = path.partition("?")
        scheme = "s3" if scheme == "s3a" else scheme
        system, path = fs.FileSystem.from_uri(
            f"{scheme}://{host or ''}{quote(path)}{mark}{options}"
        )
        return Arrow(system), path

    jvm = driver_internals.jvm()
    root = jvm.org.apache.hadoop.fs.Path(scheme or None, host or None, "/")
    system = root.getFileSystem(settings := driver_internals.hadoop_configuration(spark))
    if str(system.getUri().getScheme()) != "file":
        return Hadoop(jvm, system, settings), os.path.expanduser(path) or "/"
    # The JVM does not follow os.chdir, and knows no ~.
    sparks = posixpath.join(str(system.getWorkingDirectory().toUri().getPath()), path)
    return local, sparks if _in_spark_model(sparks) else os.path.abspath(os.path.expanduser(path))


def _in_spark_model(path: str) -> bool:
    """A pipeline's or a tuning model's parts must lie where Spark put the rest of it."""
    parent = posixpath.dirname(path.rstrip("/"))
    above = posixpath.dirname(parent) if parent.endswith("/stages") else parent
    return os.path.exists(f"{above}/metadata/_SUCCESS")
