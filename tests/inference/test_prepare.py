import gc
import os
import signal
import threading
import time
from collections import UserDict

import numpy as np
import pyarrow as pa
import pytest
import scoring
from harness import eventually
from hypothesis import given, settings
from hypothesis import strategies as st

import spark_gpu_bind as sgb
from spark_gpu_bind.driver.preflight import CoreShare
from spark_gpu_bind.errors import DataError, ScoringError, SettingError
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.parts import Cutter

NOT_A_NUMBER = "ValueError: invalid literal for int() with base 10: 'x'"


def parse(texts):
    return np.array([int(text) for text in texts])


def scored(prepare, model, values, batch_size=None, **options):
    return scoring.scored(model, values, batch_size, prepare=prepare, **options)


def with_slow_load(prepare, rows, wanted):
    """A batch for each row. Also gives how many had been read at each of the model's calls."""
    read, seen = [], []

    def load(_):
        assert eventually(lambda: len(read) >= wanted)
        time.sleep(0.2)  # in which a task without a limit would read on
        return lambda batch: seen.append(len(read)) or batch[:, 0]

    batches = (read.append(n) or [n] for n in range(rows))
    return scoring.task(scoring.scorer(load, 1, prepare=prepare), batches), seen


@settings(max_examples=40)
@given(st.lists(st.sampled_from([None, "x"]) | st.integers(0, 20).map(str)), st.integers(1, 30))
def test_each_row_gets_its_own_outcome_from_prepare_or_the_model(texts, batch_size):
    def model(numbers):
        numbers += 1
        if 14 in numbers:
            raise KeyError(13)
        return numbers

    errors = {"x": NOT_A_NUMBER, "13": "KeyError: 13"}
    rows = scored(parse, model, texts, batch_size, skip_nulls=True, report=True, max_share=1)
    assert [(row["result"], row["error"]) for row in rows] == [
        (None, errors[text]) if text in errors else (text and int(text) + 1, None) for text in texts
    ]


@pytest.mark.parametrize(
    ("prepare", "model"),
    [
        (lambda n: n * 3, lambda n: n),
        (lambda n: [str(3 * each) for each in n], parse),
        (lambda n: (n * 3).astype(str), parse),
        (lambda n: [np.ones(3 * each) for each in n], lambda rows: list(map(len, rows))),
        (lambda n: (n, n * 2), lambda a, b: a + b),
        (lambda n: (n, n * 2), lambda pair: pair[0] + pair[1]),
        (lambda n: {"b": n, "a": n * 4}, lambda a, b: a - b),
        (lambda n: UserDict(b=n, a=n * 4), lambda batch: batch["a"] - batch["b"]),
        (lambda n: np.stack([n, n * 3]).T[:, ::-1], lambda rows: rows[:, 0]),
    ],
)
def test_what_prepare_returns_reaches_the_model(prepare, model):
    assert scored(prepare, model, range(20)) == list(range(0, 60, 3))


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda n: n[1:], "result has 3 entries for a batch of 4 rows"),
        (lambda n: None, "result is a NoneType"),
        (lambda n: n.sum(), "result is a int"),
        (lambda n: {"a": n, "b": "text"}, "result 'b' is a str"),
        (lambda n: (n, np.arange(5)), "result number 2 has 5 entries"),
    ],
)
def test_a_result_without_an_entry_for_each_row_is_not_a_bad_row(prepare, message):
    with pytest.raises(DataError, match=message):
        scored(prepare, lambda n: n, range(4), report=True, max_share=1)


def test_a_batch_is_prepared_on_all_cores_and_scored_whole(tmp_path):
    def model(pids):
        calls.append(pids.tolist())
        return pids

    def prepare(rows):
        (tmp_path / str(os.getpid())).touch()
        assert eventually(lambda: len(os.listdir(tmp_path)) == 2)
        return np.full(len(rows), os.getpid())

    calls = []
    scored(prepare, model, range(300), 100)
    assert list(map(len, calls)) == [100] * 3
    assert len(set(calls[0]) - {os.getpid()}) == 2


@given(st.lists(st.integers(1, 300), max_size=6), st.integers(1, 40), st.integers(1, 8))
def test_a_batchs_turns_take_each_of_its_rows_once(sizes, least, preparers):
    cutter = Cutter(preparers)
    for batch in [cutter.add(pa.table({"n": range(size)}), least) for size in sizes]:
        pieces = [cutter.cut(batch) for _ in range(0, batch.table.num_rows, least)]
        assert pa.concat_tables(piece for _, piece in pieces) == batch.table
        assert all(piece["n"][0].as_py() == start for start, piece in pieces if piece)


def test_pieces_are_large_while_many_rows_wait_and_small_at_the_end():
    cutter = Cutter(16)
    batches = [cutter.add(pa.table({"n": range(128)}), 8) for _ in range(16)]
    sizes = [[cutter.cut(batch)[1].num_rows for _ in range(16)] for batch in batches]
    assert sizes[0][0] == 64 and sizes[-1] == [8] * 16


