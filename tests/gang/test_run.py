import concurrent.futures
import contextlib
import ctypes
import importlib
import io
import itertools
import json
import logging
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from harness import each_task, eventually, gone, has_ipv6
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.data.sources.delivery import no_rows
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.errors import (
    DataError,
    NoGpuError,
    PreflightError,
    RankError,
    SettingError,
)
from spark_gpu_bind.gang.driver.launch import launch
from spark_gpu_bind.gang.network import free_port
from spark_gpu_bind.gang.options import GangOptions
from spark_gpu_bind.gang.rank.reporter import HEARTBEAT_SECONDS
from spark_gpu_bind.processes import start_time
from spark_gpu_bind.testing import touch_gpu
from spark_gpu_bind.xgboost import XGBModel, XGBRegressor

ON_CPUS = GangOptions(2, "cpu", 300, 10, sgb.Network(), None, False)


def test_each_rank_starts_on_its_own_gpu_and_is_heard(cluster, capsys):
    def describe(ctx):
        print("hello from", ctx.rank)
        logging.getLogger("job").warning("careful")
        ctx.progress(3, 3, loss=0.25)
        return (
            ctx.rank,
            ctx.local_rank,
            ctx.local_world_size,
            libcuda.current_ordinal(),
            touch_gpu(),
        )

    results = sgb.run(describe, workers=2)
    assert [result[:4] for result in results] == [(0, 0, 2, 0), (1, 1, 2, 0)]
    assert {result[4] for result in results} == set(cluster.machine.uuids)
    shown = capsys.readouterr()
    assert sorted(shown.out.splitlines()) == [
        f"[rank {rank}] {line}" for rank in (0, 1) for line in ("careful", f"hello from {rank}")
    ]
    assert "3/3" in shown.err and "loss=0.25" in shown.err


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_each_rank_is_a_node_of_one_device_from_its_first_import(spark, tmp_path, device):
    (tmp_path / f"early_{device}.py").write_text(
        "import os\nAT_IMPORT = dict(os.environ)\ndef work(ctx): return AT_IMPORT"
    )
    spark.sparkContext.addPyFile(str(tmp_path / f"early_{device}.py"))
    results = sgb.run(importlib.import_module(f"early_{device}").work, workers=2, device=device)
    for rank, variables in enumerate(results):
        expected = {
            **dict.fromkeys(["RANK", "NODE_RANK", "GROUP_RANK", "HOST_LOCAL_RANK"], str(rank)),
            "WORLD_SIZE": "2",
            "GROUP_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_PORT": results[0]["MASTER_PORT"],
        }
        assert {name: variables.get(name) for name in expected} == expected


@pytest.mark.versions
def test_a_run_inherits_nothing_and_leaves_nothing(spark):
    def soil(mark):
        found = os.environ.get("LEFT_BY"), getattr(sys, "left_by", None)
        os.environ["LEFT_BY"] = sys.left_by = mark
        return os.getpid(), found

    def in_ordinary_tasks():
        table = spark.range(0, 8, 1, 8).select(F.udf(lambda: json.dumps(soil("task")))())
        return [json.loads(row[0]) for row in table.collect()]

    warm = {pid for pid, _ in in_ordinary_tasks()}
    for _ in range(2):
        ranks = sgb.run(lambda ctx: soil("run"), workers=4, share_gpus=True)
        assert [found for _, found in ranks] == [(None, None)] * 4
        assert gone(*(pid for pid, _ in ranks))
    later = in_ordinary_tasks()
    assert {mark for _, found in later for mark in found} <= {"task", None}
    assert warm & {pid for pid, _ in later}


def test_launch_keeps_workers_warm_and_relays_bytes(spark):
    def work(ctx):
        ctx.reporter.relay(b"\xff\n")
        return os.getpid()

    relayed = []
    pids = launch(work, no_rows(spark, 2), ON_CPUS, on_relay=relayed.append)
    assert relayed == [b"\xff\n"] * 2
    assert [start_time(pid) is not None for pid in pids] == [True, True]


@pytest.mark.parametrize("mib", [0, 32, pytest.param(800, marks=pytest.mark.thorough)])
def test_a_checkpoint_of_any_size_is_relayed_whole(spark, mib):
    def work(ctx):
        for tail in (b"", b"end"):
            ctx.reporter.relay(bytes(mib << 20) + tail)

    relayed = []
    launch(
        work,
        no_rows(spark, 1),
        replace(ON_CPUS, workers=1),
        on_relay=lambda data: relayed.append(hash(data)),
    )
    assert relayed == [hash(bytes(mib << 20) + tail) for tail in (b"", b"end")]


