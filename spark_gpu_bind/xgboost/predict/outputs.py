"""Which columns a model gives. Spark builds them for `transform`, and NumPy for `predict`."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from spark_gpu_bind.data.columns import Columns
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.xgboost.predict.predictor import CONTRIBUTIONS, LEAVES, RAW, VALUE
from spark_gpu_bind.xgboost.saved.description import CLASSIFIER, Description, Label

Kind = Literal[
    "number", "decisions", "class", "index", "label_index", "probabilities", "margins",
    "contributions", "leaves",
]  # fmt: skip
_SOURCES = {"margins": RAW, "contributions": CONTRIBUTIONS, "leaves": LEAVES}


class Outputs(NamedTuple):
    columns: dict[str, Kind]  # by name
    wanted: list[str]  # the predictor's scores that they are made from
    classes: Sequence[Label]  # Spark's evaluators take only doubles, so numbers become those
    label: str | None  # the table's column, if it is needed


def outputs(model: Description, values: Mapping[str, object], table: Columns) -> Outputs:
    """`values` are the model's parameters. Raises SettingError if two columns share a name."""
    classes = model.classes or ()
    if numeric := all(map(_is_exact_in_double, classes)):
        classes = tuple(map(float, classes))
    kinds: dict[str, Kind] = {"prediction_col": "number"}
    if model.task == CLASSIFIER:
        kinds["prediction_col"] = "class" if classes else "decisions"  # of several yes-or-no labels
        kinds |= {"probability_col": "probabilities", "raw_prediction_col": "margins"}
    if not numeric or classes != tuple(range(len(classes))):
        kinds["prediction_index_col"] = "index"
        if values["label_index_col"] and model.label is not None and model.label in table:
            kinds["label_index_col"] = "label_index"
    elif classes:
        kinds["prediction_col"] = "index"
    kinds |= {"contributions_col": "contributions", "leaf_col": "leaves"}
    named = [(str(values[key]), kind) for key, kind in kinds.items() if values[key]]
    if len(dict(named)) < len(named):
        names = [name for name, _ in named]
        raise SettingError(f"Two output columns share a name: {names}. Give each its own.")
    others = [_SOURCES[kind] for _, kind in named if kind in _SOURCES]
    label = model.label if "label_index_col" in kinds else None
    return Outputs(dict(named), [VALUE, *others], classes, label)


def _is_exact_in_double(label: Label) -> bool:
    return not isinstance(label, str | bool) and abs(label) <= 2**53
