"""Loops that looks, saves and kills interrupt, without Spark."""

import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.gang.rank.batches import Batches
from spark_gpu_bind.gang.rank.passes import Passes
from spark_gpu_bind.gang.rank.split import Epochs, Split

ROWS, EPOCHS = 14, 4


class Killed(BaseException):
    pass


class Rank:
    """The first of two ranks. It is killed at its n-th batch or save, counted together."""

    def __init__(self, disk, lives=0):
        store = RowStore(pa.schema([("id", pa.int64())]), 999)
        store.add(0, pa.record_batch([list(range(ROWS))], ["id"]))
        self.passes, self.disk, self.lives = Passes(), disk, lives
        self.split = Split("train", store, 0, [ROWS, ROWS + 1], {}, self.passes, None)

    def batches(self, size=3, epochs=1, seed=7, drop_last=False):
        source = Epochs(self.split, size, seed, drop_last)
        return Batches(
            source, epochs, lambda tables: (t["id"].to_pylist() for t in tables), lambda *_: None
        )

    def load(self):
        self.passes.note_load()
        if not self.disk:
            return {"epoch": 0, "step": 0, "seen": []}
        state, passes = json.loads(self.disk[-1])
        self.passes.restore(passes)
        return state

    def save(self, state):
        self.disk.append(json.dumps([state, self.passes.save()]))
        self.age()

    def age(self):
        self.lives -= 1
        if self.lives == 0:
            raise Killed


def first_of_a_loop(rank, batches):
    for batch in batches:
        return batch


def held(rank, batches):
    rank.held = iter(batches)
    return next(rank.held)


LOOKS = [
    lambda rank, batches: next(iter(batches)),
    lambda rank, batches: next(rank.batches(1, seed=None)),
    lambda rank, batches: list(itertools.islice(batches, 1)),
    first_of_a_loop,
]


@dataclass
class Job:
    shape: str
    limit: int = 99  # of an epoch's steps, where the shape has one
    drop_last: bool = False
    step_saves: frozenset = frozenset()
    epoch_saves: frozenset = frozenset()
    looks_before_load: tuple = ()
    looks_after_load: tuple = ()
    looks_between_epochs: tuple = ()
    inner_loops: bool = False

    def __call__(self, rank):
        epochs = EPOCHS if self.shape == "one loop" else 1
        batches = rank.batches(epochs=epochs, drop_last=self.drop_last)
        self.look(rank, batches, self.looks_before_load)
        state = rank.load()
        self.look(rank, batches, self.looks_after_load)
        if self.shape == "one loop":
            for batch in batches:
                self.step(rank, state, batch)
            rank.save(state)
        elif self.shape == "count steps":
            remaining = iter(batches)
            while len(state["seen"]) < EPOCHS * len(batches):
                if (batch := next(remaining, None)) is None:
                    batch = next(remaining := iter(batches))
                self.step(rank, state, batch)
        else:
            while state["epoch"] < EPOCHS:
                self.epoch(rank, state, batches)
                self.look(rank, batches, self.looks_between_epochs)
                state["epoch"], state["step"] = state["epoch"] + 1, 0
                if state["epoch"] in self.epoch_saves:
                    rank.save(state)
        return state["seen"]

    def look(self, rank, batches, looks):
        for look in looks[:1]:
            assert look(rank, batches)
        for look in looks[1:]:
            assert look(rank, batches)

    def epoch(self, rank, state, batches):
        if self.shape == "zip":
            batches = (batch for _, batch in zip(range(len(batches)), batches, strict=False))
        for batch in batches:
            if self.shape == "test, then break" and state["step"] == self.limit:
                break
            self.step(rank, state, batch)
            if self.shape == "break" and state["step"] == self.limit:
                break

    def step(self, rank, state, batch):
        state["seen"].append(batch)
        state["step"] += 1
        rank.age()
        if self.inner_loops:
            assert len(list(rank.batches(5, seed=None))) == 3
        ends_here = self.shape == "break" and state["step"] == self.limit
        if len(state["seen"]) in self.step_saves and not ends_here:
            rank.save(state)