@pytest.mark.parametrize(("row_bytes", "fitting"), [(8, 256), (16 << 20, 24)])
def test_rows_are_prepared_while_the_model_loads_as_far_as_files_and_bytes_allow(
    row_bytes, fitting
):
    def prepare(numbers):
        return np.repeat(numbers[:, None], row_bytes // 8, 1)

    results, read = with_slow_load(prepare, fitting + 10, fitting)
    assert list(results) == list(range(fitting + 10))
    assert fitting <= read[0] <= fitting + 3
    assert read[fitting - 5] == read[0], "it reads no more until the backlog has gone"


def test_pieces_that_wait_for_a_preparer_are_dropped_when_the_task_ends(tmp_path):
    def prepare(ids):
        (tmp_path / f"began {ids[0]}").touch()
        while not (tmp_path / "ended").exists():
            time.sleep(0.01)
        return ids

    def load(_):
        eventually(lambda: os.listdir(tmp_path))
        raise KeyError

    before = set(threading.enumerate())
    with pytest.raises(KeyError):
        list(scoring.task(scoring.scorer(load, 4, prepare=prepare, preparers=1), [range(40)]))
    (tmp_path / "ended").touch()
    assert eventually(lambda: set(threading.enumerate()) <= before)
    assert len(list(tmp_path.glob("began*"))) == 1


def test_a_bad_row_that_was_prepared_early_fails_only_in_its_turn():
    def prepare(numbers):
        assert 9 not in numbers
        return numbers[:, None]

    results, _ = with_slow_load(prepare, 50, 10)
    assert [next(results) for _ in range(9)] == list(range(9))
    with pytest.raises(ScoringError, match="text = 9"):
        next(results)


def test_batches_that_are_padded_to_their_longest_row_are_soon_prepared_whole():
    def model(padded):
        sizes.append(len(padded))
        return padded[:, 0]

    sizes = []
    rows = scored(lambda n: np.repeat(n[:, None], n.max(), 1), model, range(1, 201), 20)
    assert rows == list(range(1, 201)) and sizes[-5:] == [20] * 5


def test_without_reports_the_error_shows_the_row_and_the_traceback():
    with pytest.raises(
        ScoringError, match=r"(?s)prepare failed.*in parse.*raises this .* text = 'x'"
    ):
        scored(parse, lambda n: n, ["1"] * 70 + ["x"] + ["2"] * 5)


def test_a_crash_is_named_and_the_next_task_gets_a_new_process():
    with pytest.raises(
        ScoringError, match=r"died \(status -9\), on 1 rows that begin with text = 7"
    ):
        scored(lambda _: os.kill(os.getpid(), signal.SIGKILL), lambda n: n, [7])
    assert scored(parse, lambda n: n, ["5"] * 100) == [5] * 100


@pytest.mark.parametrize("prepare", [lambda n: n[:, None], lambda n: list(n[:, None])])
@pytest.mark.parametrize("batch_size", [3, 10])
def test_rows_that_a_model_keeps_are_not_overwritten_by_later_batches(prepare, batch_size):
    def model(rows):
        kept.extend(rows)
        return [int(row[0]) for row in rows]

    kept = []
    assert scored(prepare, model, range(300), batch_size) == list(range(300))
    assert [row[0] for row in kept] == list(range(300))


@pytest.mark.parametrize("row", [lambda n: n, lambda n: [n, n], lambda n: b"%03d" % n])
def test_rows_that_prepare_keeps_are_not_overwritten_by_later_batches(row):
    kept = []

    def prepare(rows):
        kept.append((rows, np.array(rows)))
        return np.full(len(rows), sum(not np.array_equal(*pair) for pair in kept))

    assert scored(prepare, lambda changed: changed, [*map(row, range(300))], 10) == [0] * 300


def test_preparers_give_way_to_the_model():
    niceness = scored(lambda rows: np.full(len(rows), os.nice(0)), lambda n: n, [1])
    assert niceness == [min(os.nice(0) + 5, 19)]


def test_no_memory_file_outlives_its_batch():
    def open_files():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    scored(parse, lambda n: n, ["1"] * 1000, 10)
    before = open_files()
    scored(parse, lambda n: n, ["1"] * 1000, 10)
    assert open_files() <= before


@given(st.lists(st.binary(max_size=200), max_size=5))
def test_a_parcel_opens_afresh_each_time(chunks):
    parcel = Parcel.of([np.frombuffer(bytearray(chunk), np.uint8) for chunk in chunks])
    for array in parcel.open():
        array += 1
    assert [array.tobytes() for array in parcel.open()] == chunks


@given(st.lists(st.lists(st.binary(max_size=200), max_size=5), max_size=4))
def test_a_parcel_that_is_filled_again_holds_only_its_last_value(fillings):
    parcel = Parcel()
    for chunks in fillings:
        parcel.filled([np.frombuffer(chunk, np.uint8) for chunk in chunks])
        assert [array.tobytes() for array in parcel.open()] == chunks
        table = pa.table({"x": pa.array(chunks, pa.binary())})
        assert parcel.filled_with_table(table).open_table() == table


def test_a_parcel_gives_back_the_memory_of_a_larger_value():
    parcel = Parcel.of(np.ones(1 << 20)).filled(np.ones(10))
    assert os.fstat(parcel.descriptor).st_size < 4096


@pytest.mark.parametrize(
    ("share", "cores"),
    [((16, 1, 1), 16), ((16, 1, 16), 1), ((16, 1, 64), 1), ((16, 4, 0), 4), ((16, 1, 3), 6)],
)
def test_tasks_that_run_together_share_out_the_cores(share, cores):
    assert CoreShare(*share).here() == cores


@pytest.mark.parametrize(
    "options",
    [{"prepare": "decode"}, {"prepare_processes": 2}, {"prepare": len, "prepare_processes": 129}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(SettingError, match="prepare"):
        sgb.predict_udf(print, "int", **options)
