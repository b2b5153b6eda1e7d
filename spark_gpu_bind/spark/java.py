"""Java as Python meets it: its command, its objects and its errors. Imports no PySpark."""

import os
import re
from typing import Protocol

_TRACE = re.compile(r"\n\tat |\n\s*(?:at [\w.$/]+\(|JVM stacktrace)")


class JavaObject(Protocol):
    """A package, class, method, array or object of the JVM, through Py4J.

    Java's strings and numbers arrive as Python's. Name their type with `str` or `int`.
    """

    def __getattr__(self, name: str) -> "JavaObject": ...
    def __call__(self, *arguments: object) -> "JavaObject": ...
    def __getitem__(self, index: int) -> "JavaObject": ...
    def __int__(self) -> int: ...


def java_program() -> str:
    """The java that Spark would start."""
    home = os.environ.get("JAVA_HOME")
    return os.path.join(home, "bin", "java") if home else "java"


def without_java_trace(error: object) -> str:
    return _TRACE.split(str(error))[0].strip()