def looks(*more):
    return st.lists(st.sampled_from([*LOOKS, *more]), max_size=2).map(tuple)


JOBS = st.builds(
    Job,
    st.sampled_from(["one loop", "count steps", "for", "zip", "break", "test, then break"]),
    st.integers(1, 5),
    st.booleans(),
    st.frozensets(st.integers(1, 20)),
    st.frozensets(st.integers(1, EPOCHS)),
    looks(held, lambda rank, batches: next(batches)),
    looks(held),
    looks(),
    st.booleans(),
)


def killed_and_resumed(job, lives):
    disk = []
    for each in [*lives, 0]:
        with contextlib.suppress(Killed):
            return job(Rank(disk, each))


@settings(max_examples=400)
@given(JOBS, st.lists(st.integers(1, 12), max_size=6))
def test_each_epoch_has_its_own_order_whatever_looks_saves_and_kills_come_between(job, lives):
    plain = list(Rank([]).batches(epochs=EPOCHS, drop_last=job.drop_last))
    steps = len(plain) // EPOCHS
    served = min(job.limit, steps) if "break" in job.shape else steps
    expected = [batch for start in range(0, len(plain), steps) for batch in plain[start:][:served]]
    assert job(Rank([])) == expected
    assert killed_and_resumed(job, lives) == expected


def test_each_epoch_serves_every_row_once_or_only_full_batches():
    rank = Rank([])
    first, second = (list(itertools.chain(*rank.batches())) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(ROWS)) and first != second
    assert list(map(len, rank.batches(5))) == [5, 5, 4]
    assert list(map(len, rank.batches(5, drop_last=True))) == [5, 5]  # the other rank could fill 3


def test_looks_in_a_loop_draw_new_batches():
    batches = Rank([]).batches()
    assert len({tuple(next(iter(batches))) for _ in range(5)}) == 5


def test_a_finished_job_serves_nothing_more():
    job, disk = Job("one loop", looks_after_load=tuple(LOOKS[:1])), []
    assert job(Rank(disk)) == job(Rank(disk)) == job(Rank(disk))


@pytest.mark.parametrize("saved_at", range(1, 11))
def test_a_loop_inside_another_of_its_kind_leaves_it_its_place(saved_at):
    def job(rank):
        state, batches = rank.load(), rank.batches()
        while state["epoch"] < 2:
            for batch in batches:
                state["seen"].append(batch)
                assert len(list(batches)) == 5
                if len(state["seen"]) == saved_at:
                    rank.save(state)
            state["epoch"] += 1
        return state["seen"]

    assert killed_and_resumed(job, [1]) == job(Rank([]))


def test_a_save_that_handles_an_error_keeps_the_loops_place():
    state = (rank := Rank(disk := [])).load()
    try:
        for batch in rank.batches():
            state["seen"].append(batch)
            assert len(state["seen"]) < 3
    except AssertionError:
        rank.save(state)
    assert Job("for")(Rank(disk)) == Job("for")(Rank([]))


def test_set_epoch_settles_what_a_held_iterator_leaves_open():
    def job(rank):
        state, batches = rank.load(), rank.batches()
        for epoch in range(state["epoch"], EPOCHS):
            batches.set_epoch(epoch)
            remaining = iter(batches)
            state["seen"] += [next(remaining) for _ in range(len(batches))]
            rank.save(state | {"epoch": epoch + 1})
        return state["seen"]

    assert killed_and_resumed(job, [1, 2]) == Job("for")(Rank([]))


@pytest.mark.parametrize("shape", ["one loop", "for", "zip"])
@pytest.mark.parametrize("lives", range(1, 16))
def test_a_program_that_was_edited_resumes_too(shape, lives):
    job = Job(shape, step_saves=range(99), epoch_saves=range(99))
    with pytest.raises(Killed):
        job(Rank(disk := [], lives))
    assert (lambda: job(Rank(disk)))() == job(Rank([]))


def test_other_arguments_cannot_continue_a_loop():
    with pytest.raises(Killed):
        Job("one loop", step_saves={2})(Rank(disk := [], 3))
    (rank := Rank(disk)).load()
    with pytest.raises(SettingError, match=r"saved in batches\(3, shuffle=True, seed=7\)"):
        list(rank.batches(4))


