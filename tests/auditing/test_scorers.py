"""The verdict on a scoring stage, from given figures. inference/test_counts.py has real ones."""

import pytest

from spark_gpu_bind.auditing import scorers
from spark_gpu_bind.auditing.counts import counts_from
from spark_gpu_bind.executor.counts import Figures


def counts(name="m", stage=1, **seconds):
    figures = Figures(**{f"{step}_seconds": value for step, value in seconds.items()})
    return counts_from(name, 0, stage, figures)


@pytest.mark.parametrize(
    ("seconds", "cause", "words"),
    [
        ({"reading": 9, "model": 3}, "reading", "waited 9.0 s for Spark's rows"),
        ({"preparing": 9, "reading": 2, "model": 7}, "preparing", "`prepare_processes`"),
        ({"preparing": 9.5, "model": 9}, "model", "raise `batch_size`"),  # a pool that keeps up
        ({"writing": 9, "model": 3}, "writing", "smaller results"),
        ({"model": 9, "engine": 9, "call": 540, "room": 576}, "model", "60 of 64 calls"),
        ({"model": 9, "engine": 9, "call": 90, "room": 576}, "too few calls", "10 of 64 calls"),
        ({"model": 9, "reading": 9, "engine": 9, "call": 9, "room": 576}, "reading", "the scan"),
        ({"loading": 60, "model": 2}, "model", "60.0 s, for the model to load"),
    ],
)
def test_the_step_that_the_others_wait_for_is_named(seconds, cause, words):
    (advice,) = scorers.advice([found := counts(**seconds)])
    assert found.held_back_by == cause and f"{cause}: m " in advice and words in advice


def test_a_short_stage_is_not_judged():
    short = counts(loading=60, model=0.9)
    assert short.held_back_by is None and scorers.advice([short]) == []


def test_a_stage_blames_the_scorer_that_its_others_wait_for():
    stage = [counts("before", writing=10), counts("slow", model=9), counts("after", reading=10)]
    longer, shorter = scorers.advice([counts("other", 0, model=2), *stage])
    assert longer.startswith("Stage 1 was held back by the model: slow ")
    assert shorter.startswith("Stage 0 ")
