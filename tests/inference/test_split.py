"""`split` and `group_by_length`, mostly without Spark."""

import dataclasses
import itertools
import os
import signal
import time

import numpy as np
import pyarrow as pa
import pytest
import scoring
from harness import eventually
from hypothesis import given, settings
from hypothesis import strategies as st
from scoring import scored

import spark_gpu_bind as sgb
from spark_gpu_bind import processes
from spark_gpu_bind.errors import DataError, ScoringError, SettingError
from spark_gpu_bind.inference import grouping, splitting
from spark_gpu_bind.inference.counters import Counters
from spark_gpu_bind.inference.loop import Loop
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.pace import Pace

NUMBER = st.integers(0, 10**6).map(str)
WORDS = st.lists(st.one_of(NUMBER, NUMBER, NUMBER, st.sampled_from(["x", "stop"])), max_size=12)


def words(text):
    for word in text.split():
        if word == "stop":
            raise KeyError(word)
        yield word


def parse(texts):
    return np.array([int(text) for text in texts])


def lengths(batch):
    return [len(each) for each in batch]


def calls_of(values, batch_size=None, **options):
    """The arguments of each of the model's calls."""
    calls = []

    def model(*batch, **named):
        calls.append(named or batch)
        return np.zeros(len([*batch, *named.values()][0]), int)

    scored(model, values, batch_size, **options)
    return calls


def outcome(row):
    if row is None:
        return {"result": None, "error": None}
    for n, word in enumerate(row):
        if word in ("x", "stop"):
            cause = "ValueError: invalid literal for int() with base 10: 'x'"
            cause = "KeyError: 'stop'" if word == "stop" else cause
            return {"result": None, "error": f"{cause} (piece {n})"}
    return {"result": list(map(int, row)), "error": None}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.none() | WORDS, max_size=15), max_size=4), st.integers(1, 9), st.data())
def test_each_row_gets_its_own_pieces_or_its_first_error(batches, size, data):
    group, prepare = data.draw(st.booleans()), data.draw(st.sampled_from([None, parse]))
    policy = {"skip_nulls": True, "report": True, "max_share": 1}
    scorer = scoring.scorer(lambda _: parse, size, split=words, group=group, prepare=prepare, **policy)
    texts = [pa.array([r if r is None else " ".join(r) for r in b], pa.string()) for b in batches]
    assert list(scoring.task(scorer, texts)) == list(map(outcome, itertools.chain(*batches)))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.just("x") | NUMBER, max_size=120), st.integers(1, 5))
def test_grouped_rows_come_back_in_order_with_their_errors(texts, size):
    policy = {"skip_nulls": True, "report": True, "max_share": 1}
    rows = scored(parse, pa.array(texts, pa.string()), size, group=True, **policy)
    assert [row["result"] for row in rows] == [None if t in (None, "x") else int(t) for t in texts]
    assert [bool(row["error"]) for row in rows] == [text == "x" for text in texts]


def test_pieces_of_different_rows_fill_batches():
    calls = calls_of([3, 0, 1, 200, 2] * 5, 16, split=range)
    assert [len(batch) for (batch,) in calls] == [16] * 64 + [6]


def test_a_generator_may_reuse_its_buffer():
    def windows(count):
        buffer = np.empty(3, np.int16)
        for n in range(count):
            buffer[:] = n
            yield {"samples": buffer}

    assert scored(lambda samples: samples.sum(1), [3, 2], split=windows) == [[0, 3, 6], [0, 3]]


def test_prepare_may_reuse_its_buffer_for_pieces_of_another_shape():
    def prepare(batch):
        buffer = sgb.cached("buffer", lambda: np.empty(8, int))[: len(batch)]
        buffer[:] = batch.shape[1]
        return buffer

    rows = scored(lambda n: n, [4], split=lambda n: map(np.ones, range(n)), prepare=prepare)
    assert rows == [[0, 1, 2, 3]]


def test_pieces_arrive_as_columns_do_with_their_exact_types():
    def split(n):
        yield "a", b"b", 2**53 + 1, 0.1, True, np.float16(1), np.ones((2, 3), "u2"), [1, 2], None

    ((texts, files, *arrays, lists, nulls),) = calls_of([1, 2], split=split)
    assert (texts, files, lists, nulls) == (["a"] * 2, [b"b"] * 2, [[1, 2]] * 2, [None] * 2)
    assert [each.dtype.name for each in arrays] == ["int64", "float64", "bool", "float16", "uint16"]
    assert arrays[0].tolist() == [2**53 + 1] * 2 and arrays[-1].shape == (2, 2, 3)


