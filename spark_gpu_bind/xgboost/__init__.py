"""XGBoost estimators for Spark ML, and a tracker that sees no GPU."""

from typing import TYPE_CHECKING

from spark_gpu_bind.facade import lazy_attributes

if TYPE_CHECKING:
    from spark_gpu_bind.xgboost.estimators import XGBClassifier, XGBRanker, XGBRegressor
    from spark_gpu_bind.xgboost.model import XGBModel
    from spark_gpu_bind.xgboost.tracking import Tracker, tracker

__all__ = ["Tracker", "XGBClassifier", "XGBModel", "XGBRanker", "XGBRegressor", "tracker"]

__getattr__, __dir__ = lazy_attributes(
    globals(),
    {
        "estimators": ("XGBClassifier", "XGBRanker", "XGBRegressor"),
        "model": ("XGBModel",),
        "tracking": ("Tracker", "tracker"),
    },
)
