import functools
import os
import pickle
import random
import re
import resource
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import eventually
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind import processes
from spark_gpu_bind.errors import DataError, ModelFileError, RankError, SettingError
from spark_gpu_bind.gang import messages
from spark_gpu_bind.gang.driver.monitor import Monitor
from spark_gpu_bind.testing import simulated_cluster

MOMENTS = ("in a step", "in a save")


class Trap:
    """Goes off once at each of its steps, whichever attempt gets there."""

    def __init__(self, folder, faults):
        self.folder, self.faults = folder, faults

    def __call__(self, ctx, step, moment):
        rank, victim, when = self.faults.get(step, (None, None, None))
        if (rank, when) == (ctx.rank, moment) and not (self.folder / str(step)).exists():
            (self.folder / str(step)).touch()
            os.kill(os.getpid() if victim == "rank" else processes.enclosing_jvm(), signal.SIGKILL)
            signal.pause()


class HalfWritten:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def trainer(trap=lambda *_: None, every=3):
    """The weight depends on every row, on their order, and on both ranks."""

    def train(ctx):
        state = ctx.load_checkpoint() or {"weight": 0.0, "seen": []}
        for batch in ctx.batches(8, "numpy", epochs=3, shuffle=True):
            state["seen"].append(batch["id"].tolist())
            step = len(state["seen"])
            state["weight"] = 0.9 * state["weight"] + sum(ctx.all_gather(float(batch["id"].sum())))
            trap(ctx, step, "in a step")
            if step % every == 0:
                last = HalfWritten(lambda step=step: trap(ctx, step, "in a save"))
                ctx.save_checkpoint(state | {"bulk": np.zeros(99_999), "last": last})
        return state["weight"], state["seen"]

    return train


def in_any_order(spark, rows=100):
    """As after a shuffle, the order differs each time that Spark computes it."""
    drawn = F.udf(lambda _: random.SystemRandom().random(), "double").asNondeterministic()
    table = spark.range(0, rows, 1, 2).selectExpr(
        "id", "array(double(id), null) pair", "string(id) s"
    )
    return table.withColumn("drawn", drawn("id")).sortWithinPartitions("drawn").drop("drawn")


def require_each_row_once_an_epoch(results, rows):
    (_, first), (_, second) = results
    steps = len(first) // 3
    for start in range(0, 3 * steps, steps):
        epoch = first[start : start + steps] + second[start : start + steps]
        assert sorted(n for batch in epoch for n in batch) == list(range(rows))


@pytest.mark.versions
def test_a_gang_restarts_and_a_new_run_resumes(spark, tmp_path):
    """Through the executor's JVM, since viewfs is a Hadoop file system that needs no server."""
    spark.conf.set("fs.viewfs.mounttable.site.link./disk", tmp_path.as_uri())
    run = functools.partial(sgb.run, device="cpu")  # Spark 3.5 cannot give these ranks whole GPUs
    folder, table = "viewfs://site/disk/a b", in_any_order(spark)
    undisturbed = run(trainer(), table, 2, checkpoint_dir=tmp_path / "straight")
    require_each_row_once_an_epoch(undisturbed, 100)
    train = trainer(Trap(tmp_path, {5: (1, "rank", "in a step"), 12: (0, "rank", "in a save")}))
    with (
        pytest.warns(UserWarning, match="Resuming"),
        pytest.raises(RankError, match=r"Rank 0.*died"),
    ):
        run(train, table, 2, checkpoint_dir=folder, max_restarts=1)
    assert sgb.load_checkpoint(folder, rank=1)["seen"] == undisturbed[1][1][:9]
    assert run(train, table.coalesce(1), 2, checkpoint_dir=folder, memory_budget=1) == undisturbed
    assert len(list((tmp_path / "a b").glob("0*"))) == 2


