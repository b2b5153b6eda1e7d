"""Put a WriteFilter in the way of each standard means to write the environment or start a child."""

import _posixsubprocess
import contextlib
import functools
import inspect
import os
import posix
import subprocess
from collections.abc import Callable, Mapping
from typing import Any, AnyStr, cast

from spark_gpu_bind import patches
from spark_gpu_bind.binding.mask import reads
from spark_gpu_bind.binding.mask.writes import PATH, RULE, Text, WriteFilter
from spark_gpu_bind.devices.masks import MASK, ORDER

_FORK_EXEC_ENVIRONMENT = 5  # the argument's position
_putenv, _unsetenv = os.putenv, os.unsetenv
_active: WriteFilter | None = None


def enforce(writes: WriteFilter | None) -> None:
    global _active
    if writes:
        _intercept()
    _active = writes


def active_filter() -> WriteFilter | None:
    if _active and _active.task and not _active.task.is_running():
        enforce(None)  # first, since reading the mask asks for the filter
        for name in (MASK, ORDER, RULE, PATH):  # a later task's children are not ours to mask
            _putenv(name, os.environ[name]) if name in os.environ else _unsetenv(name)
    return _active


def export_to_children(variables: Mapping[str, str]) -> None:
    """`os.environ` does not change."""
    for name, value in variables.items():
        _putenv(name, value)


def patch_posix_too() -> None:
    """A driver's `from os import system` arrives in a task as posix.system."""
    for name in _intercept():
        patches.install(f"posix.{name}", posix, getattr(os, name))


def _permitted(name: Text, value: Text | None) -> str | None:
    return writes.permitted(name, value) if (writes := active_filter()) else None


class _FilteredEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Text) -> Text:
        if not (isinstance(name, str) and name in reads.VARIABLES and (writes := active_filter())):
            return cast(Text, super().__getitem__(name))
        stored = None
        with contextlib.suppress(KeyError):
            stored = super().__getitem__(name)
        if (value := reads.answer(name, stored, writes)) is None:
            raise KeyError(name)
        return value

    def __setitem__(self, name: Text, value: Text) -> None:
        permitted = _permitted(name, value) if isinstance(value, str | bytes) else None
        if permitted is None:
            super().__setitem__(name, value)
            return
        _putenv(name, permitted)
        if _active and _active.children_only and value == self.get(name):
            return
        self._data[os.fsencode(name)] = os.fsencode(permitted)  # type: ignore[attr-defined]

    def __delitem__(self, name: Text) -> None:
        if (permitted := _permitted(name, None)) is None:
            super().__delitem__(name)
        else:
            self[name] = permitted

    def clear(self) -> None:
        for name in list(self):  # the inherited loop would never end, since the mask stays
            del self[name]


def _filtered_putenv(name: Text, value: Text) -> None:
    permitted = _permitted(name, value)
    _putenv(name, value if permitted is None else permitted)


def _filtered_unsetenv(name: Text) -> None:
    if (permitted := _permitted(name, None)) is None:
        _unsetenv(name)
    else:
        _putenv(name, permitted)


def _with_child_environment(spawn: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(spawn)
    def filtered(
        path: object, argv: object, env: Mapping[AnyStr, AnyStr] | None, **options: object
    ) -> object:
        if not (writes := active_filter()):
            return spawn(path, argv, env, **options)
        argv = writes.child_arguments(argv, shell=False)
        return spawn(path, argv, None if env is None else writes.child_environment(env), **options)

    return filtered


def _for_process_pools(fork_exec: Callable[..., int]) -> Callable[..., int]:
    """multiprocessing and joblib start their processes with this, and not through Popen."""

    def filtered(*arguments: Any) -> int:
        given, entries = list(arguments), arguments[_FORK_EXEC_ENVIRONMENT]
        if (writes := active_filter()) and writes.task:
            writes.task.forbid_reuse()  # they keep pools and servers, which stay on this task's GPU
        if writes and entries is not None:
            variables = writes.child_environment(dict(entry.split(b"=", 1) for entry in entries))
            given[_FORK_EXEC_ENVIRONMENT] = [os.fsencode("=".join(v)) for v in variables.items()]
        return fork_exec(*given)

    return filtered


@functools.cache
def _intercept() -> list[str]:
    """Returns the names that it replaces in `os`."""
    system, popen = os.system, subprocess.Popen.__init__
    signature = inspect.signature(popen)

    @functools.wraps(popen)
    def filtered_popen(*arguments: Any, **options: Any) -> None:
        if writes := active_filter():
            call = signature.bind(*arguments, **options)
            given = call.arguments
            given["args"] = writes.child_arguments(given["args"], given.get("shell", False))
            if given.get("env") is not None:
                given["env"] = writes.child_environment(given["env"])
            arguments, options = call.args, call.kwargs
        popen(*arguments, **options)

    @functools.wraps(system)
    def filtered_system(command: Text) -> int:
        writes = active_filter()
        return system(writes.child_arguments(command, shell=True) if writes else command)

    patches.install("os.environ.__class__", os.environ, _FilteredEnviron)
    patches.install("os.environb.__class__", os.environb, _FilteredEnviron)
    patches.install("subprocess.Popen.__init__", subprocess.Popen, filtered_popen)
    patches.install("subprocess._USE_POSIX_SPAWN", subprocess, False)
    fork_exec = _for_process_pools(_posixsubprocess.fork_exec)
    patches.install("_posixsubprocess.fork_exec", _posixsubprocess, fork_exec)
    replacements: dict[str, Callable[..., object]] = {
        "putenv": _filtered_putenv,
        "unsetenv": _filtered_unsetenv,
        "system": filtered_system,
    }
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        replacements[name] = _with_child_environment(getattr(os, name))
    for name, function in replacements.items():
        function.__module__, function.__qualname__ = "os", name  # where pickle will look
        patches.install(f"os.{name}", os, function)
    return list(replacements)
