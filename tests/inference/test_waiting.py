"""The line of batches in front of a shared model, without Spark."""

import numpy as np
import pytest
from scoring import scorer

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.inference.arguments import Arguments
from spark_gpu_bind.inference.loaded import leave
from spark_gpu_bind.inference.model import Model
from spark_gpu_bind.inference.shared import Opening
from spark_gpu_bind.inference.shared.waiting import WaitingBatches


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

    called, line = [], WaitingBatches(lambda _, work: work())
    task = Opening(scorer(lambda _: model, 10), None, 1)
    served = Model(task.scorer, CPU)
    served.target = EarlyCopies()
    batches = [np.full(size, n) for n, size in enumerate(sizes)]
    answers = [line.add(served, task, Arguments(len(rows), [rows]), True) for rows in batches]
    for _ in answers:
        line.score_next()
    leave()
    assert [answer.result().results.to_pylist() for answer in answers] == [
        b.tolist() for b in batches
    ]
    assert (called, served.target.sizes) == (calls, copied_early)
