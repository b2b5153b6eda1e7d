"""Take in a model that was trained elsewhere."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spark_gpu_bind.devices.masks import MASK
from spark_gpu_bind.errors import DataError, ModelFileError, SettingError
from spark_gpu_bind.helpers import HelperError, ask
from spark_gpu_bind.xgboost.features.roles import names
from spark_gpu_bind.xgboost.features.schema import UNKNOWN, Feature
from spark_gpu_bind.xgboost.saved.booster_process import Examined, examine
from spark_gpu_bind.xgboost.saved.description import (
    CLASSIFIER,
    RANKER,
    REGRESSOR,
    Description,
    Label,
    Task,
)


def adopt(
    trained: Any,
    features: str | Sequence[str] | None,
    categories: Mapping[str, Sequence[object]] | None,
    classes: Sequence[Label] | None,
    label: str | None,
    missing: float | None,
    sparse: bool | None,
) -> tuple[bytes, Description]:
    """A saved booster and its description. XGBModel.from_booster describes the arguments."""
    booster = _examine(trained)
    if hasattr(trained, "getOrDefault"):  # from xgboost.spark
        features = features or trained.getOrDefault("features_cols") or trained.getFeaturesCol()
        missing = trained.getOrDefault("missing") if missing is None else missing
        sparse = trained.getOrDefault("enable_sparse_data_optim") if sparse is None else sparse
    elif missing is None:
        missing = getattr(trained, "missing", None)
    if sparse is None and missing == 0:  # zeros are missing either way
        sparse = False

    objective, outputs = booster.objective, booster.trees.outputs
    classifies = _classifies(trained, objective)
    task: Task = (
        CLASSIFIER if classifies else RANKER if objective.startswith("rank:") else REGRESSOR
    )
    count = outputs if objective.startswith("multi:") else 2
    single_label = classifies and (objective.startswith("multi:") or outputs == 1)
    if classes is not None and not (single_label and len(set(classes)) == len(classes) == count):
        wanted = f"{count} distinct classes" if single_label else "no classes"
        raise SettingError(f"This {objective} model takes {wanted}; got {list(classes)}.")
    given = range(count) if classes is None else classes
    description = replace(
        booster.trees,
        task=task,
        features=_features(booster, features, categories or {}, sparse),
        classes=tuple(getattr(c, "item", lambda c=c: c)() for c in given) if single_label else None,
        label=label,
        missing=math.nan if missing is None else float(missing),
    )
    return booster.saved, description


def parameters_of(trained: Any) -> dict[str, str | None]:
    """The parameters of an xgboost.spark model that its predictions depend on."""
    if hasattr(trained, "isDefined") and trained.isDefined("base_margin_col"):
        return {"base_margin": trained.getOrDefault("base_margin_col") or None}
    return {}


def _classifies(trained: object, objective: str) -> bool:
    """A scikit-learn or xgboost.spark model says so by its class, and a Booster by objective."""
    lineage = " ".join(kind.__name__ for kind in type(trained).__mro__)
    likely = objective == "binary:logistic" or objective.startswith("multi:")
    if "Classifier" not in lineage:
        return likely and "Regressor" not in lineage
    if not (likely or objective == "reg:logistic"):
        raise SettingError(
            f"A classifier needs probabilities, which {objective} does not give. To get its raw "
            "outputs as predictions, pass its get_booster()."
        )
    return True


def _saved_form(trained: object) -> bytes:
    source = trained.get_booster() if hasattr(trained, "get_booster") else trained
    if hasattr(source, "save_raw"):
        return bytes(source.save_raw("ubj"))
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise SettingError(f"Give from_booster an XGBoost model or its file, not {source!r:.80}.")
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise ModelFileError(f"Cannot read {source}: {error.strerror}. Check the path.") from None


def _examine(trained: object) -> Examined:
    # XGBoost's wrappers predict with the best round, where a Booster uses every round.
    work = functools.partial(examine, _saved_form(trained), hasattr(trained, "get_booster"))
    try:
        return ask(work, {MASK: ""})
    except HelperError as error:
        cause = str(error).split("Stack trace")[0].strip()[:300]
        raise ModelFileError(f"XGBoost cannot use this model: {cause} Check its source.") from None


def _features(
    booster: Examined,
    given: str | Sequence[str] | None,
    categories: Mapping[str, Sequence[object]],
    sparse: bool | None,
) -> tuple[Feature, ...]:
    own = booster.names
    columns = names(given or own)
    if not columns:
        raise DataError("The booster has no feature names. Pass features=[...], in its order.")
    asked, known = ([name.strip().lower() for name in group] for group in (columns, own))
    if asked != known and sorted(asked) == sorted(known):
        raise DataError(f"The booster was trained on {own}. List `features` in that order.")
    if unknown := [name for name in categories if name not in columns]:
        raise DataError(f"`categories` names {unknown}, which are not among the features.")
    stored = _as_texts({columns[n]: v for n, v in booster.categories.items() if n < len(columns)})
    texts = stored | _as_texts(categories)
    for name, values in stored.items():
        if texts[name][: len(values)] != values and set(texts[name]) & set(values):
            raise DataError(
                f"The booster knows the categories of {name!r} as {list(values[:20])}. Remove the "
                "column from `categories`."
            )
    return tuple(Feature(name, UNKNOWN, None, texts.get(name), sparse) for name in columns)


def _as_texts(vocabularies: Mapping[str, Sequence[object]]) -> dict[str, tuple[str, ...]]:
    return {name: tuple(map(_as_spark_text, values)) for name, values in vocabularies.items()}


def _as_spark_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
