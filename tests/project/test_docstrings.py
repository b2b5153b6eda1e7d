"""`help()` is enough: each public name is documented, with every one of its parameters."""

import inspect
import re
import textwrap

import public_surface
import pytest


def documented():
    """(path, docstring, the function whose parameters it must name)"""
    for path, value in public_surface.exported().items():
        if not inspect.isclass(value):
            yield path, value.__doc__, value
            continue
        # Without one of its own, a dataclass or a named tuple has its signature as a docstring.
        text = vars(value).get("__doc__") or ""
        text = "" if text.startswith(f"{value.__name__}(") else text
        if text and inspect.isfunction(value.__init__):
            text += f"\n{value.__init__.__doc__ or ''}"
        yield path, text, value if public_surface.is_constructed(value) else None
        for name, member in public_surface.members(value).items():
            if name != "__enter__":
                yield f"{path}.{name}", member.__doc__, member if callable(member) else None


def entries(text, heading):
    """What a docstring says of each name under this heading."""
    sections = re.findall(rf"(?m)^( *){heading}:\n((?:\1 +.*\n?|\n)+)", text)
    found = {}
    for _, section in sections:
        found |= dict(re.findall(r"(?m)^\**(\w+): (.*(?:\n .*)*)", textwrap.dedent(section)))
    return found


def faults_in(text, function):
    if not text:
        return ["no docstring"]
    if function is None:
        return []
    names = inspect.signature(function).parameters.keys() - {"self"}
    arguments = entries(text, "Args")
    described = (entries(text, "Attributes") if inspect.isclass(function) else {}) | arguments
    return [
        *(f"{name} is not described" for name in names if not says_more(name, described.get(name))),
        *(f"{name} is no parameter" for name in arguments.keys() - names),
    ]


def says_more(name, entry):
    """Whether the entry has words besides the name's own and articles."""
    words = set(re.findall(r"\w+", (entry or "").lower()))
    return bool(words - {name, *name.split("_"), "a", "an", "the", "to", "of", "todo"})


@pytest.mark.parametrize(
    ("text", "faults"),
    [
        ("Args:\n    batch_size: Rows at\n        a time.\n\nReturns:\n    rows: Those.", []),
        ("Read `batch_size` rows.", ["batch_size is not described"]),
        ("Returns:\n    batch_size: Rows at a time.", ["batch_size is not described"]),
        ("Args:\n    batch_size: The batch size.", ["batch_size is not described"]),
        ("Args:\n    batch_size: Rows at a time.\n    seed: Gone.", ["seed is no parameter"]),
    ],
)
def test_a_mention_is_no_description(text, faults):
    assert faults_in(text, lambda batch_size: None) == faults


def test_every_public_name_describes_its_parameters():
    faults = {path: faults_in(text, function) for path, text, function in documented()}
    assert {path: found for path, found in faults.items() if found} == {}