def test_how_a_piece_arrives_does_not_depend_on_its_neighbours():
    def split(_):
        yield from [np.ones(2), np.ones(2), np.ones(3), np.ones(3, "f4"), 2**53 + 1, 0.5]

    stacked = [(batch.shape, batch.dtype.name) for (batch,) in calls_of([1], split=split)]
    assert stacked == [
        ((2, 2), "float64"), ((1, 3), "float64"), ((1, 3), "float32"), ((1,), "int64"),
        ((1,), "float64"),
    ]  # fmt: skip
    calls = calls_of([1], 2, split=lambda n: itertools.islice(split(n), 4), ragged=True)
    assert [(type(batch), lengths(batch)) for (batch,) in calls] == [(list, [2, 2]), (list, [3, 3])]


def test_a_piece_may_be_of_the_users_own_class():
    @dataclasses.dataclass
    class Page:
        number: int

    rows = scored(lambda pages: [p.number for p in pages], [2], split=lambda n: map(Page, range(n)))
    assert rows == [[0, 1]]


@pytest.mark.torch
def test_tensors_keep_their_type():
    import torch

    def split(n):
        yield from torch.arange(2 * n, dtype=torch.bfloat16).reshape(n, 2)

    ((batch,),) = calls_of([1, 2], split=split, format="torch")
    assert batch.dtype == torch.bfloat16 and batch.tolist() == [[0, 1], [0, 1], [2, 3]]


@pytest.mark.parametrize("group", [False, True])
def test_a_long_row_is_split_only_a_little_ahead_of_the_model(tmp_path, group):
    progress, ahead = tmp_path / "made", []

    def split(count):
        with progress.open("wb", buffering=0) as file:
            for n in range(count):
                if n % 100 == 0:
                    file.write(b".")
                yield str(n)

    def model(batch):
        if not ahead:
            time.sleep(0.5)  # in which a task without a limit would split on
        ahead.append(100 * progress.stat().st_size - 100 * len(ahead))
        return parse(batch)

    assert scored(model, [100_000], 100, split=split, group=group) == [list(range(100_000))]
    assert max(ahead) < (25_000 if group else 2_000)


@pytest.mark.parametrize("group", [False, True])
def test_rows_without_pieces_do_not_pile_up_behind_a_batch_that_never_fills(group):
    read = []
    batches = (read.append(n) or ["7" if n == 0 else ""] + [""] * 9_999 for n in range(1000))
    rows = scoring.task(scoring.scorer(lambda _: parse, split=str.split, group=group), batches)
    assert list(itertools.islice(rows, 3)) == [[7], [], []] and len(read) < 100
    rows.close()


def test_a_task_whose_rows_have_no_pieces_never_calls_the_model():
    assert scored(lambda _: 1 / 0, ["", " "], split=str.split, prepare=parse) == [[], []]


@pytest.mark.parametrize(
    ("text", "error"), [("1 2 x", ValueError), ("1 2 stop", ScoringError), ("1 2 0.5", DataError)]
)
def test_without_an_error_column_the_job_fails_and_shows_the_row(text, error):
    def model(texts):
        return [float(text) for text in texts]

    with pytest.raises(error) as raised:
        scored(model, ["5", text, "6"], split=words, group=True)
    assert f"the row text = '{text}' (piece 2)" in raised.exconly()


@pytest.mark.parametrize("options", [{"split": words}, {"group": True}])
def test_too_many_errors_show_the_first_bad_row(options):
    with pytest.raises(DataError, match="2 of a partition's 4 rows failed.*text = 'x x'"):
        scored(parse, ["1", "x x", "2", "x x x x"], report=True, max_share=0.4, **options)


def test_the_counts_are_of_rows():
    scorer = scoring.scorer(lambda _: parse, 100, split=words, report=True)
    loop = Loop(scorer, LocalRunner(scorer, False, False), counters := Counters())
    list(loop.score(iter([[pa.array(["x x x", "", "1 2 3 4"])]])))
    assert list(counters.figures[:3]) == [3, 1, 1]  # rows, errors and batches


def test_a_value_that_cannot_be_read_or_a_wrong_return_is_its_rows_error():
    rows = scored(lambda n: n, [[1, 2], [3, None], [4]], split=iter, report=True)
    assert [row["result"] for row in rows] == [[1, 2], None, [4]] and "nulls" in rows[1]["error"]
    (row,) = scored(lengths, ["abc"], split=str.strip, report=True)
    assert "split returned a str. Yield each piece" in row["error"]


def test_the_results_of_one_row_have_a_limit(monkeypatch):
    monkeypatch.setattr(splitting, "MOST_ROW_RESULT_BYTES", 8_000)
    assert len(scored(lambda n: n, [500] * 10, 100, split=range)) == 10
    with pytest.raises(DataError, match="one row's pieces"):
        scored(lambda n: n, [5_000], 100, split=range)


def test_an_async_model_of_single_pieces():
    async def model(word, number):
        return len(word) * number

    def split(text):
        return zip(text.split(), itertools.count(1))

    options = {"split": split, "pace": Pace(each_row=True), "ragged": True, "group": True}
    assert scored(model, ["aaa b", "", "cc"], **options) == [[3, 2], [], [2]]


