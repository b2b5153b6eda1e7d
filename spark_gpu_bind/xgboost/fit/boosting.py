"""One set of parameters on one rank: what XGBoost is told, and the rounds that it runs."""

from dataclasses import replace

import xgboost
from pyspark import TaskContext
from xgboost import Booster

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.xgboost.fit import constraints, metrics
from spark_gpu_bind.xgboost.fit.rounds import Rounds, best_so_far
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.saved.description import CLASSIFIER, RANKER, Description, with_trees


def parameters(
    values: FitValues, device: Device, model: Description, has_trees: bool
) -> dict[str, object]:
    """For xgboost.train. Raises SettingError if the objective does not suit the classes."""
    classes, task = len(model.classes or ()), TaskContext.get()
    classifying = "multi:softprob" if classes > 2 else "binary:logistic"
    default = {RANKER: "rank:ndcg", CLASSIFIER: classifying}
    chosen = {
        "objective": default.get(values.task, "reg:squarederror"),
        "nthread": task.cpus() if task else 1,
        "tree_method": "hist",
        **constraints.by_position(values.parameters, model.features),
        "device": str(device),
    }
    if has_trees and "objective" not in values.parameters:
        del chosen["objective"]  # the trees so far keep theirs
    elif chosen["objective"] == "multi:softprob" and classes:
        chosen["num_class"] = classes
    elif classes > 2:
        raise SettingError(
            f"objective is {chosen['objective']!r}, but the label has {classes} classes. "
            "Remove it, or use 'multi:softprob'."
        )
    return chosen


def boost(
    chosen: dict[str, object], earlier_trees: Booster | None, progress: Rounds, blank: Description
) -> tuple[bytes, Description]:
    """The saved booster, and `blank` with what training has added to it."""
    values, matrices, metric = progress.values, progress.matrices, progress.values.custom_metric
    if metric and progress.context.world_size > 1:
        metric = metrics.on_all_rows(metric, [matrix for matrix, _ in matrices])
    booster = xgboost.train(
        chosen,
        matrices[0][0],
        values.n_estimators - progress.done,
        evals=matrices,
        obj=values.obj,
        custom_metric=metric,
        xgb_model=earlier_trees,
        callbacks=[progress],
        verbose_eval=False,
    )
    noted = booster.attr("best_iteration")  # by an EarlyStopping callback
    best = None if noted is None else int(noted)
    if (own := best_so_far(progress.history, values)) is not None:
        best = booster.num_boosted_rounds() - progress.done + own
    if best is not None:
        booster = booster[: best + 1]  # so that plain XGBoost predicts the same from the file
    described = replace(blank, best_iteration=best, history=progress.history)
    return bytes(booster.save_raw("ubj")), with_trees(described, booster, xgboost.__version__)
