"""Spark ML's record of a saved stage: its class, its id and its parameters."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import pyspark

from spark_gpu_bind.gang.network import Network

CLASS_PREFIX = "spark_gpu_bind.xgboost."


@dataclass(frozen=True)
class Metadata:
    """`left_out` names the parameters that were set, but held code or data."""

    class_name: str
    uid: str
    values: Mapping[str, object]
    defaults: Mapping[str, object]
    left_out: tuple[str, ...] = ()

    def to_json(self) -> dict[str, object]:
        """With the keys that Spark's readers look for."""
        return {
            "class": self.class_name,
            "timestamp": int(time.time() * 1000),
            "sparkVersion": pyspark.__version__,
            "uid": self.uid,
            "paramMap": self.values,
            "defaultParamMap": {name: v for name, v in self.defaults.items() if v is not None},
            "leftOut": self.left_out,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """The reverse of `to_json`. Raises KeyError or TypeError if it is incomplete."""
        values = dict(record["paramMap"])
        if values.get("network"):
            values["network"] = Network(**values["network"])
        defaults, left_out = record.get("defaultParamMap", {}), tuple(record.get("leftOut", ()))
        return cls(str(record["class"]), record["uid"], values, defaults, left_out)


def plain_values(values: Mapping[str, object]) -> dict[str, object]:
    """The parameters that JSON can hold, as it gives them back. Code and data are left out."""
    plain = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError):
            plain[name] = json.loads(json.dumps(value, default=_plain))
    return plain


def _plain(value: object) -> object:
    if isinstance(value, Network):
        return asdict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(type(value), "tolist"):  # NumPy's and pandas'; a DataFrame may have such a column
        return value.tolist()  # type: ignore[attr-defined]
    raise TypeError
