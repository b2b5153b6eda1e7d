"""Async models, single rows and calls in flight, in one task and without Spark."""

import asyncio
import itertools
import random
import threading
import time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scoring import scored, scorer, task

import spark_gpu_bind as sgb
from spark_gpu_bind.binding import cache
from spark_gpu_bind.errors import EngineError, ScoringError, SettingError
from spark_gpu_bind.inference import window
from spark_gpu_bind.inference.pace import Pace


def rows(concurrency=None, timeout=None):
    return Pace(True, concurrency, timeout)


async def doubled(value):
    await asyncio.sleep(0)
    return value * 2


class Doubler:
    async def __call__(self, value):
        return await doubled(value)


@pytest.mark.parametrize("pace", [Pace(), Pace(concurrency=3), rows(), rows(5)])
@pytest.mark.parametrize("model", [doubled, Doubler(), lambda x: doubled(x), lambda x: x * 2])
def test_any_kind_of_model_gives_each_row_its_result(model, pace):
    size = None if pace.each_row else 7
    assert scored(model, range(600), size, pace=pace) == list(range(0, 1200, 2))


@given(st.integers(1, 40), st.integers(0, 700), st.integers(0, 99))
@settings(max_examples=15)
def test_each_row_is_called_once_and_comes_out_in_order_with_the_model_full(width, count, seed):
    flying, seen, called, delays = set(), [], [], random.Random(seed)

    async def model(number):
        flying.add(number)
        seen.append(len(flying))
        called.append(number)
        for _ in range(delays.randrange(1, 20)):
            await asyncio.sleep(0)
        flying.remove(number)
        return -number

    values = pa.array(range(count), pa.int64())
    assert scored(model, values, pace=rows(width)) == [-n for n in range(count)]
    assert sorted(called) == list(range(count)) and max(seen, default=0) == min(width, count)


@pytest.mark.parametrize(("pace", "size"), [(rows(2), None), (Pace(concurrency=2), 50)])
def test_one_slow_row_holds_up_no_other_call(pace, size):
    last_is_done = asyncio.Event()

    async def model(numbers):
        if np.min(numbers) == 0:
            await asyncio.wait_for(last_is_done.wait(), 60)
        if np.max(numbers) == 4999:
            last_is_done.set()
        return numbers

    assert scored(model, range(5000), size, pace=pace) == list(range(5000))


def test_results_that_wait_for_a_slow_row_are_bounded(monkeypatch):
    monkeypatch.setattr(window, "MOST_WAITING_BYTES", 1 << 20)
    called = []

    async def model(number):
        called.append(number)
        before = 0
        while number == 0 and before != (before := len(called)):
            await asyncio.sleep(0.5)
        return "x" * 1000 if number else str(len(called))

    endless = ([*range(start, start + 100)] for start in itertools.count(0, 100))
    results = task(scorer(lambda _: model, returns=pa.string(), pace=rows(4)), endless)
    assert 1000 < int(next(results)) < 2500
    results.close()


def test_a_model_that_is_not_async_is_called_from_that_many_threads():
    together = threading.Barrier(6, timeout=60)
    assert len(set(scored(lambda _: together.wait(), range(12), pace=rows(6)))) == 6


@pytest.mark.parametrize("pace", [rows(4, 0.3), Pace(False, 4, 0.3)])
def test_a_timeout_cancels_the_call_and_is_that_rows_error_even_if_the_model_hides_it(pace):
    cancelled = []

    async def model(number):
        try:
            await asyncio.sleep(60 if 2 in np.atleast_1d(number) else 0)
        except asyncio.CancelledError:
            cancelled.append(np.atleast_1d(number).tolist())
        return number

    results = scored(model, range(4), pace=pace, report=True)
    assert [row["result"] for row in results] == [0, 1, None, 3] and cancelled[-1] == [2]
    assert results[2]["error"] == "TimeoutError: The call took more than `timeout`, 0.3 s."


def test_a_bad_row_is_called_once_and_so_are_its_neighbours():
    called = []

    async def model(text):
        called.append(text)
        return 0.5 if text == "half" else int(text)

    results = scored(model, ["1", "one", "half", None, "5"], pace=rows(), report=True)
    assert [row["result"] for row in results] == [1, None, None, None, 5] and len(called) == 5
    kinds = [(row["error"] or "").partition(":")[0] for row in results]
    assert kinds == ["", "ValueError", "DataError", "TypeError", ""]


