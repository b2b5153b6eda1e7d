"""From an estimator's parameters to a checked fit, and from its result to a model."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pyspark.sql import DataFrame

from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.xgboost.features.roles import names
from spark_gpu_bind.xgboost.fit import job, objectives, sharing
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.model import XGBModel
from spark_gpu_bind.xgboost.params import MODEL_PARAMETERS, TRAINING_PARAMETERS, Parameters
from spark_gpu_bind.xgboost.saved import metadata
from spark_gpu_bind.xgboost.saved.description import Description, Task

# No model's business, and they may hold addresses and keys, or be whole models.
_NOT_RECORDED = ("checkpoint_dir", "network", "xgb_model")


@dataclass(frozen=True)
class Request:
    """One model to train. Making it raises SettingError for what needs no rows to refuse."""

    values: FitValues
    base: XGBModel | None  # the model that training continues
    given: Mapping[str, object]  # every parameter
    chosen: Mapping[str, object]  # those that were set

    @classmethod
    def of(cls, task: Task, estimator: Parameters, base: XGBModel | None = None) -> Self:
        """`base` is the estimator's `xgb_model`, if another request has opened it already."""
        given = estimator.values()
        base = _base_model(task, base or given["xgb_model"], given)
        values = FitValues.checked(task, given)
        if values.gang.workers > 1:
            continued = base.saved_booster if base else None
            objective = objectives.objective_of(values.parameters, continued)
            objectives.require_divisible(task, objective, values.parameters)
        margin = {"base_margin": values.base_margin} if values.base_margin else {}
        return cls(values, base, given, estimator.chosen() | margin)

    def model(self, booster: bytes, description: Description) -> XGBModel:
        """The trained model, which knows what it was trained with."""
        kept = {name: value for name, value in self.chosen.items() if name in MODEL_PARAMETERS}
        model = XGBModel(booster, description).setParams(**kept)
        recorded = {n: self.given[n] for n in TRAINING_PARAMETERS if n not in _NOT_RECORDED}
        plain = metadata.plain_values(recorded)
        return model._trained_with(
            {name: value for name, value in plain.items() if name in self.chosen},
            {name: value for name, value in plain.items() if name not in self.chosen},
        )


def requests_by_rows(
    task: Task, estimators: Sequence[Parameters]
) -> tuple[list[Request], list[list[int]]]:
    """A request for each estimator, and the groups of their indices that can share the rows."""
    requests: list[Request] = []
    groups: dict[Hashable, list[int]] = {}
    for index, estimator in enumerate(estimators):
        given = estimator.values()
        key = sharing.rows_key(given, FitValues.checked(task, given))
        group = groups.setdefault(key, [])
        requests.append(Request.of(task, estimator, requests[group[0]].base if group else None))
        group.append(index)
    for group in groups.values():  # a rank keeps one matrix at a time
        group.sort(key=lambda index: sharing.matrix_key(requests[index].values) or "")
    return requests, list(groups.values())


def fit_together(dataset: DataFrame, requests: Sequence[Request]) -> list[XGBModel]:
    """Train one group. Where its models are large, only the first of them come back."""
    base, sets = requests[0].base, [request.values for request in requests]
    trained = job.fit(dataset, sets, (base.saved_booster, base.description) if base else None)
    return [request.model(*each) for request, each in zip(requests, trained, strict=False)]


def _base_model(task: Task, base: object, values: dict[str, Any]) -> XGBModel | None:
    """Also gives `values` what they must share with the model that training continues."""
    if base is None:
        return None
    missing = FitValues.missing_number(values["missing"])
    given = None if math.isnan(missing) else missing
    if not isinstance(base, XGBModel):
        base = XGBModel.from_booster(
            base, values["features"], missing=given, sparse=values["sparse"]
        )
    known = [feature.name.lower() for feature in base.description.features]
    asked = [name.lower() for name in names(values["features"] or known)]
    if base.description.task != task or sorted(asked) != sorted(known):
        raise SettingError(
            f"xgb_model is a {base.description.task} on the features {known}. Continue it "
            "with the same kind of estimator and the same features."
        )
    if given not in (None, base.description.missing):
        raise SettingError(
            f"missing is {given}, but xgb_model was trained with "
            f"{base.description.missing}. Remove it: the model's own is used."
        )
    values["missing"] = base.description.missing
    values["base_margin"] = values["base_margin"] or base.getOrDefault("base_margin")
    return base
