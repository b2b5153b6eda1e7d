"""What a rank says of rows that it cannot train on. test_training.py brings two to the driver."""

import math

import pyarrow as pa
import pytest

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.schema import Feature
from spark_gpu_bind.xgboost.fit.statistics import RowStatistics

FEATURES = [Feature("z", "number"), Feature("v", "vector", 2)]


def vector(*values):
    return {"type": 1, "size": 0, "indices": [0], "values": values}


def prepare(rows, sparse=None):
    good = {"numbers": [1.0], "feature1": vector(1.0, 2.0), "label": "a", "weight": 1.0}
    schema = pa.RecordBatch.from_pylist([good]).schema
    batch = pa.RecordBatch.from_pylist([good | row for row in rows], schema)
    (store := RowStore(schema, 1 << 20)).add(0, batch)
    statistics = RowStatistics({"label": "y", "weight": "w"}, False, True, max_categories=2)
    features, _ = statistics.merge(FEATURES, [statistics.of_rank(store, FEATURES)], sparse, False)
    encoder = Encoder(features, math.nan, NumpyFormat(CPU))
    encoder.require_finite(encoder.encode(pa.table(batch)), "train on")


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{}, {"label": None}], r"label column 'y' has nulls.*dropna"),
        ([{"label": each} for each in "abc"], "'y' has more than 2 distinct values"),
        ([], "no rows to train on"),
        ([{}, {"weight": -1.0}], "weight column 'w' has negative values"),
        ([{}, {"feature1": vector(1.0)}], "'v' has rows of length 1 where 2 is expected"),
        ([{}, {"numbers": [-math.inf]}], "'z' has values that are infinite"),
        ([{}, {"feature1": vector(0.0, math.inf)}], "'v' has values that are infinite"),
    ],
)
def test_bad_rows_are_named(rows, message, sparse):
    with pytest.raises(DataError, match=message):
        prepare(rows, sparse)
