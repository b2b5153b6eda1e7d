import collections

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from pyspark.ml.linalg import DenseVector, VectorUDT
from pyspark.sql import Row

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.errors import DataError, DeviceMismatchError
from spark_gpu_bind.inference.results import Converter
from spark_gpu_bind.spark.arrow_types import arrow_type

FLOATS, VECTOR = pa.list_(pa.float32()), arrow_type(VectorUDT())
PAIR = pa.struct({"a": pa.int32(), "b": FLOATS})
PAIRS = [{"a": 1, "b": [3]}, {"a": 2, "b": [4]}]
Reversed = collections.namedtuple("Reversed", "b a")


def dense(*values):
    return {"type": 1, "size": None, "indices": None, "values": list(values)}


def converted(result, kind, rows):
    column, errors = Converter(CPU).answer(result, kind, rows)
    assert column.type == kind and not errors
    column.validate(full=True)
    return column.to_pylist()


@pytest.mark.parametrize(
    ("result", "kind", "expected"),
    [
        (np.array([0.0, 1.0]), pa.bool_(), [False, True]),
        ([1.0, None], pa.int32(), [1, None]),
        ([0.5, 2], pa.float32(), [0.5, 2]),
        ((np.float32(0.5), np.ones(1)), pa.float64(), [0.5, 1]),
        ([np.float32(0.5), None], pa.float64(), [0.5, None]),
        (np.array(["a", "b"]), pa.string(), ["a", "b"]),
        (pd.Series(["a", None], index=[5, 3]), pa.string(), ["a", None]),
        (pa.array([1, None]), pa.float32(), [1, None]),
        (pa.chunked_array([[1], [2]]), pa.float32(), [1, 2]),
        ([["a"], []], pa.list_(pa.string()), [["a"], []]),
        ([np.ones(1), None, np.arange(2)], FLOATS, [[1], None, [0, 1]]),
        ([[], []], pa.list_(pa.int64()), [[], []]),
        ([None, None], FLOATS, [None, None]),
        ([[(1,)], []], pa.list_(pa.struct({"a": pa.int32()})), [[{"a": 1}], []]),
        ([{"k": 1}, None], pa.map_(pa.string(), pa.int32()), [[("k", 1)], None]),
        # masks
        (np.ma.array([1, 2], mask=[0, 1]), pa.int32(), [1, None]),
        (np.ma.array([1.5, 2], mask=[1, 0]), pa.int32(), [None, 2]),
        (np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]).T, FLOATS, [[1, 3], [None, 4]]),
        (np.ma.array(["a", "b"], object, mask=[0, 1]), pa.string(), ["a", None]),
        ([np.ma.array([1, 2], mask=[1, 0]), np.ma.masked], FLOATS, [[None, 2], None]),
        ([1.0, np.ma.masked], pa.float32(), [1, None]),
        ({"a": np.ma.masked_all(1), "b": [[1]]}, PAIR, [{"a": None, "b": [1]}]),
        # structs, by column and by row
        ((np.array([1, 2]), np.array([[3], [4]])), PAIR, PAIRS),
        (Reversed([[3], [4]], [1, 2]), PAIR, PAIRS),
        (pd.DataFrame(PAIRS), PAIR, PAIRS),
        ([*PAIRS, None], PAIR, [*PAIRS, None]),
        ([(1, np.array([3])), Row(b=[4], a=2)], PAIR, PAIRS),
        # vectors
        (np.eye(2, dtype="f4"), VECTOR, [dense(1, 0), dense(0, 1)]),
        (scipy.sparse.eye(2).tocsr(), VECTOR, [dense(1, 0), dense(0, 1)]),
        ([DenseVector([1]), None, [2, 3]], VECTOR, [dense(1), None, dense(2, 3)]),
        # a last batch of one, squeezed
        (np.float32(2), pa.float32(), [2]),
        (np.array(2.0), pa.float32(), [2]),
        (2.0, pa.float32(), [2]),
        ("word", pa.string(), ["word"]),
        (np.array([1, 2, 3]), FLOATS, [[1, 2, 3]]),
        ([1, 2, 3], FLOATS, [[1, 2, 3]]),
        (np.ones((2, 2)), FLOATS, [[1, 1, 1, 1]]),
        (np.array(7), FLOATS, [[7]]),
        (np.eye(2), pa.list_(FLOATS), [[[1, 0], [0, 1]]]),
        (np.array([1, 2]), VECTOR, [dense(1, 2)]),
        ({"a": np.array(1), "b": np.array([3, 4])}, PAIR, [{"a": 1, "b": [3, 4]}]),
    ],
)
def test_a_result_that_fits_its_declared_type_is_converted(result, kind, expected):
    assert converted(result, kind, len(expected)) == expected


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        (np.array([0.1, 0.2]), pa.bool_()),
        ([0.1, 0.9], pa.int32()),
        (np.array([0.1, 0.9]), pa.int32()),
        (["abc", "d"], pa.list_(pa.string())),
        ([{"a": 0.5, "b": []}] * 2, PAIR),
        ([{"a": 1}] * 2, PAIR),
        ([np.ones(2)] * 2, PAIR),
        ([np.ones(2)] * 2, pa.float32()),
        ([{"k": 1}] * 2, pa.list_(pa.string())),
        (np.ma.masked_all((2, 2)), VECTOR),
    ],
)
def test_a_result_that_would_change_its_meaning_is_refused(result, kind):
    column, errors = Converter(CPU).answer(result, kind, 2)
    assert column.null_count == 2 and ["`returns`" in errors[n] for n in (0, 1)] == [True] * 2


@pytest.mark.parametrize(("result", "rows"), [(2.0, 2), ("ab", 2), (np.ones(2), 1), (None, 1)])
def test_a_wrong_number_of_rows_is_refused(result, rows):
    with pytest.raises(DataError, match=f"for a batch of {rows}"):
        converted(result, pa.string() if isinstance(result, str) else pa.float32(), rows)


@pytest.mark.torch
def test_lists_of_tensors_are_converted_and_their_device_is_checked():
    import torch

    ragged = [torch.ones(2, dtype=torch.bfloat16), None, torch.zeros(0)]
    assert converted(ragged, FLOATS, 3) == [[1, 1], None, []]
    assert converted(list(torch.arange(2)), pa.int32(), 2) == [0, 1]
    assert converted([{"a": torch.tensor(1), "b": torch.tensor([3])}], PAIR, 1) == PAIRS[:1]
    with pytest.raises(DeviceMismatchError, match="is on meta"):
        converted([torch.ones(1, device="meta")], FLOATS, 1)
