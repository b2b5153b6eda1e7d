"""All that is known about a model besides its trees, so that the driver need not load XGBoost."""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final, Literal, cast, get_args

from spark_gpu_bind.xgboost.features.schema import ARRAY, Feature

if TYPE_CHECKING:
    from xgboost import Booster

Task = Literal["classifier", "regressor", "ranker"]
CLASSIFIER: Final = "classifier"
REGRESSOR: Final = "regressor"
RANKER: Final = "ranker"
Importance = Literal["gain", "weight", "cover", "total_gain", "total_cover"]
History = dict[str, dict[str, list[float]]]  # "train" or "validation" -> metric -> scores
Label = str | bool | int | float


@dataclass(frozen=True)
class Description:
    """A model's features, classes and history: the content of model.json."""

    task: Task
    features: tuple[Feature, ...]
    inputs: int = 0  # the matrix's width
    outputs: int = 0
    rounds: int = 0
    classes: tuple[Label, ...] | None = None  # None unless one label chooses among classes
    label: str | None = None
    missing: float = math.nan
    best_iteration: int | None = None
    history: History = field(default_factory=dict)
    importances: dict[str, dict[str, float]] = field(default_factory=dict)  # kind -> slot -> score
    xgboost_version: str = ""

    def input_names(self) -> list[str]:
        """A name for each column of the booster's matrix."""
        if len(self.features) == self.inputs and all(f.kind != ARRAY for f in self.features):
            return [feature.name for feature in self.features]
        if len(self.features) > 1 and any(feature.width is None for feature in self.features):
            return [f"f{slot}" for slot in range(self.inputs)]
        return [
            f"{feature.name}[{n}]" if feature.width != 1 else feature.name
            for feature in self.features
            for n in range(feature.width or self.inputs)
        ]

    def to_json(self) -> dict[str, object]:
        """Strict JSON has no NaN or infinity: they are written as text."""
        history = _map_history(self.history, _strict)
        return asdict(self) | {"missing": _strict(self.missing), "history": history}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Description":
        """The reverse of `to_json`."""
        features = tuple(Feature(**_with_tuples(feature)) for feature in values["features"])
        missing, history = float(values["missing"]), _map_history(values["history"], float)
        changed = {"features": features, "missing": missing, "history": history}
        return cls(**_with_tuples(values | changed))


def with_trees(blank: Description, booster: "Booster", version: str) -> Description:
    """With the fields that come from a Booster, which the XGBoost of that `version` has opened."""
    shape = json.loads(booster.save_config())["learner"]["learner_model_param"]
    slots = {name: n for n, name in enumerate(booster.feature_names or ())}
    importances = {}
    for kind in get_args(Importance):
        with contextlib.suppress(ValueError):  # trees with vector leaves have only some kinds
            scores = cast(dict[str, float], booster.get_score(importance_type=kind))
            importances[kind] = {str(slots.get(name, name[1:])): v for name, v in scores.items()}
    return replace(
        blank,
        inputs=int(shape["num_feature"]),
        outputs=max(int(shape["num_class"]), int(shape.get("num_target", 1)), 1),
        rounds=booster.num_boosted_rounds(),
        importances=importances,
        xgboost_version=version,
    )


def _with_tuples(record: dict[str, object]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in record.items()}


def _strict(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


def _map_history(history: History, convert: Callable[[float], object]) -> object:
    return {
        rows: {metric: list(map(convert, scores)) for metric, scores in metrics.items()}
        for rows, metrics in history.items()
    }