def test_a_failure_names_its_row_at_once_and_cancels_the_calls_before_it():
    cancelled = []

    async def model(number):
        if number == 700:
            raise KeyError("seven hundred")
        try:
            await asyncio.sleep(600 if number in (3, 699) else 0)
        except asyncio.CancelledError:
            cancelled.append(number)
            raise
        return number

    with pytest.raises(KeyError, match="seven hundred") as caught:
        scored(model, range(2000), pace=rows(8))
    assert "text = 700" in caught.value.__notes__[0] and {3, 699} <= set(cancelled)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (EngineError, EngineError),
        (SystemExit, ScoringError),
        (asyncio.CancelledError, ScoringError),
    ],
)
def test_what_is_no_rows_fault_ends_the_task(raised, seen):
    async def model(_):
        raise raised("gone")

    with pytest.raises(seen):
        scored(model, range(3), pace=rows(), report=True)


def test_stop_iteration_on_a_thread_is_a_rows_error():
    (row,) = scored(lambda _: next(iter(())), [1], pace=rows(), report=True)
    assert "StopIteration" in row["error"]


def test_a_task_groups_error_names_its_cause():
    async def model(_):
        async with asyncio.TaskGroup() as group:
            group.create_task(doubled(None))

    (row,) = scored(model, [1], pace=rows(), report=True)
    assert "TypeError: unsupported operand" in row["error"]


def test_a_result_that_is_still_to_come_is_refused():
    async def streams(value):
        yield value

    async def forgets(value):
        return asyncio.create_task(doubled(value))

    for model in (streams, forgets):
        with pytest.raises(SettingError, match="Await it"):
            scored(model, [1], pace=rows(), report=True)


def test_a_row_arrives_as_plain_values_and_arrays_of_its_own_length():
    def seen(values):
        return scored(repr, values, pace=rows(), returns=pa.string())

    assert seen([2**60 + 1, None]) == [repr(2**60 + 1), "None"]
    assert seen([Decimal("0.1")]) == ["Decimal('0.1')"]
    assert seen([[1, 2], None, [3]]) == ["array([1, 2])", "None", "array([3])"]
    assert seen([[{"a": 1}]]) == ["[{'a': 1}]"]


def test_prepared_rows_come_singly_and_a_reused_buffer_is_copied():
    buffer = np.zeros(2, int)

    async def model(pair, first):
        buffer[:] = pair + first
        return buffer

    options = {"prepare": lambda x: {"pair": np.c_[x, -x], "first": x}, "pace": rows(9)}
    results = scored(model, range(99), returns=pa.list_(pa.int64()), **options)
    assert results == [[2 * n, 0] for n in range(99)]


@pytest.mark.parametrize("load_is_async", [False, True])
def test_load_calls_and_clean_up_share_one_loop_that_outlasts_a_task(load_is_async):
    loops = []

    async def model(number):
        loops.append(asyncio.get_running_loop())
        return number

    def load(_):
        loops.append(asyncio.get_event_loop())
        yield model
        asyncio.get_event_loop().run_until_complete(model(0))

    async def async_load(_):
        await model(0)
        yield model
        await model(0)

    one = scorer(async_load if load_is_async else load, pace=rows())
    assert [*task(one, [[1]]), *task(one, [[2]])] == [1, 2]
    assert asyncio.get_event_loop().run_until_complete(doubled(2)) == 4  # a later task's own code
    cache.of_process.shrink_to(0)
    assert len(loops) == 4 and len(set(loops)) == 1 and loops[0].is_closed()


def test_a_timeout_is_refused_for_a_call_that_cannot_be_cancelled():
    with pytest.raises(SettingError, match="needs a model that is an `async def`"):
        scored(time.sleep, [1], pace=rows(1, 5))


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": 9000},
        {"timeout": "5m"},
        {"each_row": "rows"},
        {"each_row": True, "batch_size": 8},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(SettingError, match=list(options)[-1]):
        sgb.predict_udf(id, "long", **options)
