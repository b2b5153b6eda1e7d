"""XGBoost's constraint parameters, given by column name, as the text that it takes by position."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from spark_gpu_bind.errors import SettingError, did_you_mean
from spark_gpu_bind.xgboost.features.schema import Feature


def by_position(parameters: Mapping[str, Any], features: Sequence[Feature]) -> dict[str, object]:
    """An array's name stands for all its elements."""
    owners = [feature.name for feature in features for _ in range(feature.width or 0)]

    def slots(given: str | int) -> list[int]:
        if not isinstance(given, str):
            return [int(given)]
        for same in (str, lambda name: name.strip().lower()):
            if found := [n for n, owner in enumerate(owners) if same(owner) == same(given)]:
                return found
        hint = did_you_mean(given, owners)
        raise SettingError(f"A constraint names {given!r}, which is not a feature.{hint}")

    converted = dict(parameters)
    monotone = parameters.get("monotone_constraints", "")
    if isinstance(monotone, Mapping):
        signs = {slot: sign for name, sign in monotone.items() for slot in slots(name)}
        monotone = [signs.get(slot, 0) for slot in range(len(owners))]
    if not isinstance(monotone, str):
        converted["monotone_constraints"] = f"({','.join(str(int(sign)) for sign in monotone)})"
    if not isinstance(groups := parameters.get("interaction_constraints", ""), str):
        positions = [[slot for member in group for slot in slots(member)] for group in groups]
        converted["interaction_constraints"] = json.dumps(positions)
    return converted
