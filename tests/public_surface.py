"""The package's public names. Run as a program, it prints those that the manual documents.

To record a release, with its source tree on PYTHONPATH:

python tests/public_surface.py > tests/project/releases/VERSION.json
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import json
import re
import tomllib
import typing
from pathlib import Path
from unittest import mock

import spark_gpu_bind

PACKAGE = "spark_gpu_bind"
FACADES = (PACKAGE, f"{PACKAGE}.testing", f"{PACKAGE}.xgboost")
ROOT = Path(spark_gpu_bind.__file__).parent.parent
HOOKS = (f"{PACKAGE}.daemon", f"{PACKAGE}.worker")
# Programs are given these, and never call their constructors.
ONLY_RETURNED = ("PredictUdf", "RankContext", "Tracker", "XGBModel")
# The manual has these words for something else, such as a parameter, and not for an attribute.
NAMESAKES = re.compile(
    r"XGB\w+\.task|predict_udf\(\)\.(?!with_|register|__call__)|executors\.(executor|gpus|host|tasks)"
)


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == PACKAGE


def exported():
    """Each public function and class, by the path that programs use."""
    found = {}
    for module in map(importlib.import_module, FACADES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    errors = importlib.import_module(f"{PACKAGE}.errors")
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if is_ours(kind):
            found[f"{errors.__name__}.{name}"] = kind
    return found


def members(kind):
    """The public methods and properties that this package defines on a class."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name, value in vars(base).items():
            function = getattr(value, "__func__", value)
            wanted = not name.startswith("_") or name in ("__call__", "__enter__")
            if wanted and not inspect.isclass(function) and hasattr(function, "__get__"):
                found[name] = getattr(kind, name)
    return found


def _attributes(kind):
    names = set(dir(kind))
    for base in filter(is_ours, kind.__mro__):
        names |= set(inspect.get_annotations(base))
        for statement in re.findall(
            r"(?m)^ +(self\.[\w., ]+)(?::[^=\n]+)? = ", inspect.getsource(base)
        ):
            names |= set(re.findall(r"self\.(\w+)", statement))
    inherited = {name for base in kind.__mro__ if not is_ours(base) for name in dir(base)}
    return sorted(name for name in names - inherited if not name.startswith("_"))


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _classes_in(hint):
    if inspect.isclass(hint) and is_ours(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from _classes_in(argument)


def _describe(path, value, record, public):
    if not inspect.isclass(value):
        record["signatures"][path] = parameters(value)
        for kind in _classes_in(typing.get_type_hints(value).get("return")):
            _describe(f"{path}()", kind, record, public)
        return
    record["attributes"][path] = _attributes(value)
    bases = [base for base in value.__mro__[1:-1] if base in public or not is_ours(base)]
    record["bases"][path] = sorted({base.__name__ for base in bases} - {"ABC", "Generic"})
    if value in public and is_constructed(value):
        record["signatures"][path] = parameters(value)
    for name, member in members(value).items():
        if callable(member):
            record["signatures"][f"{path}.{name}"] = parameters(member)
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            for inner in _classes_in(field.type):
                _describe(f"{path}.{field.name}", inner, record, public)


def is_constructed(kind):
    """Whether programs call it, with parameters that this package chose."""
    plain_error = issubclass(kind, Exception) and not inspect.isfunction(kind.__init__)
    return kind.__name__ not in ONLY_RETURNED and not plain_error


def _command_line():
    """Each argument of each command, as {"COMMAND ARGUMENT": how it is parsed}."""
    from spark_gpu_bind.cli.main import main

    def caught(parser, *_):
        raise LookupError(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", caught):
            main(["--version"])
    except LookupError as error:
        return dict(_arguments("spark-gpu-bind", error.args[0]))


def _arguments(command, parser):
    positions = iter(range(100))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _arguments(f"{command} {name}", inner)
            continue
        facts = {"nargs": action.nargs, "default": action.default, "required": action.required}
        for flag in action.option_strings or [f"#{next(positions)}"]:
            yield f"{command} {flag}", facts | {"choices": list(action.choices or ())}


def instance_of(kind):
    """An estimator or a model, with every parameter at its default."""
    if not hasattr(kind, "from_booster"):
        return kind()
    import xgboost

    return kind.from_booster(xgboost.train({}, xgboost.DMatrix([[1]], [1]), 1), "x")


def _keywords(instance):
    """Each keyword with its default, but for those of a model that training has settled."""
    for key, default in instance.extractParamMap().items():
        with contextlib.suppress(spark_gpu_bind.GpuBindError):
            instance.setParams(**{key.name: default})
            yield key.name, repr(default)


def describe():
    from spark_gpu_bind import settings

    record = {"signatures": {}, "attributes": {}, "bases": {}, "keywords": {}}
    names = exported()
    for path, value in names.items():
        _describe(path, value, record, list(names.values()))
        if hasattr(value, "setParams"):
            record["keywords"][path] = dict(_keywords(instance_of(value)))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    record["files"] = {
        "scripts": sorted(project["scripts"]),
        "extras": sorted(project["optional-dependencies"]),
        "conf": sorted(path.name for path in (ROOT / "conf").iterdir()),
        "hooks": [name for name in HOOKS if importlib.util.find_spec(name)],
    }
    record["arguments"] = _command_line()
    record["settings"] = dataclasses.asdict(settings.load({}))
    return record


def manuals_code():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages)
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def only_documented(record):
    """A function that the manual names keeps all its parameters, since `help()` lists them."""
    code = manuals_code()
    words = set(re.findall(r"\w+", code))
    named = set(re.findall(r"[.`](\w+)", code)) | {"__call__", "xgboost"}
    named |= {word for word in words if word[0].isupper()} | set(dir(spark_gpu_bind.errors))

    def holds(path):
        return set(re.findall(r"\w+", path)[1:]) <= named and not NAMESAKES.search(path)

    def is_called(path):
        """Whether it is a function, or a class that the manual constructs."""
        return path not in record["attributes"] or f"{path.rpartition('.')[2]}(" in code

    files = record["files"]
    return record | {
        "signatures": {
            path: each
            for path, each in record["signatures"].items()
            if holds(path) and is_called(path)
        },
        "attributes": {
            path: [name for name in names if holds(f"{path}.{name}")]
            for path, names in record["attributes"].items()
            if holds(path)
        },
        "bases": {path: names for path, names in record["bases"].items() if names and holds(path)},
        "files": files | {"extras": [name for name in files["extras"] if name in words]},
        "arguments": {
            argument: facts
            for argument, facts in record["arguments"].items()
            if "#" in argument or re.search(rf"(?<![\w-]){argument.split()[-1]}\b", code)
        },
        "settings": {name: v for name, v in record["settings"].items() if name.upper() in words},
    }


if __name__ == "__main__":
    sections = (
        f" {json.dumps(name)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        + "\n }"
        for name, section in only_documented(describe()).items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