def test_broadcasts_and_accumulators_work_in_ranks(spark):
    word, total = spark.sparkContext.broadcast("hi"), spark.sparkContext.accumulator(0)
    assert sgb.run(lambda ctx: total.add(3) or word.value, workers=2) == ["hi", "hi"]
    assert total.value == 6


def test_a_clean_exit_is_success_and_threads_finish_their_work(spark, tmp_path):
    def leave(ctx):
        def save():
            time.sleep(0.5)
            (tmp_path / str(ctx.rank)).touch()

        if ctx.rank:
            sys.pool = concurrent.futures.ThreadPoolExecutor()
            sys.pool.submit(save)
        else:
            threading.Thread(target=save).start()
        sys.exit(0 if ctx.rank else None)

    assert sgb.run(leave, workers=2, timeout=45) == [None, None]
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_every_way_of_writing_reaches_the_driver(spark, capsys):
    def write(ctx):
        sys.stdout.writelines(["one\n", "t", "wo\n"])
        for byte in "três\n".encode():
            sys.stdout.buffer.write(bytes([byte]))
        sys.stderr.buffer.writelines([b"1%\r", b"100%\r"])
        sys.stderr.write("\n")
        print("no newline", end="")
        sys.stderr = io.TextIOWrapper(sys.stderr.buffer)
        print("rewrapped", end="", file=sys.stderr)

    sgb.run(write)
    lines = ["one", "two", "três", "100%", "no newline", "rewrapped"]
    assert capsys.readouterr().out.splitlines() == [f"[rank 0] {line}" for line in lines]


def test_batches_have_a_length_and_can_be_taken_again(spark):
    def consume(ctx):
        def ids(batches):
            return [n for batch in batches for n in batch["id"].tolist()]

        shuffled, plain = ctx.batches(4, "numpy", shuffle=True), ctx.batches(4, "numpy")
        peeked = ids([next(plain), *plain])
        ids(itertools.islice(plain, 2))
        lengths = len(shuffled), len(ctx.batches(4, "numpy", epochs=3))
        return lengths, ids(shuffled), ids(shuffled), peeked, ids(plain), next(plain, "spent")

    ((lengths, first, second, peeked, again, last),) = sgb.run(
        consume, spark.range(0, 30, 1, 1), balance=False
    )
    assert lengths == (8, 24) and last == "spent"
    assert first != second
    assert sorted(first) == sorted(second) == peeked == again == list(range(30))


def test_ragged_columns_arrive_as_lists_of_arrays(spark):
    def consume(ctx):
        def first(**options):
            try:
                return next(ctx.batches(9, "numpy", **options))
            except DataError as error:
                return str(error)

        return first(ragged=True), first(ragged=["Tokens"]), first(), first(ragged="id")

    table = spark.range(0, 3, 1, 1).selectExpr(
        "id", "if(id = 1, null, sequence(0, id)) tokens", "array(id, id) pair"
    )
    ((every, chosen, none, wrong),) = sgb.run(consume, table, balance=False)
    for batch in (every, chosen):
        assert [r if r is None else r.tolist() for r in batch["tokens"]] == [[0], None, [0, 1, 2]]
        assert batch["id"].tolist() == [0, 1, 2]
    assert [row.tolist() for row in every["pair"]] == chosen["pair"].tolist()
    assert isinstance(every["pair"], list) and chosen["pair"].shape == (3, 2)
    assert none.startswith("Column 'tokens' has") and wrong.startswith("Column 'id' holds no")


def test_batches_cover_every_row_in_equal_steps_on_skewed_partitions(spark):
    def consume(ctx):
        epochs = [
            [batch["id"].tolist() for batch in ctx.batches(64, "numpy", shuffle=True)]
            for _ in range(2)
        ]
        shapes = {
            batch["A.PAIR"].shape[1:] for batch in ctx.batches(64, "NumPy", columns=["A.PAIR"])
        }
        return epochs, shapes, ctx.store.spilled_bytes

    table = spark.range(0, 900, 1, 3).where("id < 310").selectExpr("id", "array(id, 1d) `a.pair`")
    results = sgb.run(consume, table, 3, device="cpu", balance=False, memory_budget=1000)
    for epoch in range(2):
        steps = [epochs[epoch] for epochs, _, _ in results]
        assert [len(batches) for batches in steps] == [5, 5, 5]
        assert [sum(map(len, batches)) for batches in steps] == [300, 10, 0]
        assert sorted(n for batches in steps for batch in batches for n in batch) == list(
            range(310)
        )
    assert results[0][0][0] != results[0][0][1] and results[0][0][0][0] != list(range(64))
    assert [shapes for _, shapes, _ in results] == [{(2,)}] * 3
    assert [spilled > 0 for _, _, spilled in results] == [True, False, False]


