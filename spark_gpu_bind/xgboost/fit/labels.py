"""What labels, weights, margins and groups may hold."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_gpu_bind.data import arrays
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost.features.roles import LABEL, WEIGHT


def require_complete(roles: Mapping[str, str], censored: bool, batch: pa.RecordBatch) -> None:
    """Raises DataError, with the column's name, for a value that XGBoost cannot train on."""
    for role, name in roles.items():
        values = batch.column(role)
        if censored and role == LABEL:
            bounds(arrays.to_numpy(pa.chunked_array([values]), name, dtype=np.float32), name)
            continue
        if not values.null_count and arrays.is_list(values.type):
            values = values.flatten()
        floating = pa.types.is_floating(values.type)
        if values.null_count or (floating and pc.all(pc.is_finite(values)).as_py() is False):
            problem = "nulls" if values.null_count else "NaN or infinite values"
            raise DataError(
                f"The {role} column {name!r} has {problem}. Filter those rows out first, as with "
                f"df.dropna(subset={name.split(', ')!r})."
            )
        if role == WEIGHT and (pc.min(values).as_py() or 0) < 0:
            raise DataError(f"The weight column {name!r} has negative values. Filter them out.")


def bounds(labels: NDArray[np.float32], name: str) -> tuple[NDArray[np.float32], ...]:
    """The lower and upper bounds of survival times. A single label is an exact time."""
    if labels.ndim == 1 or not len(labels):
        labels = labels.reshape(-1, 1)
    lower, upper = labels[:, 0], labels[:, -1]
    if labels.shape[1] > 2:
        problem = f"has {labels.shape[1]} values in a row"
    elif (wrong := ~(np.isfinite(lower) & (lower >= 0) & (lower <= upper))).any():
        problem = f"has the bounds {labels[wrong][0].tolist()}"
    else:
        return np.ascontiguousarray(lower), np.ascontiguousarray(upper)
    raise DataError(
        f"The label {name!r} {problem}. survival:aft takes label=[lower, upper], with 0 <= lower "
        "<= upper. Where a bound is unknown, make the lower 0, or the upper float('inf')."
    )
