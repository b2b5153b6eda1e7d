"""A model whose answers show what was scored when, and the checks that every kind of output gets."""

import collections
import contextlib
import io
import os
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import eventually
from pyspark import cloudpickle

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import OutputError, ScoringError
from spark_gpu_bind.writing.driver import Driver
from spark_gpu_bind.writing.record import Record
from spark_gpu_bind.writing.workspace import Workspace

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
                if (once := folder / f"stall {n}").exists():
                    once.unlink()
                    time.sleep(3600)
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
            (self.folder / f"{what} {n}").unlink(missing_ok=True)

    def is_waiting(self, n):
        return (self.folder / f"waiting {n}").exists()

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


def check_a_reader_meanwhile(target, model, function=None):
    """It gets whole rows, each once, and no row that it has seen ever changes or goes."""
    model.will("wait", *(gates := range(100, 500, 100)))
    seen = {}
    with ThreadPoolExecutor(1) as threads:
        rows = target.spark.range(0, 500, 1, 1)
        call = threads.submit(target.write, rows, function or model, commit_seconds=0.1)
        try:
            for gate in gates:
                assert eventually(lambda: call.done() or model.is_waiting(gate))  # noqa: B023
                assert eventually(lambda: call.done() or len(target.stored()) > gate - 100)  # noqa: B023
                assert seen.items() < (seen := target.stored()).items()
                model.will_not("wait", gate)
        finally:
            model.will_not("wait", *gates)
        assert call.result().written == 500
    assert {n: [y] for n, y in target.stored().items()} == model.answers()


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


@contextlib.contextmanager
def after_each_change(target, look):
    """Calls `look` whenever files have come to a folder of Parquet, or gone from it."""
    change = Workspace.change

    def watched(workspace, verb, path, **given):
        change(workspace, verb, path, **given)
        if "/_spark_gpu_bind" not in path:
            look()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "change", watched)
        yield


def check_a_reader_during_a_retry(target, model):
    """The retry is stopped after its first step. The files of good rows stay as they are."""
    model.will("refuse", 3, 4, 19)
    target.write(20, model)
    good = {n: y for n, y in target.stored().items() if y is not None}
    files = target.read().where("error is null").selectExpr("input_file_name()").distinct()
    opened = target.spark.read.parquet(*(file for (file,) in files.collect()))
    model.will_not("refuse", 3)
    model.answers()

    def look():
        assert good.items() <= target.stored().items()

    def look_and_stop():
        look()
        raise KeyboardInterrupt

    with after_each_change(target, look_and_stop), pytest.raises(KeyboardInterrupt):
        target.write(19, model, retry_errors=True)  # the last row is not retried, and must stay
    with after_each_change(target, look):
        assert target.write(20, model) == sgb.WriteSummary(0, 20, 0, 2)
    assert target.stored() == good | {3: model.answers()[3][0], 4: None, 19: None}
    assert dict(opened.select("id", "y").collect()) == good


def check_commits_within_a_partition(target, model):
    """The one task is held at a late row, so whatever is there came from inside its partition."""
    model.will("wait", 700)
    rows = target.spark.range(0, 800, 1, 1)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(target.write, rows, model.strict, commit_seconds=0.2)
        try:
            assert eventually(lambda: call.done() or model.is_waiting(700))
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
    first = model.answers()
    summary, rest = target.write(rows, model.strict), last_answers(model.answers())
    # A piece that was being closed as the job failed may be skipped too.
    assert summary == sgb.WriteSummary(len(rest), 800 - len(rest), 0, 0)
    stored = target.stored()
    assert rest.keys().isdisjoint(kept) and (kept | rest).items() <= stored.items()
    assert len(stored) == 800 and all(stored[n] in first[n] for n in stored.keys() - rest.keys())


def check_a_hundred_commits(target, _):
    def slowly(batches):
        for batch in batches:
            time.sleep(0.1)
            yield batch

    rows = target.spark.range(0, 2000, 1, 1).selectExpr("id", "-id y")
    target.write(rows, lambda todo: todo.mapInArrow(slowly, todo.schema), commit_seconds=0.05)
    assert target.stored() == {n: -n for n in range(2000)}


def check_large_pieces(target, _):
    """They are moved into place as they are."""
    noise = "array_join(transform(sequence(1, 200), n -> sha2(string(id * 1000 + n), 512)), '')"
    summary = target.write(1000, lambda todo: todo.selectExpr("id", "-id y", f"{noise} noise"))
    assert (summary.written, target.stored()) == (1000, {n: -n for n in range(1000)})


def check_pieces_that_a_killed_driver_left(target, model):
    """They are taken without scoring again, whether or not their commit had ended."""
    model.will("refuse", 1)
    target.write(4, model)
    driver, work_dir = Driver(target.spark), f"{target.where['path']}/_spark_gpu_bind"
    digest = Record.parse(driver.read(f"{work_dir}/record.json"), "").digest
    before = target.stored()
    model.answers()
    left = {
        f"rows-{digest}-a/0-0-3-0.piece": [2, 3, 4],
        f"rows-{digest}-b/file=x/part-0.parquet": [4, 5],
    }
    left[f"retried-{digest}/part-{uuid.uuid4()}.parquet"] = [1]
    for name, ids in left.items():
        rows = {"id": ids, "y": [-n for n in ids], "error": pa.nulls(len(ids), pa.string())}
        pq.write_table(pa.table(rows), data := io.BytesIO())
        driver.write(f"{work_dir}/{name}", data.getvalue())
    driver.write(f"{work_dir}/rows-{digest}-a/0-1.draft", b"half a file")
    assert target.write(7, model) == sgb.WriteSummary(1, 6, 0, 0)
    assert target.stored() == before | {1: -1, 4: -4, 5: -5, 6: model.answers()[6][0]}
    assert [name for name in left if driver.read(f"{work_dir}/{name}")] == []


CHECKS = [check_a_grown_input, check_retried_errors, check_commits_within_a_partition]
FOLDER_CHECKS = [check_pieces_that_a_killed_driver_left, check_a_reader_during_a_retry]
