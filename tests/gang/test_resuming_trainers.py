"""Trainers that resume by their own means, with the table partitioned otherwise."""

import itertools
import runpy
from pathlib import Path

import pytest
from harness import in_own_network, last_json, real_cluster

PROGRAM = str(Path(__file__).with_name("resuming_trainers.py"))
ROWS, HELD_OUT, SIZE = 41, 17, 4
pytestmark = pytest.mark.torch


@pytest.fixture(scope="module", params=["Gloo", pytest.param("NCCL", marks=pytest.mark.hardware)])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    if request.param == "NCCL":
        with real_cluster(task_gpus=0.25) as spark:
            return runpy.run_path(PROGRAM)["both_runs"](spark, folder, share_gpus=True, timeout=120)
    start = f"import runpy, sys; sys.argv[1:] = [{str(folder)!r}]"
    return last_json(in_own_network(f"{start}; runpy.run_path({PROGRAM!r}, None, '__main__')"))


def ranks(runs, trainer):
    return [(first[trainer], second[trainer]) for first, second in zip(*runs, strict=True)]


def require_three_whole_epochs(each_ranks_batches):
    steps = len(each_ranks_batches[0]) // 3
    epochs = [
        list(itertools.chain(*(b for batches in each_ranks_batches for b in batches[n:][:steps])))
        for n in (0, steps, 2 * steps)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(ROWS))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_lightning_goes_on_from_an_epochs_end_or_middle(runs):
    require_three_whole_epochs([first["seen"] for first, _ in ranks(runs, "lightning")])
    for first, resumed in ranks(runs, "lightning"):
        for case, second in resumed.items():
            done = len(first["seen"]) // 3 if "epoch" in case else int(case.partition("=")[2])
            assert second == {"seen": first["seen"][done:], "weight": first["weight"]}, case


def test_transformers_goes_on_from_an_epochs_end_or_middle(runs):
    require_three_whole_epochs([first["seen"] for first, _ in ranks(runs, "transformers")])
    for first, resumed in ranks(runs, "transformers"):
        for workers, done in itertools.product((0, 2), (6, 8)):
            expected = {"seen": first["seen"][done:], "weight": first["weight"]}
            assert resumed[f"{workers} {done}"] == expected


def test_transformers_drops_the_last_batch_and_evaluates_each_row_once(runs):
    for _, second in ranks(runs, "transformers"):
        steps = ROWS // len(runs[0]) // SIZE
        assert list(map(len, second["drop_last"]["seen"])) == [SIZE] * 3 * steps
        for metrics in second["evaluated"]:
            assert metrics["eval_ids"] == list(range(HELD_OUT))
            assert metrics["eval_loss"] == pytest.approx((HELD_OUT - 1) / 2)


def test_accelerate_keeps_its_epoch_and_drops_the_last_batch(runs):
    for first, second in ranks(runs, "accelerate"):
        assert set(map(len, first)) == {SIZE}
        assert second == first[len(first) // 3 + 2 :]


def test_a_plain_loader_keeps_its_epoch_through_a_look_and_with_workers(runs):
    require_three_whole_epochs([first for first, _ in ranks(runs, "plain_loader")])
    for first, second in ranks(runs, "plain_loader"):
        assert second == first[len(first) // 3 :]
