"""XGBoost's own parameters, and the objectives and metrics that need special care."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.xgboost.keywords import BOOSTER_PARAMETERS, KEYWORDS
from spark_gpu_bind.xgboost.saved.description import CLASSIFIER, RANKER, Task

CENSORED = "survival:aft"  # its label is a lower and an upper bound
_WORDS = ("booster", "grow_policy", "multi_strategy", "objective", "sampling_method", "tree_method")
_COMPARE_ALL_ROWS = ("survival:cox", "cox-nloglik", "ams")
_COMPARE_A_QUERYS_ROWS = ("rank:", "ndcg", "map", "pre")  # without groups, all rows are one query


def booster_parameters(task: Task, values: Mapping[str, Any]) -> dict[str, object]:
    """Those of an estimator's values that go to XGBoost. Raises SettingError."""
    given = {name: values[name] for name in BOOSTER_PARAMETERS if values[name] is not None}
    extra = dict(values["extra_params"] or {})
    if own := [name for name in extra if name in KEYWORDS or name == "num_class"]:
        raise SettingError(f"extra_params holds {own}. Pass those as keywords, or remove them.")
    if callable(given.get("objective")) or callable(given.get("eval_metric")):
        raise SettingError("Pass a custom objective as `obj`, and a metric as `custom_metric`.")
    given |= {name: str(given[name]).strip().lower() for name in _WORDS if name in given}
    settings.choice("tree_method", given.get("tree_method", "hist"), ("hist", "auto"))
    settings.choice("booster", given.get("booster", "gbtree"), ("gbtree", "dart"))
    if task == CLASSIFIER and "objective" in given:
        objective = given["objective"].replace("multi:softmax", "multi:softprob")
        allowed = ("binary:logistic", "multi:softprob")
        given["objective"] = settings.choice("A classifier's objective", objective, allowed)
    if isinstance(given.get("eval_metric"), tuple):
        given["eval_metric"] = list(given["eval_metric"])
    if isinstance(given.get("quantile_alpha"), list | tuple):
        given["quantile_alpha"] = np.asarray(given["quantile_alpha"])
    return given | extra


def objective_of(parameters: Mapping[str, object], continued: bytes | None) -> str:
    """The one that was asked for, or else that of the booster that is continued, or else ""."""
    # Read from the UBJSON's bytes, since the driver does not load XGBoost.
    pattern = rb"(?s)objective\{.{0,600}?nameSL.{8}([a-z]+:[a-z]+)"
    stored = re.search(pattern, continued or b"")
    return str(parameters.get("objective", stored[1].decode() if stored else ""))


def metric_names(parameters: Mapping[str, object]) -> list[str]:
    given = parameters.get("eval_metric", [])
    return list(map(str, given if isinstance(given, list) else [given]))


def require_divisible(task: Task, objective: str, parameters: Mapping[str, object]) -> None:
    """Raises SettingError for what several ranks would each compute from their own rows alone."""
    whole = _COMPARE_ALL_ROWS + (() if task == RANKER else _COMPARE_A_QUERYS_ROWS)
    for name in (objective, *metric_names(parameters)):
        if re.sub(r"[@-][\d.-]*$|(?<=^rank:).*", "", name.strip().lower()) in whole:
            raise SettingError(
                f"{name} compares each row with all the others, and a rank sees only its own. Pass "
                "workers=1, or choose another: survival:aft and XGBRanker's `group` divide well."
            )
    if task == RANKER and settings.flag(name := "lambdarank_unbiased", parameters.get(name, False)):
        raise SettingError(f"{name} learns its correction from one rank's rows. Pass workers=1.")
