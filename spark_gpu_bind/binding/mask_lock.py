"""Apply a MaskRule to every write of CUDA_VISIBLE_DEVICES, for this process and its children."""

import functools
import inspect
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from spark_gpu_bind.binding.mask_rule import ASSIGNMENT_START, MaskRule
from spark_gpu_bind.devices.inventory import PCI_ORDER
from spark_gpu_bind.devices.masks import MASK

ORDER = "CUDA_DEVICE_ORDER"
# A Python child finds the rule here, through the sitecustomize module in STARTUP_FOLDER.
RULE = "_SPARK_GPU_BIND_RULE"
STARTUP_FOLDER = str(Path(__file__).resolve().parent / "startup")
_PATH = "PYTHONPATH"
_SHELLS = ("env", "sh", "bash", "dash", "zsh", "ksh")

_putenv, _unsetenv = os.putenv, os.unsetenv
_rule: MaskRule | None = None
_still_applies: Callable[[], bool] | None = None
_children_only = False
_narrowed = False


def lock(rule: MaskRule) -> None:
    """Mask this process, and keep it and its children within the rule."""
    unlock()
    os.environ.update(rule_variables(rule, os.environ), **{MASK: rule.mask})
    _enforce(rule)


def lock_children(rule: MaskRule, still_applies: Callable[[], bool] | None = None) -> None:
    """Mask children only. `os.environ` keeps the mask that CUDA started with here."""
    unlock()
    for name, value in {**rule_variables(rule, os.environ), MASK: rule.mask}.items():
        _putenv(name, value)
    _enforce(rule, still_applies, children_only=True)


def adopt_parents_rule() -> None:
    """Run at start-up in a Python child of a bound process."""
    rule = MaskRule.from_json(os.environ[RULE])
    given = os.environ.get(MASK)
    if given is None or not set(given.split(",")) <= set(rule.entries):
        os.environ[MASK] = rule.translate(given)
    if not rule.entries:
        # Executors that this process starts must not inherit a driver's rule.
        del os.environ[RULE]
    _enforce(rule)


def unlock() -> None:
    global _rule
    _rule = None


def was_narrowed() -> bool:
    """Whether code hid some of the process's GPUs. CUDA may remember that for life."""
    return _narrowed


def rule_variables(rule: MaskRule, environ: Mapping[str, str]) -> dict[str, str]:
    if not rule.entries:
        return {}
    order = {ORDER: PCI_ORDER} if rule.counts_by_index else {}
    return {**startup_variables(rule, environ), **order}


def startup_variables(rule: MaskRule, environ: Mapping[str, str]) -> dict[str, str]:
    others = [p for p in environ.get(_PATH, "").split(os.pathsep) if p]
    path = dict.fromkeys([STARTUP_FOLDER, *others])
    return {RULE: rule.to_json(), _PATH: os.pathsep.join(path)}


def _enforce(
    rule: MaskRule, still_applies: Callable[[], bool] | None = None, children_only: bool = False
) -> None:
    global _rule, _still_applies, _children_only, _narrowed
    _intercept()
    _rule, _still_applies, _children_only, _narrowed = rule, still_applies, children_only, False


def _active_rule() -> MaskRule | None:
    if _rule and _still_applies and not _still_applies():
        for name in (MASK, ORDER, RULE, _PATH):  # a later task's children are not ours to mask
            _putenv(name, os.environ[name]) if name in os.environ else _unsetenv(name)
        unlock()
    return _rule


def _permitted(name: Any, value: Any) -> str | None:
    """What to store in place of `value` (None: a deletion); None if the write may pass."""
    global _narrowed
    rule, variable = _active_rule(), os.fsdecode(name)
    text = None if value is None else os.fsdecode(value)
    if rule is None:
        return None
    if variable == ORDER and rule.counts_by_index:
        return PCI_ORDER
    if variable == _PATH and rule.entries:
        return startup_variables(rule, {_PATH: text or ""})[_PATH]
    if variable != MASK:
        return None
    if _children_only and text == os.environ.get(MASK) and not _narrowed:
        return rule.mask  # code that puts back the environment that it saved
    mask = rule.translate(text)
    _narrowed |= bool(rule.entries) and mask != rule.mask
    return mask


