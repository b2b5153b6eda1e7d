"""What happens after each boosting round: history, progress, early stopping and checkpoints."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import cast

from xgboost import Booster, DMatrix, callback
from xgboost.callback import TrainingCallback

from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.fit.metrics import corrected
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.saved.description import History

TRAIN, VALIDATION = "train", "validation"
STATE_ATTRIBUTE = "spark_gpu_bind_checkpoint"
_HIGHER_IS_BETTER = ("auc", "map", "ndcg", "pre", "ams", "interval-regression-accuracy")


@dataclass(frozen=True)
class FitState:
    """What a checkpoint holds besides its trees, as JSON in an attribute of the booster."""

    schema: str  # a digest of the features and the classes
    rows: list[int]  # their number, and their checksum
    done: int = 0
    history: History = field(default_factory=dict)


def best_round(metric: str, scores: Sequence[float], maximize: bool | None) -> int:
    """The first of the rounds with the best score."""
    if maximize is None:
        maximize = metric != "mape" and metric.startswith(_HIGHER_IS_BETTER)  # as XGBoost guesses
    losses = [math.inf if math.isnan(s) else -s if maximize else s for s in scores]
    return losses.index(min(losses))


def best_so_far(history: History, values: FitValues, rounds: int | None = None) -> int | None:
    """The best of the first `rounds`, by the last validation metric. None without stopping."""
    if not (values.early_stopping_rounds and history.get(VALIDATION)):
        return None
    metric, scores = list(history[VALIDATION].items())[-1]
    return best_round(metric, scores[:rounds], values.maximize)


def stops_after(rounds: int, history: History, values: FitValues) -> bool:
    best = best_so_far(history, values, rounds)
    return best is not None and rounds - 1 - best >= (values.early_stopping_rounds or 0)


def has_stopped(history: History, values: FitValues) -> bool:
    """Whether a fit with these values would have stopped early at some round of the history."""
    done = max(map(len, history.get(VALIDATION, {}).values()), default=0)
    return any(stops_after(n + 1, history, values) for n in range(done))


@dataclass(eq=False)
class Rounds(TrainingCallback):
    """A fit's only callback, which calls the user's: XGBoost 2.1 would call several in any order.

    It works from the whole history, and numbers rounds as if the fit had never been interrupted.
    """

    context: RankContext
    values: FitValues
    start: FitState
    other_rounds: tuple[int, int]  # of the models before and after it in the progress bar
    matrices: Sequence[tuple[DMatrix, str]]  # the training rows first, each with its name
    target: NumpyFormat

    def __post_init__(self) -> None:
        self.history, self.done = copy.deepcopy(self.start.history), self.start.done
        counts_itself = (callback.EarlyStopping, callback.TrainingCheckPoint)
        self._skipped = [
            (each, 0 if isinstance(each, counts_itself) else self.done)
            for each in self.values.callbacks
        ]

    def before_training(self, model: Booster) -> Booster:
        for each, skipped in self._skipped:
            model = each.before_training(model)
            if skipped and isinstance(each, callback.LearningRateScheduler):
                each.after_iteration(model, skipped - 1, {})  # it sets the next round's rate
        return model

    def after_training(self, model: Booster) -> Booster:
        for each in self.values.callbacks:
            model = each.after_training(model)
        return model

    def before_iteration(self, model: Booster, epoch: int, log: TrainingCallback.EvalsLog) -> bool:
        return any(each.before_iteration(model, epoch + n, log) for each, n in self._skipped)

    def after_iteration(self, model: Booster, epoch: int, log: TrainingCallback.EvalsLog) -> bool:
        if epoch == 0:  # left alone, XGBoost warns and trains on the CPU
            library.require_on(self.context.device, model)
        stop = self._record(model, cast(History, log))  # only xgboost.cv logs anything but floats
        return stop or any(each.after_iteration(model, epoch + n, log) for each, n in self._skipped)

    def _record(self, booster: Booster, log: History) -> bool:
        self.done += 1
        for rows, metric, score in corrected(booster, self.values, self.matrices, self.target):
            log[rows][metric][-1] = score
        latest = {}
        for rows, metrics in log.items():
            for metric, scores in metrics.items():
                self.history.setdefault(rows, {}).setdefault(metric, []).append(float(scores[-1]))
                latest[f"{rows}-{metric}"] = scores[-1]
        values, (before, after) = self.values, self.other_rounds
        stop = stops_after(self.done, self.history, values)
        total = self.done if stop else values.n_estimators
        self.context.progress(before + self.done, before + total + after, **latest)
        due = values.checkpoint_dir and self.done % values.checkpoint_interval == 0
        if due and self.done < total and self.context.rank == 0:
            self._checkpoint(booster)
        return stop

    def _checkpoint(self, booster: Booster) -> None:
        state = replace(self.start, done=self.done, history=self.history)
        booster.set_attr(**{STATE_ATTRIBUTE: json.dumps(asdict(state))})
        saved = bytes(booster.save_raw("ubj"))
        booster.set_attr(**{STATE_ATTRIBUTE: None})
        self.context.reporter.relay(saved)
