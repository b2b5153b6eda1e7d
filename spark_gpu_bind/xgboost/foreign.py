"""Take in a model that was trained elsewhere."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from spark_gpu_bind.data.features import UNKNOWN, Feature
from spark_gpu_bind.errors import DataError, ModelFileError, SettingError
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.description import (
    CLASSIFIER,
    RANKER,
    REGRESSOR,
    Description,
    booster_facts,
)
from spark_gpu_bind.xgboost.inputs import names


def adopt(
    trained: Any,
    features: str | Sequence[str] | None,
    categories: Mapping[str, Sequence[Any]] | None,
    classes: Sequence[Any] | None,
    label: str | None,
    missing: float | None,
    sparse: bool | None,
) -> tuple[bytes, Description]:
    xgb = library.xgboost()
    booster = _own_copy(xgb, trained)
    if hasattr(trained, "getOrDefault"):  # from xgboost.spark
        features = features or trained.getOrDefault("features_cols") or trained.getFeaturesCol()
        missing = trained.getOrDefault("missing") if missing is None else missing
        sparse = trained.getOrDefault("enable_sparse_data_optim") if sparse is None else sparse
    elif missing is None:
        missing = getattr(trained, "missing", None)
    # Those wrappers predict with the best round, where a Booster uses every round.
    if hasattr(trained, "get_booster") and (best := booster.attr("best_iteration")):
        booster = booster[: int(best) + 1]

    learner = json.loads(booster.save_config())["learner"]
    objective = learner["objective"]["name"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise SettingError("This is a gblinear model, and only trees are supported.")
    if objective == "multi:softmax":  # the same trees, with probabilities
        booster.set_param({"objective": "multi:softprob"})
    classifies = objective == "binary:logistic" or objective.startswith("multi:")
    task = CLASSIFIER if classifies else RANKER if objective.startswith("rank:") else REGRESSOR
    facts = booster_facts(booster, xgb.__version__)
    count = facts["outputs"] if objective.startswith("multi:") else 2
    single_label = classifies and (objective.startswith("multi:") or facts["outputs"] == 1)
    if classes is not None and not (single_label and len(set(classes)) == len(classes) == count):
        wanted = f"{count} distinct classes" if single_label else "no classes"
        raise SettingError(f"This {objective} model takes {wanted}; got {list(classes)}.")
    given = range(count) if classes is None else classes
    description = Description(
        task=task,
        features=_features(booster, features, categories or {}, bool(sparse)),
        classes=tuple(getattr(c, "item", lambda c=c: c)() for c in given) if single_label else None,
        label=label,
        missing=math.nan if missing is None else float(missing),
        **facts,
    )
    return bytes(booster.save_raw("ubj")), description


def _own_copy(xgb: Any, trained: Any) -> Any:
    """Through its saved form, which names no device."""
    source = trained.get_booster() if hasattr(trained, "get_booster") else trained
    if hasattr(source, "save_raw"):
        source = source.save_raw("ubj")
    if not isinstance(source, bytes | bytearray | str | os.PathLike):
        raise SettingError(
            f"Give from_booster a trained XGBoost model or its file, not {source!r:.80}."
        )
    try:
        return xgb.Booster(model_file=bytearray(source) if isinstance(source, bytes) else source)
    except xgb.core.XGBoostError as error:
        cause = str(error).split("Stack trace")[0].strip()[:300]
        raise ModelFileError(f"XGBoost cannot load this model: {cause} Check the file.") from None


def _features(
    booster: Any,
    given: str | Sequence[str] | None,
    categories: Mapping[str, Sequence[Any]],
    sparse: bool,
) -> tuple[Feature, ...]:
    own = booster.feature_names or []
    columns = names(given or own)
    if not columns:
        raise DataError("The booster has no feature names. Pass features=[...], in its order.")
    if columns != own and sorted(columns) == sorted(own):
        raise DataError(f"The booster was trained on {own}. List `features` in that order.")
    if unknown := [name for name in categories if name not in columns]:
        raise DataError(f"`categories` names {unknown}, which are not among the features.")
    vocabularies = dict(categories)
    if "c" in (booster.feature_types or ()) and hasattr(booster, "get_categories"):  # XGBoost 3.1
        stored = booster.get_categories(export_to_arrow=True)
        for column, (_, values) in zip(
            columns, () if stored.empty() else stored.to_arrow(), strict=False
        ):
            if values is not None:
                vocabularies.setdefault(column, values.to_pylist())
    texts = {name: tuple(map(_as_spark_text, values)) for name, values in vocabularies.items()}
    return tuple(Feature(name, UNKNOWN, None, texts.get(name), sparse) for name in columns)


def _as_spark_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
