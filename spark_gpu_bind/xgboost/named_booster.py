"""The Booster that `XGBModel.get_booster` returns, which never misreads a pandas category."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from numpy.typing import NDArray
from xgboost import Booster, DMatrix

from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.schema import INDEXED
from spark_gpu_bind.xgboost.saved.description import Description

_FORBIDDEN = str.maketrans("[]<", "()_")  # XGBoost refuses these in a name
_RECODES = hasattr(Booster, "get_categories")  # from version 3.1
Vocabularies = Mapping[int, Sequence[object] | None]  # by column of the matrix


class NamedBooster(Booster):
    """Takes a matrix without names by position, and categories only with the model's codes."""

    vocabularies: Vocabularies

    def inplace_predict(self, data: Any, *arguments: Any, **options: Any) -> NDArray[np.float32]:
        # First, since columns in another order deserve XGBoost's own error.
        scores: NDArray[np.float32] = super().inplace_predict(data, *arguments, **options)
        frame = data[:1].to_pandas() if hasattr(data, "to_pandas") else data  # Arrow, cuDF, Polars
        if isinstance(frame, pd.DataFrame | pd.Series):
            kinds = enumerate(pd.DataFrame(frame).dtypes)
            coded = {n: k for n, k in kinds if str(k).startswith(("category", "dictionary"))}
            self._require_codes({n: getattr(k, "categories", None) for n, k in coded.items()})
        return scores

    def predict(self, data: DMatrix, *arguments: Any, **options: Any) -> NDArray[np.float32]:
        if isinstance(data, DMatrix):  # an old one does not know what its codes stood for
            self._require_codes(_stored(data) if _RECODES else _unknown(data))
        return super().predict(data, *arguments, **options)

    def __getitem__(self, rounds: Any) -> Booster:
        return _guarded(super().__getitem__(rounds), self.vocabularies)

    def __deepcopy__(self, memo: object) -> Booster:
        return _guarded(super().__deepcopy__(memo), self.vocabularies)

    def _validate_features(self, feature_names: Sequence[str] | None) -> None:
        if feature_names is not None:
            super()._validate_features(feature_names)

    def _require_codes(self, given: Vocabularies) -> None:
        if given and _RECODES and not self.get_categories().empty():  # XGBoost does it then
            return
        for slot, values in given.items():
            if values is None or list(values) != self.vocabularies.get(slot):
                raise DataError(
                    f"Column {slot}, counted from 0, is categorical, and its codes may not be the "
                    "model's. Use model.predict; or give inplace_predict the column as "
                    "pd.Categorical(column, model.categories[name]); or give it as plain numbers, "
                    "with no feature_types."
                )


def named_booster(saved: bytes, model: Description) -> Booster:
    """With the model's names and vocabularies, unless it was trained with its own."""
    booster, names = library.load_booster(saved), model.input_names()
    coded = [f for f in model.features if f.categories is not None and f.name in names]
    vocabularies = {names.index(f.name): list(f.categories or ()) for f in coded}
    # A booster that has vocabularies refuses a column of codes, which is what an indexer gives.
    storable = coded and all(f.categories and f.kind != INDEXED for f in coded)
    if _RECODES and storable and not _stored(booster):
        donor = _trained_on(vocabularies, booster.num_features())
        if _stored(donor) == vocabularies:
            booster = library.with_categories_of(donor, booster)
    if not booster.feature_names and len(names) == booster.num_features():
        booster.feature_names = allowed_names(names)
    return _guarded(booster, vocabularies)


def allowed_names(names: Sequence[str]) -> list[str]:
    allowed: dict[str, None] = {}
    for name in (name.translate(_FORBIDDEN) for name in names):
        while name in allowed:
            name += "_"
        allowed[name] = None
    return list(allowed)


def _stored(source: Booster | DMatrix) -> Vocabularies:
    try:
        return library.stored_categories(source)
    except UnicodeDecodeError:  # XGBoost 3.1 cuts text that is not ASCII
        return _unknown(source)


def _unknown(source: Booster | DMatrix) -> Vocabularies:
    return {slot: None for slot, kind in enumerate(source.feature_types or ()) if kind == "c"}


def _trained_on(vocabularies: Vocabularies, width: int) -> Booster:
    """Only training stores vocabularies, and their stored form differs between versions."""
    row = pd.DataFrame(np.zeros((1, width)))
    for slot, values in vocabularies.items():
        row[slot] = pd.Categorical.from_codes([0], pd.Index(values, object))
    return xgboost.train({"nthread": 1}, DMatrix(row, [0], enable_categorical=True, nthread=1), 1)


def _guarded(booster: Booster, vocabularies: Vocabularies) -> Booster:
    booster.__class__ = NamedBooster
    vars(booster)["vocabularies"] = vocabularies
    return booster
