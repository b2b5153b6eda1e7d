"""A program that follows a release's manual keeps working. Everything else may change."""

import ast
import json
from pathlib import Path

import public_surface
import pytest

import spark_gpu_bind as sgb
from spark_gpu_bind import settings
from spark_gpu_bind.xgboost import XGBClassifier

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
# XGBoost's own names, which the manual promises and the signatures do not show.
SYNONYMS = {
    "alpha": "reg_alpha",
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "n_jobs": "nthread",
    "min_split_loss": "gamma",
    "random_state": "seed",
    "num_boost_round": "n_estimators",
    "num_round": "n_estimators",
}
CHOICES = {
    "mode": ["isolate", "select"],
    "addresses": ["auto", "index", "position"],
    "mask_style": ["uuid", "index"],
}


@pytest.fixture(scope="module")
def today():
    return public_surface.describe()


@pytest.fixture(
    params=sorted(Path(__file__).with_name("releases").glob("*.json")), ids=lambda path: path.stem
)
def release(request):
    return json.loads(request.param.read_text())


def breaks(old, new):
    """The parameters through which a call that fitted `old` would fail or differ under `new`."""
    by_name = {name: (kind, default) for name, kind, default in new}
    kinds = {kind for _, kind, _ in new}
    found = []
    for position, (name, kind, default) in enumerate(old):
        new_kind, new_default = by_name.get(name, (None, None))
        if kind == "VAR_POSITIONAL":
            kept = [each[1] for each in new[position : position + 1]] == [kind]
        elif kind == "VAR_KEYWORD":  # they may be spelt out; other tests hold their names
            kept = bool(kinds & {"VAR_KEYWORD", "KEYWORD_ONLY"})
        elif kind in POSITIONAL:
            kept = [each[:2] for each in new[position : position + 1]] == [[name, kind]]
        else:
            kept = new_kind in BY_NAME
        if not kept or default not in (None, new_default):
            found.append(name)
    known = {name for name, _, _ in old}
    added = [each for each in new if each[0] not in known and not each[1].startswith("VAR_")]
    return found + [name for name, _, default in added if default is None]


@pytest.mark.parametrize(
    ("signature", "broken"),
    [
        ("a, b=1, new=0, *, c=2, newer=0, **rest", []),
        ("a=0, b=1, c=2, *, spelt_out=0", []),
        ("a, new=0, b=1, *, c=2, **rest", ["b"]),
        ("a, *, b=1, c=3, **rest", ["b", "c"]),
        ("x, b, *, c=2, new, **rest", ["a", "b", "x", "new"]),
        ("a, b=1", ["c", "rest"]),
    ],
)
def test_the_comparison_tells_additions_from_breaks(signature, broken):
    old = public_surface.parameters(lambda a, b=1, *, c=2, **rest: None)
    assert breaks(old, public_surface.parameters(eval(f"lambda {signature}: None"))) == broken


def test_calls_still_fit(release, today):
    assert release["signatures"].keys() - today["signatures"].keys() == set()
    found = {
        path: breaks(old, today["signatures"][path]) for path, old in release["signatures"].items()
    }
    # The default depends on `each_row`, and is the released one for each call that fitted then.
    assert sgb.predict_udf(id, "long").format == "torch"
    found["spark_gpu_bind.predict_udf"].remove("format")
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("section", ["attributes", "bases", "files"])
def test_no_name_is_gone(release, today, section):
    gone = {
        key: set(old) - set(today[section].get(key, ())) for key, old in release[section].items()
    }
    assert {key: names for key, names in gone.items() if names} == {}
    assert release[section].keys() <= today[section].keys()


def test_estimators_and_models_take_the_same_keywords(release):
    for path, defaults in release["keywords"].items():
        kind = public_surface.exported()[path]
        instance = public_surface.instance_of(kind)
        assert {name: repr(instance.getOrDefault(name)) for name in defaults} == defaults
        values = {
            name: ast.literal_eval(text.replace("nan", "0.5")) for name, text in defaults.items()
        }
        assert instance.setParams(**values) is instance
        if not hasattr(kind, "from_booster"):
            assert {name: kind(**values).getOrDefault(name) for name in values} == values
        for name in defaults:
            accessor = name.title().replace("_", "")
            assert hasattr(instance, f"get{accessor}") and hasattr(instance, f"set{accessor}")
    for synonym, name in SYNONYMS.items():
        assert XGBClassifier(**{synonym: 7}).getOrDefault(name) == 7


def test_commands_parse_the_same_arguments(release, today):
    for argument, old in release["arguments"].items():
        new = today["arguments"][argument]
        assert (new["nargs"], new["required"]) == (old["nargs"], old["required"]), argument
        assert old["default"] in (None, new["default"]), argument
        assert not new["choices"] or set(old["choices"] or [None]) <= set(new["choices"]), argument
    commands = {argument.rpartition(" ")[0] for argument in release["arguments"]}
    added = today["arguments"].keys() - release["arguments"].keys()
    assert not [
        a for a in added if today["arguments"][a]["required"] and a.rpartition(" ")[0] in commands
    ]


def test_settings_keep_their_defaults_and_values(release, today):
    assert {name: today["settings"].get(name) for name in release["settings"]} == release[
        "settings"
    ]
    for name, default in release["settings"].items():
        for value in CHOICES.get(name, [not default if isinstance(default, bool) else default]):
            assert (
                getattr(settings.load({f"SPARK_GPU_BIND_{name.upper()}": str(value)}), name)
                == value
            )