def _child_environment(rule: MaskRule, given: Mapping[Any, Any]) -> dict[str, str]:
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    asked = environment.get(MASK)
    if asked is None or asked != os.environ.get(MASK):
        environment[MASK] = rule.translate(asked)
    elif _children_only and not _narrowed:
        environment[MASK] = rule.mask
    return environment | rule_variables(rule, environment)


def _child_arguments(rule: MaskRule, arguments: Any, shell: bool) -> Any:
    if isinstance(arguments, str):
        return _shell_command(rule, arguments) if shell else arguments
    if not isinstance(arguments, list | tuple):
        return arguments
    words = []
    for word in arguments:  # the shell or env may come after timeout, nohup or numactl
        words.append(_shell_command(rule, word) if shell and isinstance(word, str) else word)
        shell = shell or os.path.basename(os.fsdecode(word)) in _SHELLS
    return words


def _shell_command(rule: MaskRule, command: str) -> str:
    if rule.entries and shlex.quote(STARTUP_FOLDER) == STARTUP_FOLDER:
        command = re.sub(rf"{ASSIGNMENT_START}{_PATH}=", rf"\g<0>{STARTUP_FOLDER}:", command)
    return rule.translate_shell(command)


class _LockedEnviron(os._Environ):  # type: ignore[type-arg]
    def __setitem__(self, name: Any, value: Any) -> None:
        permitted = _permitted(name, value) if isinstance(value, str | bytes) else None
        if permitted is None:
            super().__setitem__(name, value)
            return
        _putenv(name, permitted)
        if _children_only and value == self.get(name):
            return
        self._data[os.fsencode(name)] = os.fsencode(permitted)  # type: ignore[attr-defined]

    def __delitem__(self, name: Any) -> None:
        if (permitted := _permitted(name, None)) is None:
            super().__delitem__(name)
        else:
            self[name] = permitted

    def clear(self) -> None:
        for name in list(self):  # the inherited loop would never end, since the mask stays
            del self[name]


def _locked_putenv(name: Any, value: Any) -> None:
    permitted = _permitted(name, value)
    _putenv(name, value if permitted is None else permitted)


def _locked_unsetenv(name: Any) -> None:
    if (permitted := _permitted(name, None)) is None:
        _unsetenv(name)
    else:
        _putenv(name, permitted)


def _with_child_environment(spawn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(spawn)
    def locked(path: Any, argv: Any, env: Any, **options: Any) -> Any:
        if (rule := _active_rule()) and env is not None:
            env = _child_environment(rule, env)
        return spawn(path, argv, env, **options)

    return locked


@functools.cache
def _intercept() -> None:
    system, popen = os.system, subprocess.Popen.__init__
    signature = inspect.signature(popen)

    @functools.wraps(popen)
    def locked_popen(*arguments: Any, **options: Any) -> None:
        if rule := _active_rule():
            call = signature.bind(*arguments, **options)
            given = call.arguments
            given["args"] = _child_arguments(rule, given["args"], given.get("shell", False))
            if given.get("env") is not None:
                given["env"] = _child_environment(rule, given["env"])
            arguments, options = call.args, call.kwargs
        popen(*arguments, **options)

    @functools.wraps(system)
    def locked_system(command: Any) -> int:
        rule = _active_rule()
        return system(_child_arguments(rule, command, shell=True) if rule else command)

    os.environ.__class__ = os.environb.__class__ = _LockedEnviron
    subprocess.Popen.__init__ = locked_popen  # type: ignore[method-assign]
    # Popen's own call of posix_spawn would translate a second time.
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]
    replacements: dict[str, Any] = {
        "putenv": _locked_putenv,
        "unsetenv": _locked_unsetenv,
        "system": locked_system,
    }
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        replacements[name] = _with_child_environment(getattr(os, name))
    for name, function in replacements.items():
        function.__module__, function.__qualname__ = "os", name  # where pickle will look
        setattr(os, name, function)
