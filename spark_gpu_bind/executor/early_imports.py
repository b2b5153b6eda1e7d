"""Imports that a resident makes before its first guest comes."""

import importlib.util
import sys
from collections.abc import Iterable
from typing import NamedTuple

ALREADY_THERE = ("pyspark", "spark_gpu_bind")


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()  # after `from`: Transformers does its work only for these


def perform(imports: Iterable[Import]) -> None:
    """Up to the first that is not installed: a user's own file may yet be written or changed."""
    for module, names in imports:
        if not _is_installed(module.partition(".")[0]):
            return
        __import__(module, fromlist=names)


def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names or package in ALREADY_THERE:
        return True
    spec = importlib.util.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any("-packages/" in str(place) for place in places)
