"""A package's public names, loaded on first use, so that daemons and workers stay light."""

import importlib
import sys
from collections.abc import Callable


def lazy_attributes(name: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for a package that imports its `__all__` under TYPE_CHECKING."""
    package = sys.modules[name]

    def load(attribute: str) -> object:
        if attribute not in package.__all__:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        home = importlib.import_module(_homes(name)[attribute])
        return vars(package).setdefault(attribute, getattr(home, attribute))

    return load, lambda: sorted({*vars(package), *package.__all__})


def _homes(package: str) -> dict[str, str]:
    """The module that the package's source imports each name from."""
    import ast
    import pkgutil

    nodes = ast.walk(ast.parse(pkgutil.get_data(package, "__init__.py") or b""))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return {alias.name: node.module or "" for node in imports for alias in node.names}