def all_gather(how):
    """Misbehaves, under a name and with words that a collective's might have."""
    print("last words", end="")
    if how == "raise":
        raise ValueError("bad socket")
    if how == "exit":
        sys.exit(3)
    if how == "crash":
        ctypes.string_at(0)
    if how in ("kill", "freeze"):
        time.sleep(4 * HEARTBEAT_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGSTOP)
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raise", "raised", "raised ValueError: bad socket"),
        ("exit", "raised", "raised SystemExit: 3"),
        ("crash", "died", "crashed: Fatal Python error: Segmentation fault"),
        ("kill", "died", "died without a word"),
        ("sleep", "stalled", "stalled: it made no progress for 4 s"),
        ("freeze", "stalled", "stalled: it made no progress for 4 s"),
    ],
)
def test_the_first_cause_is_reported_and_the_other_ranks_stop(
    cluster, tmp_path, capsys, how, kind, words
):
    def train(ctx):
        (tmp_path / str(os.getpid())).touch()
        ctx.all_gather(None)
        all_gather(how) if ctx.rank else ctx.all_gather(None)

    with pytest.raises(RankError) as caught:
        sgb.run(train, workers=2, timeout=4 if kind == "stalled" else 300)
    error, pids = caught.value, os.listdir(tmp_path)
    assert (error.rank, error.kind, error.host) == (1, kind, socket.gethostname())
    assert error.gpu in cluster.machine.uuids and len(str(error)) < 2500
    assert re.match(rf"Rank 1 on \S+ \(pid ({'|'.join(pids)}), {error.gpu}\) {words}", str(error))
    places = re.findall(r'File "(.*)", line \d+,? in (\w+)', str(error))
    assert (__file__, "all_gather") in places
    if how != "crash":  # where Python's fault handler writes the stack
        assert places == [(__file__, "train"), (__file__, "all_gather")]
        assert capsys.readouterr().out == "[rank 1] last words\n"
    assert len(pids) == 2 and gone(*map(int, pids))
    assert each_task(cluster.spark, lambda: 1) == [1] * 4


def test_a_rank_killed_inside_this_package_is_last_seen_in_its_own_code(spark):
    def train(ctx):
        if ctx.rank:
            threading.Timer(4 * HEARTBEAT_SECONDS, os.kill, [os.getpid(), signal.SIGKILL]).start()
        ctx.all_gather(None) if ctx.rank else time.sleep(600)

    with pytest.raises(RankError, match=r"^Rank 1 .* died") as caught:
        sgb.run(train, workers=2)
    assert re.findall(r'File "(.*)", line \d+, in (\w+)', str(caught.value)) == [
        (__file__, "train")
    ]


@pytest.mark.versions
def test_an_error_in_the_input_stays_sparks_whatever_it_says(spark):
    def refuse(barrier_price):
        raise ValueError("failed barrier ResultStage")

    table = spark.range(4).toDF("barrier_price")
    for failing in (F.raise_error(F.lit("bad barrier_price")), F.udf(refuse)("barrier_price")):
        with pytest.raises((PySparkException, Py4JJavaError), match="barrier"):
            sgb.run(print, table.select(failing.cast("int").alias("x")), workers=2)


@pytest.mark.versions
@pytest.mark.parametrize(("load", "kind"), [((int, ("x",)), "raised"), ((os._exit, (1,)), "died")])
def test_a_rank_that_fails_before_joining_is_reported(spark, load, kind):
    class Unloadable:
        def __reduce__(self):
            return load

    with pytest.raises(RankError, match=r"^A rank failed before it could report") as caught:
        launch(Unloadable(), no_rows(spark, 2), ON_CPUS)
    assert (caught.value.kind, "invalid literal" in str(caught.value)) == (kind, kind == "raised")


@pytest.mark.parametrize("how", ["raise", "kill", "return"])
def test_the_ranks_children_end_with_the_job(spark, tmp_path, how):
    def train(ctx):
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        forked.start()
        for pid in (forked.pid, subprocess.Popen(["sleep", "600"]).pid):
            (tmp_path / str(pid)).touch()
        ctx.all_gather(None)
        if how != "return":
            all_gather(how if ctx.rank else "sleep")

    with (
        contextlib.nullcontext()
        if how == "return"
        else pytest.raises(RankError, match=r"^Rank 1 on")
    ):
        sgb.run(train, workers=2)
    assert len(os.listdir(tmp_path)) == 4 and gone(*map(int, os.listdir(tmp_path)))


def test_a_rank_that_skips_all_gather_is_named(spark):
    with pytest.raises(RankError, match=r"^Rank 1 .* returned while others wait in all_gather"):
        sgb.run(lambda ctx: ctx.rank or ctx.all_gather(1), workers=2)