def test_split_keeps_cached_values_for_each_scorer_in_a_process_without_gpus():
    def split(_):
        assert not sgb.assignment().devices
        yield next(sgb.cached("counter", itertools.count))

    first, second = (scoring.scorer(lambda _: abs, split=split, splitters=1) for _ in range(2))
    rows = [list(scoring.task(scorer, [[0, 0]])) for scorer in (first, first, second)]
    assert rows == [[[0], [1]], [[2], [3]], [[0], [1]]]


def test_rows_are_split_in_several_processes_at_once(tmp_path):
    def split(n):
        (tmp_path / str(n)).touch()
        deadline = time.monotonic() + 30
        while not (tmp_path / str(1 - n)).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        yield len(list(tmp_path.iterdir()))

    assert scored(lambda n: n, [0, 1], split=split) == [[2], [2]]


def test_a_generator_that_a_failed_task_left_ends_with_it():
    pids = []
    with pytest.raises(ZeroDivisionError):
        scored(lambda batch: pids.extend(batch) or 1 / 0, [1], 1, split=lambda _: iter(os.getpid, 0))
    assert eventually(lambda: not processes.start_time(int(pids[0])))


def test_a_crash_in_split_names_the_rows():
    with pytest.raises(ScoringError, match=r"ran split died \(status -9\).*text = 'bomb'"):
        scored(lengths, ["bomb"], split=lambda _: os.kill(os.getpid(), signal.SIGKILL), report=True)


def test_grouping_leaves_little_padding_in_full_batches():
    sizes = np.random.default_rng(0).integers(5, 512, 32 * 300).tolist()

    def pad(texts):
        return np.array([[1] * len(t) + [0] * (max(lengths(texts)) - len(t)) for t in texts], "i1")

    calls = calls_of(["é" * n for n in sizes], 32, prepare=pad, group=True)
    assert {len(batch) for (batch,) in calls} == {32}
    assert sum(batch.size for (batch,) in calls) < 1.05 * sum(sizes)


def test_the_next_stretch_is_read_while_one_is_scored_and_no_more():
    read, seen = [], []

    def model(batch):
        if not seen:
            assert eventually(lambda: len(read) >= 8 + 32)
            time.sleep(0.2)  # in which a task without a limit would read on
        seen.append(len(read))
        return lengths(batch)

    batches = (read.append(n) or ["a" * (n % 7)] * 4 for n in range(200))
    assert len(list(scoring.task(scoring.scorer(lambda _: model, 4, group=True), batches))) == 800
    assert seen[0] == 8 + 32


def test_large_results_are_restored_some_at_a_time(monkeypatch):
    monkeypatch.setattr(grouping, "_RESULT_BYTES", 50)
    texts = [str(7**n % 10 ** (n % 9)) if n % 11 else "x" for n in range(100)]
    rows = scored(parse, texts, 4, group=True, report=True)
    assert [(row["result"], bool(row["error"])) for row in rows] == [
        (None, True) if text == "x" else (int(text), False) for text in texts
    ]


@pytest.mark.parametrize(
    ("columns", "order"),
    [
        ([["éé", "abc", None, "a"]], [1, 0, 3, 2]),
        ([[b"a", b"abc", b"ab"]], [1, 2, 0]),
        ([[[1], None, [1, 2]]], [2, 0, 1]),
        ([[["a", "b"], None, ["abc"], []]], [2, 0, 1, 3]),
        ([[[{"n": 1, "text": "a"}], [{"n": 1, "text": "ab"}, None]]], [1, 0]),
        ([["aaa", "aa", "a"], ["", "aa", "aaaa"]], [2, 1, 0]),
    ],
)
def test_what_counts_as_length(columns, order):
    seen = []
    model = lambda ids, *_: seen.extend(ids) or ids  # noqa: E731
    scorer = scoring.scorer(lambda _: model, group=True, ragged=True)
    scorer.titles, ids = None, list(range(len(order)))
    loop = Loop(scorer, LocalRunner(scorer, False, False), Counters())
    (results,) = loop.score(iter([list(map(pa.array, [ids, *columns]))]))
    assert (seen, results.to_pylist()) == (order, ids)


@pytest.mark.parametrize("split", [None, range])
def test_grouping_needs_a_length(split):
    with pytest.raises(SettingError, match="leave group_by_length out"):
        scored(abs, [1, 2], group=True, split=split, report=True)


async def async_pieces(text):
    yield text


@pytest.mark.parametrize(
    "options",
    [{"split": "."}, {"split": async_pieces}, {"split": words, "ragged": [True]}, {"group_by_length": 8}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(SettingError, match="split|group_by_length"):
        sgb.predict_udf(lambda _: abs, "long", **options)
