import math
from dataclasses import replace

import pytest

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.schema import VECTOR, Feature
from spark_gpu_bind.xgboost.fit import gpu_memory
from spark_gpu_bind.xgboost.fit.gpu_memory import needs_external_memory, paging
from spark_gpu_bind.xgboost.fit.statistics import Findings

ROOMY = Findings(rows=10**6, held_out=5, free_bytes=1 << 30)


def encoder(sparse=False):
    return Encoder([Feature("x", VECTOR, 100, zero_is_missing=sparse)], math.nan, NumpyFormat(CPU))


@pytest.mark.parametrize(
    ("asked", "second_rank", "expected"),
    [
        (None, {}, False),
        (None, {"rows": 10**7}, True),
        (None, {"held_out": 10**7}, True),
        (None, {"free_bytes": 1 << 20}, True),
        (False, {"rows": 10**7}, False),
        (True, {}, True),
    ],
)
def test_one_crowded_rank_sends_all_to_external_memory(asked, second_rank, expected):
    assert (
        needs_external_memory(asked, encoder(), [ROOMY, replace(ROOMY, **second_rank)]) is expected
    )


def test_sparse_rows_cannot_use_external_memory_on_a_gpu():
    with pytest.raises(SettingError, match="takes no sparse rows"):
        needs_external_memory(True, encoder(sparse=True), [ROOMY])


@pytest.mark.parametrize(
    ("empty", "kind"), [({"rows": 0}, "training"), ({"held_out": 0}, "validation")]
)
def test_external_memory_on_a_gpu_needs_rows_on_every_rank(empty, kind):
    ranks = [ROOMY, replace(ROOMY, **empty)]
    with pytest.raises(DataError, match=f"Rank 1 has no {kind} rows.*fewer workers"):
        needs_external_memory(True, encoder(), ranks)
    assert not needs_external_memory(False, encoder(), ranks)
    assert needs_external_memory(True, encoder(), [replace(r, free_bytes=None) for r in ranks])


@pytest.mark.parametrize(
    ("rows", "free", "ended"), [(10**5, 1 << 30, []), (10**6, 1 << 30, [True]), (10**9, None, [])]
)
def test_only_rows_that_take_much_of_a_gpu_end_its_idle_workers(monkeypatch, rows, free, ended):
    calls = []
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: free)
    monkeypatch.setattr(gpu_memory, "end_idle_neighbours", lambda: calls.append(True))
    gpu_memory.make_room(rows, [Feature("x", VECTOR, 100)], NumpyFormat(CPU))
    assert calls == ended


def test_external_memory_is_sized_by_what_is_free():
    assert paging(79 << 30, 80 << 30).matrix == {}
    crowded = paging(1 << 30, 80 << 30)
    assert crowded == (32 << 20, {"min_cache_page_bytes": 64 << 20}, {"cache_host_ratio": 1.0})
