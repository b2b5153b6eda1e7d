"""An estimator's parameters for one fit, checked once on the driver."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pyspark.sql import DataFrame

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.gang.network import Network
from spark_gpu_bind.gang.options import GangOptions
from spark_gpu_bind.storage.locations import PathLike
from spark_gpu_bind.xgboost.features.roles import ROLES
from spark_gpu_bind.xgboost.fit.objectives import booster_parameters
from spark_gpu_bind.xgboost.keywords import Metric, Objective
from spark_gpu_bind.xgboost.saved.description import Task

if TYPE_CHECKING:
    from xgboost.callback import TrainingCallback

_AS_GIVEN = (*ROLES, "features", "obj", "custom_metric")


@dataclass(frozen=True)
class FitValues:
    """The fields are the estimator's keywords; `parameters` are XGBoost's own."""

    task: Task
    features: str | Sequence[str] | None
    label: str | Sequence[str]
    weight: str | None
    base_margin: str | None
    group: str | None
    validation: str | DataFrame | None
    n_estimators: int
    early_stopping_rounds: int | None
    maximize: bool | None
    missing: float
    max_categories: int
    sparse: bool | None
    external_memory: bool | None
    obj: Objective | None
    custom_metric: Metric | None
    callbacks: Sequence["TrainingCallback"]
    checkpoint_dir: PathLike | None
    checkpoint_interval: int
    max_restarts: int
    balance: bool
    direct_read: bool
    gang: GangOptions
    parameters: Mapping[str, object]

    @classmethod
    def checked(cls, task: Task, given: Mapping[str, Any]) -> Self:
        """From the values as they were typed. Raises SettingError for one that cannot be used."""

        def flag(name: str) -> bool | None:
            return None if given[name] is None else settings.flag(name, given[name])

        def count(name: str, least: int = 1) -> int:
            return settings.count(name, given[name], least)

        stops_early = given["early_stopping_rounds"] is not None
        patience = count("early_stopping_rounds") if stops_early else None
        if stops_early and given["validation"] is None:
            raise SettingError("early_stopping_rounds needs `validation`: a column or a DataFrame.")
        callbacks = given["callbacks"] or ()
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(hasattr(each, "after_iteration") for each in callbacks):
            raise SettingError("callbacks must be instances of xgboost.callback.TrainingCallback.")
        return cls(
            task=task,
            **{name: given[name] for name in _AS_GIVEN},
            n_estimators=count("n_estimators"),
            early_stopping_rounds=patience,
            maximize=flag("maximize"),
            missing=cls.missing_number(given["missing"]),
            max_categories=count("max_categories"),
            sparse=flag("sparse"),
            external_memory=flag("external_memory"),
            callbacks=callbacks,
            checkpoint_dir=given["checkpoint_dir"] or None,
            checkpoint_interval=count("checkpoint_interval"),
            max_restarts=count("max_restarts", least=0),
            balance=bool(flag("balance")),
            direct_read=bool(flag("direct_read")),
            gang=GangOptions(
                workers=given["workers"],
                device=given["device"],
                timeout=given["timeout"],
                wait_for_slots=given["wait_for_slots"],
                network=given["network"] or Network(),
                memory_budget=given["memory_budget"],
                progress=bool(flag("progress")),
            ),
            parameters=booster_parameters(task, given),
        )

    @staticmethod
    def missing_number(given: float | str | None) -> float:
        """The `missing` keyword as a number; NaN for None. Raises SettingError."""
        try:
            return float("nan" if given is None else given)
        except (TypeError, ValueError):
            raise SettingError(f"missing is {given!r}; use a number.") from None
