"""What a model's process is certain to import before any statement of the user's has an effect.

The user's code may set a variable that a library reads as it is imported. So the list ends at the
first thing that is not known to be harmless. Nothing here runs that code.
"""

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pyspark import Broadcast, cloudpickle

from spark_gpu_bind.data.images import codec
from spark_gpu_bind.executor.early_imports import ALREADY_THERE, Import
from spark_gpu_bind.inference.contracts import Scorer
from spark_gpu_bind.inference.image_inputs import ImagePreparation
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.storage.user_modules import is_library

_MOST_BYTES = 1 << 20  # of a pickle, whose weights are not worth reading
# Imports, constants, assignments to names, and functions without decorators.
_HARMLESS = (
    "IMPORT_NAME", "IMPORT_FROM", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_NAME", "STORE_NAME",
    "STORE_FAST", "STORE_DEREF", "UNPACK_SEQUENCE", "BUILD_TUPLE", "BUILD_LIST", "LIST_EXTEND",
    "BUILD_MAP", "BUILD_CONST_KEY_MAP", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "MAKE_CELL",
    "COPY_FREE_VARS", "RESUME", "NOP", "SWAP", "POP_TOP", "RETURN_GENERATOR", "RETURN_CONST",
    "RETURN_VALUE",
)  # fmt: skip


class _UncertainError(Exception):
    """The user's own statements may come next."""


def imports_of(scorer: Scorer) -> tuple[Import, ...]:
    assert isinstance(scorer, UserModel)
    load = scorer.loader.opened() if isinstance(scorer.loader, Sealed) else scorer.loader
    decodes = (
        isinstance(scorer.preparation, ImagePreparation) and scorer.preparation.images.uses_gpu
    )
    return first_imports(load, scorer.format, decodes)


def first_imports(
    load: Callable[..., object], format: str, decodes_on_gpu: bool
) -> tuple[Import, ...]:
    """In the order in which they would happen."""
    found = list(map(Import, [format, *(codec.LIBRARIES if decodes_on_gpu else ())]))
    with contextlib.suppress(Exception):  # the scorer's first use reports what cannot be pickled
        _Unpickling(found).dump(load)  # type: ignore[no-untyped-call]
        while type(load) is functools.partial:
            load = load.func
        if isinstance(load, FunctionType):
            _note_statements(load.__code__, found)
    return tuple(dict.fromkeys(found))


class _Unpickling(cloudpickle.CloudPickler):
    """Notes what unpickling would import, and keeps no pickle."""

    def __init__(self, found: list[Import]) -> None:
        super().__init__(_Sink())  # type: ignore[no-untyped-call]
        self._found = found

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Broadcast):  # Spark would send it with the next job
            return tuple, ()
        if not isinstance(value, ModuleType | FunctionType | type):
            module = type(value).__module__.partition(".")[0]
            if module not in {*sys.stdlib_module_names, "numpy"}:
                raise _UncertainError  # an object may run anything as it is unpickled
        reduced = super().reducer_override(value)  # type: ignore[no-untyped-call]
        if isinstance(value, ModuleType):
            _note_module(value.__name__, self._found)
        elif isinstance(value, FunctionType | type) and reduced is NotImplemented:  # sent by name
            _note_module(value.__module__, self._found)
        elif isinstance(value, type) and not is_library(value.__module__):
            raise _UncertainError
        return reduced


class _Sink:
    size = 0

    def write(self, data: bytes) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MOST_BYTES:
            raise _UncertainError


def _note_module(name: str, found: list[Import]) -> None:
    if name.partition(".")[0] in ALREADY_THERE:
        return None
    if is_library(name):
        return found.append(Import(name))
    for module in itertools.accumulate(name.split("."), "{}.{}".format):
        if module in cloudpickle.list_registry_pickle_by_value():  # type: ignore[no-untyped-call]
            raise _UncertainError
        _note_statements(sys.modules[module].__loader__.get_code(module), found)  # type: ignore[union-attr]
    return None


def _note_statements(code: CodeType, found: list[Import]) -> None:
    """Raises at the first that is not harmless."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname not in _HARMLESS:
            raise _UncertainError
        if step.opname == "IMPORT_NAME":
            is_relative, names = steps[at - 2].argval, steps[at - 1].argval
            if is_relative:
                raise _UncertainError
            found.append(Import(step.argval, names or ()))
