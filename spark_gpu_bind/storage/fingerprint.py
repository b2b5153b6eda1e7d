"""A digest of values and code that is the same when a program is run again.

A pickle's is not: it holds file names, line numbers, addresses, sets in any order, and random ids
of classes. Checkpoints record these digests, so a change to them is a change to a stored format.
"""

import contextlib
import dis
import hashlib
import itertools
import sys
import types
from collections.abc import Iterator

from pyspark import cloudpickle

from spark_gpu_bind.storage import user_modules

_PLAIN = (type(None), bool, int, float, complex, str)
_NOT_BEHAVIOUR = ("__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__")
# Made from their owner's other attributes, with addresses: by abc, Pydantic and scikit-learn.
_DERIVED = (
    *("_abc", "__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "_stop_words_id"),
)
_DEEPEST = 200  # well within Python's limit on recursion


def fingerprint(value: object) -> str:
    """Hexadecimal. It covers functions' code, closures and globals, and objects' state.

    It also covers all the code of the user's modules that those come from or import.
    """
    walk = Walk()
    digest = walk.digest(value)
    modules = sorted(user_modules.code_reached_from(walk.modules).items())
    return Walk().digest([digest, modules])


class Walk:
    """Digests a value from its parts, and notes the `modules` that it refers to by name."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.remembers = True  # or else a graph of objects is walked once for each path
        self._enclosing: list[int] = []
        self._known: dict[int, tuple[object, str]] = {}  # holding a value keeps its id its own

    def digest(self, value: object) -> str:
        if id(value) in self._enclosing:
            return f"enclosing {self.place_among(self._enclosing, id(value))}"
        if id(value) in self._known:
            return self._known[id(value)][1]
        digest = hashlib.sha256(type(value).__name__.encode())
        if type(value) in _PLAIN:
            digest.update(ascii(value).encode())
        elif isinstance(value, bytes | bytearray):
            digest.update(value)
        elif len(self._enclosing) > _DEEPEST:
            digest.update(_pickled(value))
        else:
            unordered, remembers = isinstance(value, set | frozenset), self.remembers
            self._enclosing.append(id(value))
            self.remembers &= not unordered  # what it remembered would depend on the set's order
            parts = list(map(self.digest, self._parts(value)))
            self.remembers = remembers
            self._enclosing.pop()
            digest.update(" ".join(sorted(parts) if unordered else parts).encode())
            if remembers:
                self._known[id(value)] = (value, digest.hexdigest())
        return digest.hexdigest()

    def place_among(self, enclosing: list[int], value: int) -> int:
        """From the innermost, so that a value has one digest wherever it is met."""
        return enclosing[::-1].index(value)

    def code_parts(self, code: types.CodeType) -> list[object]:
        if "__firstlineno__" not in code.co_names:
            return [code.co_code, code.co_consts, code.co_names]
        # From Python 3.13, a class's body begins by storing its line number.
        steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
        return [step for step, then in itertools.pairwise(steps) if then[1] != "__firstlineno__"]

    def global_names(self, code: types.CodeType) -> set[str]:
        loads = ("LOAD_GLOBAL", "LOAD_NAME")
        steps = (step for each in user_modules.nested(code) for step in dis.get_instructions(each))
        return {step.argval for step in steps if step.opname in loads} - {"__file__"}

    def attributes(self, function: types.FunctionType) -> list[object]:
        return list(vars(function).items())

    def is_sent_by_name(self, value: type | types.FunctionType) -> bool:
        by_value = cloudpickle.list_registry_pickle_by_value()  # type: ignore[no-untyped-call]
        inside = (f"{value.__module__}.".startswith(f"{module}.") for module in by_value)
        return is_importable(value) and not any(inside)

    def _parts(self, value: object) -> list[object]:
        match value:
            case list() | tuple() | set() | frozenset() if type(value).__module__ == "builtins":
                return list(value)
            case dict() if type(value) is dict:
                return [p for p in value.items() if not (type(p[0]) is str and p[0] in _DERIVED)]
            case types.ModuleType():
                self.modules.add(value.__name__)
                return [value.__name__]
            case types.CodeType():
                return self.code_parts(value)
            case types.FunctionType():
                return self._function_parts(value)
            case type():
                return self._class_parts(value)
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
        return self._object_parts(value)

    def _object_parts(self, value: object) -> list[object]:
        # These are pickled with an address or a serial number.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.TypedStorage):
            return [value.dtype, value._untyped_storage]
        if torch and isinstance(value, torch.UntypedStorage):
            return [torch.ByteTensor().set_(value.cpu()).numpy()]
        if type(value).__name__ == "Broadcast" and hasattr(value, "value"):
            return [value.value]
        with contextlib.suppress(Exception):
            if isinstance(reduced := value.__reduce_ex__(4), str):  # as for a cached function
                self.modules.add(getattr(value, "__module__", None) or "builtins")
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return [_pickled(value)]

    def _class_parts(self, kind: type) -> list[object]:
        if not self.is_sent_by_name(kind):
            own = [
                pair for pair in vars(kind).items()
                if not pair[0].startswith((*_DERIVED, *_NOT_BEHAVIOUR))
            ]  # fmt: skip
            return [kind.__name__, kind.__bases__, own]
        self.modules.add(kind.__module__)
        own = [
            (name, member)
            for each in kind.__mro__
            if not user_modules.is_library(each.__module__)
            for name, member in vars(each).items()
            if type(member) in (*_PLAIN, types.FunctionType) and name not in _NOT_BEHAVIOUR
        ]
        return [kind.__module__, kind.__qualname__, own]

    def _function_parts(self, function: types.FunctionType) -> list[object]:
        """A module's own function may use anything, such as a lock: only its constants count."""
        code, scope = function.__code__, function.__globals__
        used = [(name, scope[name]) for name in sorted(self.global_names(code)) if name in scope]
        if self.is_sent_by_name(function):
            self.modules.add(function.__module__)
            known = [*used, *enumerate(function.__defaults__ or ())]
            constants = [pair for pair in known if type(pair[1]) in _PLAIN]
            return [function.__module__, function.__qualname__, code, constants]
        self.modules.update(user_modules.imports_of(code, scope.get("__package__") or ""))
        filled = (cell for cell in function.__closure__ or () if cell != types.CellType())
        cells = [cell.cell_contents for cell in filled]
        parts: list[object] = [code, function.__defaults__, function.__kwdefaults__, cells, used]
        return [*parts, *self.attributes(function)]


def _pickled(value: object) -> bytes:
    with contextlib.suppress(Exception):  # Spark says so, when it has to send the value
        return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]
    return b""


def is_importable(value: type | types.FunctionType) -> bool:
    found: object = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"