def test_a_mended_run_goes_on_and_a_finished_one_keeps_its_folder(spark, tmp_path, recwarn):
    def trainer(rate, bug=None):
        def train(ctx):
            if bug is None:
                with pytest.raises(SettingError, match="has not loaded"):
                    ctx.save_checkpoint(rate)
            weight = ctx.load_checkpoint() or rate
            ctx.save_checkpoint(weight)
            assert ctx.rank != bug
            return weight

        return train

    run = functools.partial(sgb.run, workers=2, device="cpu", checkpoint_dir=tmp_path)
    with pytest.raises(RankError, match=r"Rank 1.*AssertionError"):
        run(trainer(0.1, bug=1))
    with pytest.warns(UserWarning, match="saved by other code or parameters"):
        assert run(trainer(0.1)) == [0.1, 0.1]
    with pytest.raises(ModelFileError, match=r"finished run of other.*delete \S+/finished"):
        run(trainer(0.5))
    assert run(trainer(0.1)) == [0.1, 0.1]
    assert not [warning for warning in recwarn if "Resuming" in str(warning.message)]


def test_a_second_live_run_is_refused(spark, tmp_path):
    """Through the executor's JVM, while that is busy with a save."""

    def wait():
        (tmp_path / "saving").touch()
        assert eventually((tmp_path / "go on").exists, 300)

    def first(ctx):
        ctx.save_checkpoint([np.zeros(99_999), HalfWritten(wait)])
        return len(ctx.load_checkpoint())

    spark.conf.set("fs.viewfs.mounttable.live.link./disk", tmp_path.as_uri())
    run = functools.partial(sgb.run, device="cpu")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, first, checkpoint_dir="viewfs://live/disk/c")
        try:
            assert eventually((tmp_path / "saving").exists, 300)
            # The driver knows the first name, and only the ranks find that the second is the same.
            for name in ("viewfs://live/disk/c", tmp_path / "c"):
                with pytest.raises(ModelFileError, match="Another run is using"):
                    run(lambda ctx: ctx.save_checkpoint("second"), checkpoint_dir=name)
        finally:
            (tmp_path / "go on").touch()
    assert running.result() == [2]


def test_a_run_that_lost_its_folder_neither_saves_nor_restarts(spark, tmp_path):
    def train(ctx):
        (tmp_path / "runs/000000002-aaaaaaaaaaaa").touch()  # as a run does that finds no claim
        with pytest.raises(ModelFileError, match="taken over"):
            ctx.save_checkpoint(1)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ModelFileError, match="taken over"), pytest.warns(match="Resuming"):
        sgb.run(train, device="cpu", checkpoint_dir=tmp_path, max_restarts=1)
    assert sgb.load_checkpoint(tmp_path) is None


def test_a_save_that_runs_out_of_room_leaves_nothing(spark, tmp_path):
    def train(ctx):
        assert not killed.exists()
        ctx.save_checkpoint("small")
        if ctx.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
        with pytest.raises(ModelFileError, match=r"Rank 1 could not save.*too large"):
            ctx.save_checkpoint(np.zeros(1 << 18))
        return len(list(tmp_path.glob("0*"))), ctx.load_checkpoint()

    (killed := tmp_path / "000000001-aaaaaaaaaaaa").mkdir()
    (killed / "rank-0").write_text("half")
    assert sgb.run(train, None, 2, device="cpu", checkpoint_dir=tmp_path) == [(1, "small")] * 2


def test_a_rank_that_saves_alone_is_named(spark, tmp_path):
    def train(ctx):
        if ctx.rank == 0:
            ctx.save_checkpoint(1)
        return ctx.all_gather(0)

    with pytest.raises(
        RankError, match=r"^Rank 0 .* waits in save_checkpoint.*rank 1 .* all_gather"
    ):
        sgb.run(train, None, 2, device="cpu", checkpoint_dir=tmp_path)


@pytest.mark.parametrize(
    ("in_collective", "message"),
    [
        (True, r"^Rank 0 .* waits in save_checkpoint.*rank 1 has gone on to a collective"),
        (False, r"(?s)^Rank 1 .* stalled.*Rank 0 waits for it in save_checkpoint"),
    ],
)
def test_a_stall_names_the_rank_that_waits_to_save(in_collective, message, capsys):
    monitor = Monitor(100, False, print)
    for rank in range(2):
        monitor.receive(rank, messages.Hello(rank, "host", 1))
    monitor.receive(0, messages.Gather(None, "save_checkpoint"))
    monitor.receive(0, messages.Heartbeat(50, "", True, []))
    monitor.receive(1, messages.Heartbeat(90, "", in_collective, []))
    assert monitor.earliest_failure(settled_only=False) is None
    assert ("waits in save_checkpoint" in capsys.readouterr().out) == in_collective
    monitor.receive(1, messages.Heartbeat(101, "", in_collective, []))
    assert re.search(message, str(monitor.earliest_failure(settled_only=False)))


