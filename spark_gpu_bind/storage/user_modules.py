"""The code of a user's own modules, found without importing them: the driver may not be able to."""

import contextlib
import dis
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType
from zipimport import zipimporter

_LIBRARIES = {*sys.stdlib_module_names, "__main__", "py4j", "pyspark", "spark_gpu_bind"}


def is_library(module: str) -> bool:
    """Whether a module that has been imported is Python's own, or an installed package's."""
    file = getattr(sys.modules.get(module), "__file__", "")
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages/" in str(file)


def code_reached_from(modules: Iterable[str]) -> dict[str, CodeType]:
    """Those of the modules that are the user's, and all of the user's that they import in turn."""
    found, seen, waiting = {}, set(), set(modules)
    while waiting:
        seen.add(name := waiting.pop())
        with contextlib.suppress(ImportError, ValueError, SyntaxError, OSError):
            spec = _users_spec(name)
            if (
                spec
                and isinstance(spec.loader, InspectLoader | zipimporter)
                and (code := spec.loader.get_code(spec.name))
            ):
                found[name] = code
                package = name if spec.submodule_search_locations else name.rpartition(".")[0]
                waiting |= {package, *imports_of(code, package)} - seen
    return found


def imports_of(code: CodeType, package: str) -> Iterator[str]:
    """Every module that the code may import. `from a import b` gives both a and a.b."""
    importing = (each for each in nested(code) if dis.opmap["IMPORT_NAME"] in each.co_code[::2])
    steps = [
        s for each in importing for s in dis.get_instructions(each) if s.opname != "EXTENDED_ARG"
    ]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # a relative import, outside any package
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (module, *(f"{module}.{name}" for name in names.argval or ()))


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and classes in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from nested(inner)


def _users_spec(module: str) -> ModuleSpec | None:
    top, *inner = module.split(".")
    spec = None if top in _LIBRARIES else importlib.util.find_spec(top)
    for name in inner:  # find_spec would import the packages above
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return None if spec is None or "-packages/" in str(spec.origin) else spec
