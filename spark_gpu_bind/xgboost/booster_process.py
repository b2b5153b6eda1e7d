"""The process that opens a foreign model, since XGBoost may create a context when it does.

It reads the model from standard input, and prints what it finds as one JSON line.
"""

import base64
import json
import sys
from typing import Any

from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.description import booster_facts


def _examine(saved: bytes, best_round_only: bool) -> dict[str, Any]:
    xgb = library.xgboost()
    booster = library.load_booster(saved)
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise ValueError("it is a gblinear model, and only trees are supported.")
    if best_round_only and (best := booster.attr("best_iteration")):
        booster = booster[: int(best) + 1]
    if learner["objective"]["name"] == "multi:softmax":  # the same trees, with probabilities
        booster.set_param({"objective": "multi:softprob"})
    return {
        "objective": learner["objective"]["name"],
        "names": booster.feature_names or [],
        "categories": library.stored_categories(booster),
        "facts": booster_facts(booster, xgb.__version__),
        "saved": base64.b64encode(booster.save_raw("ubj")).decode(),
    }


def main(best_round_only: str) -> None:
    try:
        answer = _examine(sys.stdin.buffer.read(), best_round_only == "True")
    except Exception as error:
        answer = {"error": str(error).split("Stack trace")[0].strip()[:300]}
    print("\n" + json.dumps(answer))
