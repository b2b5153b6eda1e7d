"""The line of batches in front of a shared model, without Spark."""

import numpy as np
import pyarrow as pa
import pytest

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.inference.arguments import Arguments, ColumnShapes
from spark_gpu_bind.inference.recovery import BadRows, LoadedModel
from spark_gpu_bind.inference.shared.waiting import ServedModel, WaitingBatches
from spark_gpu_bind.inference.user_model import UserModel


class EarlyCopies(NumpyFormat):
    def __init__(self):
        super().__init__(CPU)
        self.sizes = []

    def start_upload(self, staged):
        self.sizes.append(len(staged))
        return staged


@pytest.mark.parametrize(
    ("sizes", "calls", "copied_early"),
    [([10, 4, 4], [10, 8], []), ([10, 6, 4], [10, 6, 4], [6]), ([10, 10, 9], [10, 10, 9], [10, 9])],
)
def test_a_batch_is_either_copied_early_or_joined_with_others(sizes, calls, copied_early):
    def model(numbers):
        called.append(len(numbers))
        return numbers

    called, line, columns = [], WaitingBatches(), ColumnShapes(None, False)
    scorer = UserModel(lambda _: model, pa.int64(), "numpy", 10, columns, "", None, BadRows())
    served = ServedModel(scorer, EarlyCopies(), LoadedModel(model))
    batches = [np.full(size, n) for n, size in enumerate(sizes)]
    answers = [line.add(served, Arguments(len(rows), [rows]), True) for rows in batches]
    for _ in answers:
        line.score_next()
    assert [answer.result().to_pylist() for answer in answers] == [b.tolist() for b in batches]
    assert (called, served.target.sizes) == (calls, copied_early)
