"""Readers of the checkpoints that earlier versions wrote. Their keys must never change.

Format 1: KEY/checkpoint.ubj
Format 2: KEY-JOB-NUMBER-DIGEST.checkpoint, one file
"""

import hashlib
import warnings
from collections.abc import Sequence
from types import CodeType, FunctionType

from pyspark import cloudpickle

from spark_gpu_bind.storage.fingerprint import Walk, is_importable
from spark_gpu_bind.storage.locations import StoredFolder
from spark_gpu_bind.xgboost.fit.inputs import Inputs
from spark_gpu_bind.xgboost.fit.values import FitValues

SET_ASIDE = ".spark-gpu-bind-previous"  # ends the folder's name if a save of format 1 was killed


def format_1_folder(
    values: FitValues, inputs: Inputs, schedule: Sequence[object], continued: bytes | None
) -> str:
    custom = cloudpickle.dumps([values.obj, values.custom_metric])  # type: ignore[no-untyped-call]
    parts = [sorted(values.parameters.items()), inputs.features, inputs.roles, custom, schedule]
    return hashlib.sha256(repr(parts).encode() + (continued or b"")).hexdigest()[:16]


def read_format_1(place: StoredFolder, folder: str, values: FitValues) -> bytes | None:
    """None if there is none, or this fit may not continue it."""
    path, read = f"{place.path}/{folder}", place.system.read
    if not (booster := read(f"{path}/checkpoint.ubj") or read(f"{path}{SET_ASIDE}/checkpoint.ubj")):
        return None
    kinds = {kind.__name__ for callback in values.callbacks for kind in type(callback).__mro__}
    shapes_trees = "LearningRateScheduler" in kinds
    outcome = (
        "This fit has a learning rate schedule, so it starts afresh."
        if shapes_trees
        else "It is used if the rows are the same. If that fit had other callbacks, delete it."
    )
    warnings.warn(
        f"The checkpoint in {path} is of format 1, which does not record callbacks. {outcome}",
        stacklevel=2,
    )
    return None if shapes_trees else booster


def format_2_key(identity: object) -> str:
    walk = _Format2Walk()
    walk.remembers = False
    return walk.digest(identity)[:16]


def read_format_2(place: StoredFolder, name: str) -> bytes | None:
    """None if it was cut short."""
    booster = place.system.read(f"{place.path}/{name}") or b""
    whole = name.endswith(f"-{hashlib.sha256(booster).hexdigest()[:16]}.checkpoint")
    return booster if whole else None


class _Format2Walk(Walk):
    def place_among(self, enclosing: list[int], value: int) -> int:
        return enclosing.index(value)

    def code_parts(self, code: CodeType) -> list[object]:
        return [code.co_code, code.co_consts, code.co_names]

    def global_names(self, code: CodeType) -> set[str]:
        inner = (self.global_names(each) for each in code.co_consts if isinstance(each, CodeType))
        return set(code.co_names).union(*inner)

    def attributes(self, function: FunctionType) -> list[object]:
        return []

    def is_sent_by_name(self, value: type | FunctionType) -> bool:
        return is_importable(value)
