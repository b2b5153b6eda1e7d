"""Which sets of parameters can be trained on one load of the rows, and which on one matrix."""

import json
import pickle
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from pyspark import cloudpickle

from spark_gpu_bind.xgboost.fit import objectives
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.keywords import BOOSTER_PARAMETERS, KEYWORDS
from spark_gpu_bind.xgboost.saved.metadata import plain_values

MATRIX_PARAMETERS = ("max_bin", "nthread")
# Sets may differ in these and still share rows. A keyword that is not listed parts them.
_ONLY_BOOSTING = (
    *BOOSTER_PARAMETERS,
    *("n_estimators", "early_stopping_rounds", "maximize", "extra_params"),
    *("obj", "custom_metric", "callbacks"),
)
_ONLY_SCORING = ("batch_size", *(name for name in KEYWORDS if name.endswith("_col")))


def rows_key(given: Mapping[str, object], values: FitValues) -> Hashable:
    """Equal for sets that can share a load, while the objects in `given` are alive."""
    if values.checkpoint_dir:  # a restart resumes one booster
        return object()
    deciding = {n: v for n, v in given.items() if n not in (*_ONLY_BOOSTING, *_ONLY_SCORING)}
    plain = plain_values(deciding)
    objects = tuple((name, id(value)) for name, value in deciding.items() if name not in plain)
    # The label of survival:aft has another form, and a continued model may bring that objective.
    objective = values.parameters.get("objective")
    inherits = objective is None and given["xgb_model"] is not None
    return json.dumps(plain), objects, objective == objectives.CENSORED, inherits


def matrix_key(values: FitValues) -> str | None:
    """Equal for sets that can share a matrix. None if the user's code gets it, and may alter it."""
    if values.obj is not None or values.custom_metric is not None:
        return None
    return repr([values.parameters.get(name) for name in MATRIX_PARAMETERS])


@dataclass(frozen=True)
class PickledAlone:
    """Pickled by itself, so that a callback that several sets hold starts afresh in each."""

    values: FitValues

    def __reduce__(self) -> tuple[Callable[[bytes], "PickledAlone"], tuple[bytes]]:
        return _unpickled, (cloudpickle.dumps(self.values),)  # type: ignore[no-untyped-call]


def _unpickled(pickled: bytes) -> PickledAlone:
    return PickledAlone(pickle.loads(pickled))