def test_a_child_process_cannot_repeat_the_rows(spark):
    def train(ctx):
        made_earlier = ctx.batches(4, "numpy")

        def refused(use):
            with pytest.raises(SettingError, match="num_workers=0"):
                use()

        uses = [lambda: ctx.batches(4, "numpy"), lambda: list(made_earlier)]
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=refused, args=[use]) for use in uses]
        return [child.start() or child.join() or child.exitcode for child in children]

    assert sgb.run(train, spark.range(8), device="cpu") == [[0, 0]]


@pytest.mark.versions
def test_timestamps_reach_the_ranks(spark):
    table = spark.sql("select timestamp_seconds(86400) at, array(timestamp_seconds(0)) more")
    results = sgb.run(
        lambda ctx: [t for b in ctx.batches(9, "numpy") for t in b["at"]], table, 2, device="cpu"
    )
    assert [moment.timestamp() for moments in results for moment in moments] == [86400]


def test_logging_that_a_module_set_up_reaches_the_driver(spark, tmp_path, capsys):
    (tmp_path / "logs_early.py").write_text(
        "import logging\nlog = logging.getLogger('early')\nlog.addHandler(logging.StreamHandler())\n"
        "def work(ctx): log.warning('from a handler')"
    )
    spark.sparkContext.addPyFile(str(tmp_path / "logs_early.py"))
    work = importlib.import_module("logs_early").work
    launch(work, no_rows(spark, 2), ON_CPUS)  # which imports it before output is copied
    sgb.run(work)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] from a handler" for rank in (0, 0, 1)]


def test_ctrl_c_stops_the_ranks(spark, tmp_path):
    def wait(ctx):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    def interrupt():
        eventually(lambda: len(os.listdir(tmp_path)) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        sgb.run(wait, workers=2)
    assert len(os.listdir(tmp_path)) == 2 and gone(*map(int, os.listdir(tmp_path)))
    assert each_task(spark, lambda: 1) == [1] * 4


def test_more_workers_than_gpus_gets_advice(spark):
    with pytest.raises(PreflightError, match=r"3 workers .* slots for 2\. Lower `workers`"):
        sgb.run(print, workers=3, wait_for_slots=0.2)


def test_a_cpu_build_of_xgboost_is_an_error_not_a_cpu_run(spark):
    import xgboost

    if xgboost.build_info()["USE_CUDA"]:
        pytest.skip("needs the CPU build of XGBoost")
    table = spark.range(9).selectExpr("id", "id label")
    with pytest.raises(NoGpuError, match="built without CUDA"):
        XGBRegressor().fit(table)
    booster = xgboost.train({}, xgboost.DMatrix([[1]], [1]), 1)
    with pytest.raises(PySparkException, match=r"NoGpuError: .*built without CUDA"):
        XGBModel.from_booster(booster, "id").transform(table).collect()


@pytest.mark.skipif(not has_ipv6(), reason="no IPv6")
def test_fixed_ports_and_an_ipv6_driver_are_honoured(spark, capsys):
    port = free_port("127.0.0.1", "23400-23900")
    network = sgb.Network("[::1]", ports=f"{port} - {port + 3}")
    (master,) = sgb.run(lambda ctx: print("hi") or os.environ["MASTER_PORT"], network=network)
    assert int(master) in range(port, port + 4)
    assert capsys.readouterr().out == "[rank 0] hi\n"


def test_an_unreachable_driver_costs_the_logs_but_not_results_or_errors(spark):
    network = sgb.Network(host="127.0.0.2", bind_host="127.0.0.1")
    with pytest.warns(UserWarning, match="could not reach the driver at 127.0.0.2"):
        assert sgb.run(lambda ctx: ctx.all_gather(7), workers=2, network=network) == [[7, 7]] * 2
    with pytest.raises(RankError, match=r"^Rank 0 on .* raised ZeroDivisionError"):
        sgb.run(lambda ctx: 1 / 0, network=network)


def test_the_audit_of_a_healthy_cluster_is_clean_and_draws_its_tasks(cluster, tmp_path):
    workers = set(each_task(cluster.spark, lambda: touch_gpu() and os.getpid(), 8))
    report = sgb.audit(cluster.spark, check=True)
    (executor,) = report.executors
    assert executor.hook and not report.unknowns
    holders = {holder.pid: (gpu, holder) for gpu in executor.gpus for holder in gpu.holders}
    assert all(holders[pid][1].assigned == [holders[pid][0].uuid] for pid in workers)
    assert "520 MiB" in str(report) and json.dumps(report.to_dict())
    report.save_html(tmp_path / "audit.html")
    assert f"pid {min(workers)}" in (tmp_path / "audit.html").read_text()