SIDE_PASSES = [
    lambda rank, batches: list(batches),
    lambda rank, batches: list(itertools.islice(batches, 3)),
    lambda rank, batches: list(rank.batches(4)),
    lambda rank, batches: list(rank.batches(4, seed=None)),
]


@settings(max_examples=200)
@given(
    st.sampled_from(["one loop", "count steps", "for", "zip"]),
    st.sampled_from(SIDE_PASSES),
    st.frozensets(st.integers(1, 20)),
    st.lists(st.integers(1, 12), max_size=4),
)
def test_a_pass_before_the_training_gets_its_own_rows_and_leaves_the_place(
    shape, side_pass, saves, lives
):
    def look(rank, _):
        served.append(side_pass(rank, rank.batches()))
        return True

    job, served = Job(shape, step_saves=saves, looks_after_load=(look,)), []
    undisturbed, *resumed = (killed_and_resumed(job, each) for each in ([], lives))
    assert resumed == [undisturbed] and served == served[:1] * len(served)


@pytest.mark.parametrize("records_phase", [False, True])
@pytest.mark.parametrize("lives", range(1, 26, 3))
def test_two_loops_of_several_epochs_each_keep_their_own_place(records_phase, lives):
    def job(rank):
        state = rank.load()
        if not (records_phase and state["epoch"]):
            for batch in rank.batches(epochs=2):
                state["seen"].append(["first", batch])
                rank.save(state)
        rank.save(state := state | {"epoch": 1})
        for batch in rank.batches(epochs=3):
            state["seen"].append(["second", batch])
            rank.save(state)
        return state["seen"]

    assert killed_and_resumed(job, [lives, 2]) == job(Rank([]))


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_loop_that_may_or_may_not_continue_another_is_refused_until_it_is_told(sets_epoch):
    def job(rank):
        state, batches = rank.load(), rank.batches()
        if sets_epoch:
            batches.set_epoch(len(state["seen"]) // len(batches))
        for batch in batches:  # the first epoch, or the rest of a later one
            step(rank, state, batch)
        while len(state["seen"]) < 15:
            for batch in batches:
                step(rank, state, batch)
        return state["seen"]

    def step(rank, state, batch):
        state["seen"].append(batch)
        if len(state["seen"]) in (7, 9):
            rank.save(state)

    if sets_epoch:
        assert killed_and_resumed(job, [1]) == job(Rank([]))
    else:
        with pytest.raises(SettingError, match="saved in another loop"):
            killed_and_resumed(job, [1])


def test_a_resumed_loop_that_has_nothing_left_says_so(caplog):
    assert killed_and_resumed(Job("for", step_saves={5}), [6]) == Job("for")(Rank([]))
    assert caplog.text.count("serves no more") == 1


def test_a_save_is_refused_while_the_batches_are_read_ahead_or_replayed():
    def cycle(batches):
        while True:
            yield from batches

    next(endless := cycle((rank := Rank([])).batches()))
    rank.save({})
    with ThreadPoolExecutor() as ahead:
        ahead.submit(next, endless).result()
    with pytest.raises(SettingError, match="Another thread"):
        rank.save({})
    itertools.cycle((rank := Rank([])).batches())
    with pytest.raises(SettingError, match="while True: yield from batches"):
        rank.save({})


def test_an_edited_program_with_a_pass_after_its_load_is_refused_until_the_pass_moves():
    def count(rank, _):
        assert len(list(rank.batches())) == 5
        return True

    def alone(program, rank):  # so that this test's own lines are no part of a loop's site
        with ThreadPoolExecutor() as thread:
            return thread.submit(program, rank).result()

    job = Job("for", step_saves={4}, looks_after_load=(count,))
    with pytest.raises(Killed):
        alone(job, Rank(disk := [], 5))
    with pytest.raises(SettingError, match="before load_checkpoint"):
        alone(lambda rank: job(rank)[:], Rank(disk))
    moved = Job("for", step_saves={4}, looks_before_load=(count,))
    assert alone(lambda rank: moved(rank)[:], Rank(disk)) == job(Rank([]))
