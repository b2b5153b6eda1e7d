"""Act on a library once the user's code imports it, without importing it ourselves."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from spark_gpu_bind import patches


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:  # the daemon has preloaded it
        action(sys.modules[name])
    else:
        patches.install("sys.meta_path", sys, [_ImportWatch(name, action), *sys.meta_path])


class _ImportWatch:
    """Not wrapt's: an executor that is shipped this package may have no other."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _ActingLoader(spec, self._action)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    def __init__(self, spec: ModuleSpec, action: Callable[[ModuleType], None]) -> None:
        assert spec.loader
        self._spec, self._loader, self._action = spec, spec.loader, action

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._action(sys.modules[self._spec.name])

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)