def test_a_rank_pickles_a_class_of_the_drivers_main(spark, monkeypatch):
    """As torch.save does."""
    network = type("MyNetwork", (), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "MyNetwork", network, raising=False)
    (saved,) = sgb.run(lambda ctx: pickle.dumps(network()), device="cpu")
    assert type(pickle.loads(saved)) is network


def test_what_cannot_be_resumed_is_refused_and_an_exception_is_not_retried(spark, tmp_path):
    def raises(ctx):
        with open(tmp_path / "calls", "a") as log:
            print(ctx.load_checkpoint(), file=log)
        ctx.save_checkpoint("saved")
        raise KeyError("mine")

    table = spark.range(9).select("id", F.create_map("id", "id").alias("m"))
    table = table.withColumn("v", array_to_vector(F.array(F.lit(1.0))))
    options = {"checkpoint_dir": tmp_path / "folder", "direct_read": False, "device": "cpu"}
    with pytest.raises(RankError, match="KeyError"):
        sgb.run(raises, table, max_restarts=3, **options)
    with pytest.raises(ModelFileError, match="made from other rows"):
        sgb.run(raises, table.withColumn("id", F.expr("if(id = 4, 5, id)")), **options)
    with pytest.raises(ModelFileError, match="Pass workers=1"):
        sgb.run(raises, None, 2, **options)
    with pytest.raises(ModelFileError, match="a file, not a folder"):
        sgb.run(raises, checkpoint_dir=tmp_path / "calls")
    assert (tmp_path / "calls").read_text() == "None\n"
    assert sgb.load_checkpoint(tmp_path / "folder") == "saved"


@pytest.mark.parametrize("mapped", [True, False])
def test_validation_rows_are_served_apart(spark, mapped):
    def both(ctx):
        splits = ("train", " Validation")
        return [[b["id"].tolist() for b in ctx.batches(4, "numpy", split=s)] for s in splits]

    held_out = spark.range(100, 109).selectExpr("'unused' extra", "id ID")
    results = sgb.run(both, spark.range(30), 2, validation=held_out, direct_read=mapped)
    for expected, (first, second) in zip(
        [range(30), range(100, 109)], zip(*results, strict=True), strict=True
    ):
        assert len(first) == len(second)
        assert sorted(n for batch in first + second for n in batch) == list(expected)
    with pytest.raises(DataError, match="'id' is bigint for training, and string for validation"):
        sgb.run(both, spark.range(3), validation=held_out.selectExpr("extra id"))


def test_a_lost_gpu_is_a_reason_to_restart(cluster):
    """Last of this cluster's, since the card stays lost."""
    machine = cluster.machine

    def train(ctx):
        machine.fail(machine.uuids.index(ctx.device.uuid))
        raise RuntimeError("what a framework would say")

    lost = pytest.raises(RankError, match="its GPU was lost")
    with lost as caught, pytest.warns(UserWarning, match="from the beginning.*its GPU was lost"):
        sgb.run(train, max_restarts=1)
    assert caught.value.kind == "died"


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_twenty_restarts_change_nothing(tmp_path):
    dice = random.Random(0)
    faults = {
        step: (dice.randrange(2), "executor" if n < 3 else "rank", dice.choice(MOMENTS))
        for n, step in enumerate(dice.sample(range(2, 46, 2), 20))
    }
    with simulated_cluster(2) as cluster, warnings.catch_warnings(record=True) as restarts:
        warnings.simplefilter("always")
        table = cluster.spark.range(240).repartition(2)
        undisturbed = sgb.run(trainer(), table, 2, checkpoint_dir=tmp_path / "straight")
        train = trainer(Trap(tmp_path, faults), every=2)
        results = sgb.run(train, table, 2, checkpoint_dir=tmp_path / "folder", max_restarts=20)
    require_each_row_once_an_epoch(results, 240)
    assert results == undisturbed
    assert sum("Resuming" in str(warning.message) for warning in restarts) == 20
