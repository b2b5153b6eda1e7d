"""Opens a booster in a helper process, since XGBoost may create a context when it does."""

import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.saved.description import REGRESSOR, Description, with_trees


class Examined(NamedTuple):
    """The helper's answer. `names` and `categories` are empty if the booster has none."""

    objective: str
    names: list[str]
    categories: dict[int, list[object]]  # by column
    trees: Description  # with only the fields that come from them
    saved: bytes


def examine(saved: bytes, best_round_only: bool) -> Iterator[Examined]:
    """The helper's work. With `best_round_only`, the trees after the best round are cut."""
    sys.modules["sklearn"] = None  # type: ignore[assignment]  # XGBoost would load it, for 1 s
    xgb = library.xgboost()
    booster = library.load_booster(saved)
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise ValueError("it is a gblinear model, and only trees are supported.")
    if best_round_only and (best := booster.attr("best_iteration")):
        booster = booster[: int(best) + 1]
    if learner["objective"]["name"] == "multi:softmax":  # the same trees, with probabilities
        booster.set_param({"objective": "multi:softprob"})
    yield Examined(
        objective=learner["objective"]["name"],
        names=list(booster.feature_names or ()),
        categories=library.stored_categories(booster),
        trees=with_trees(Description(REGRESSOR, ()), booster, xgb.__version__),
        saved=bytes(booster.save_raw("ubj")),
    )
