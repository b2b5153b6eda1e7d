"""XGBoost estimators for Spark ML, and a tracker that sees no GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spark_gpu_bind.xgboost.estimators import XGBClassifier, XGBRanker, XGBRegressor
    from spark_gpu_bind.xgboost.model import XGBModel
    from spark_gpu_bind.xgboost.tracking import Tracker, tracker

__all__ = ["Tracker", "XGBClassifier", "XGBModel", "XGBRanker", "XGBRegressor", "tracker"]

# Loaded on first use: the tracker's process and predicting workers have no use for Spark ML.
_HOMES = {"XGBModel": "model", "Tracker": "tracking", "tracker": "tracking"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'estimators')}"), name)
