"""A model whose answers show what was scored when, and the checks that every kind of output gets."""

import collections
import os
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import eventually
from pyspark import cloudpickle

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import OutputError, ScoringError

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # executors cannot import the tests


class Model:
    """It samples, and notes each answer. A file in its folder makes it misbehave at one row."""

    def __init__(self, parent, **options):
        self.folder = folder = parent / uuid.uuid4().hex
        folder.mkdir()
        (notes := folder / "notes").touch()

        def model(ids):
            for n in ids:
                if (folder / f"refuse {n}").exists():
                    raise ValueError(f"cannot read {n}")
                if (gate := folder / f"wait {n}").exists():
                    (folder / f"waiting {n}").touch()
                    while gate.exists() and not (folder / f"die {n}").exists():
                        time.sleep(0.02)
                if (order := folder / f"die {n}").exists():
                    order.unlink()
                    gate.unlink(missing_ok=True)
                    os._exit(1)
            answers = np.random.default_rng().integers(0, 1 << 40, len(ids))
            with notes.open("a") as file:
                file.write("".join(f"{n} {y}\n" for n, y in zip(ids, answers, strict=True)))
            return answers

        def load(_):
            with (folder / "loads").open("a") as file:
                file.write("x")
            return model

        self.score = sgb.predict_udf(load, "long", "numpy", device="cpu", batch_size=10, **options)

    def __call__(self, todo):
        return self.score.with_column(todo, "y", "id", error_col="error")

    def strict(self, todo):
        return todo.withColumn("y", self.score("id"))

    def will(self, what, *ids):
        for n in ids:
            (self.folder / f"{what} {n}").touch()

    def will_not(self, what, *ids):
        for n in ids:
            (self.folder / f"{what} {n}").unlink()

    def answers(self):
        """Since the last call: each row's answers, in order."""
        answers = collections.defaultdict(list)
        for line in (self.folder / "notes").read_text().splitlines():
            answers[int(line.split()[0])].append(int(line.split()[1]))
        (self.folder / "notes").write_text("")
        return dict(answers)


class Target:
    """An output, by the arguments that name it."""

    def __init__(self, spark, read, **where):
        self.spark, self.read, self.where = spark, read, where

    def write(self, rows, function, **options):
        rows = self.spark.range(0, rows, 1, 2) if isinstance(rows, int) else rows
        options = {"key": "id", "progress": False} | self.where | options
        return sgb.write_resumable(rows, function, **options)

    def stored(self, column="y"):
        rows = self.read().select("id", column).collect()
        assert len(dict(rows)) == len(rows), "a key is repeated"
        return dict(rows)


def last_answers(answers):
    return {n: given[-1] for n, given in answers.items()}


def check_a_grown_input(target, model):
    assert target.write(100, model, version="a") == sgb.WriteSummary(100, 0, 0, 0)
    first = model.answers()
    grown = target.spark.range(50, 130).repartition(5)
    assert target.write(grown, model, version="a") == sgb.WriteSummary(30, 50, 0, 0)
    assert (second := model.answers()).keys() == set(range(100, 130))
    assert {n: [y] for n, y in target.stored().items()} == first | second

    assert target.write(130, model, version="a") == sgb.WriteSummary(0, 130, 0, 0)
    with pytest.raises(OutputError, match=r"version='a', and this call has version='b'"):
        target.write(200, model, version="b")
    with pytest.raises(OutputError, match="'z' is absent there and int here"):
        target.write(200, lambda todo: model(todo).selectExpr("*", "1 z"), version="a")
    assert (model.answers(), len(target.stored())) == ({}, 130)


def check_retried_errors(target, model):
    model.will("refuse", 3, 41, 77)
    assert target.write(80, model) == sgb.WriteSummary(80, 0, 3, 0)
    before, errors = target.stored(), target.stored("error")
    assert {n for n in errors if errors[n]} == {3, 41, 77} and "cannot read 41" in errors[41]
    model.answers()
    assert target.write(80, model) == sgb.WriteSummary(0, 80, 0, 3)

    model.will_not("refuse", 3, 77)
    model.will("refuse", 80)
    assert target.write(82, model, retry_errors=True) == sgb.WriteSummary(5, 77, 2, 0)
    assert (again := last_answers(model.answers())).keys() == {3, 77, 81}
    assert target.stored() == before | again | {80: None}
    assert {n for n, error in target.stored("error").items() if error} == {41, 80}


def check_commits_within_a_partition(target, model):
    """The one task is held at a late row, so whatever is there came from inside its partition."""
    model.will("wait", 700)
    rows = target.spark.range(0, 800, 1, 1)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(target.write, rows, model.strict, commit_seconds=0.2)
        try:
            assert eventually(lambda: call.done() or (model.folder / "waiting 700").exists())
            assert eventually(lambda: call.done() or len(target.stored()) >= 500)
            early = target.stored()
            with pytest.raises(OutputError, match="Another call is writing"):
                target.write(rows, model.strict)
        finally:
            model.will("refuse", 750)
            model.will_not("wait", 700)
        with pytest.raises(ScoringError, match="cannot read 750"):
            call.result()
    kept = target.stored()
    assert early.items() <= kept.items()
    model.will_not("refuse", 750)
    model.answers()
    assert target.write(rows, model.strict) == sgb.WriteSummary(800 - len(kept), len(kept), 0, 0)
    assert (rest := last_answers(model.answers())).keys().isdisjoint(kept)
    assert target.stored() == kept | rest


CHECKS = [check_a_grown_input, check_retried_errors, check_commits_within_a_partition]
