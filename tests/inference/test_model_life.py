"""A model loads on the main thread, and what it starts ends with it. One GPU, two tasks at once."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scoring
from harness import each_task, eventually, gone, python, run, started, thorough, workers_inherit
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.driver.jobs import BackgroundJob
from spark_gpu_bind.processes import start_time
from spark_gpu_bind.testing import hold_gpu_memory, simulated_cluster, touch_gpu

HOLD = "import time; from spark_gpu_bind.testing.touch import *; hold_gpu_memory({} << 20); print(flush=True); time.sleep(300)"
either_way = pytest.mark.parametrize("shared", [False, True])


@pytest.fixture(scope="module")
def cluster():
    with simulated_cluster(1, task_gpus=0.5, conf={"spark.task.maxFailures": 1}) as cluster:
        yield cluster


def holder(mebibytes):
    child = subprocess.Popen([sys.executable, "-c", HOLD.format(mebibytes)], stdout=subprocess.PIPE)
    child.stdout.readline()
    return child.pid


def with_engine(note, shared, mebibytes=1):
    """Its result is its own process, an engine, and a daemon that has cut every tie that it can."""

    def load(_):
        detached = "setsid env -i sleep 300 >/dev/null 2>&1 & echo $!"
        pids = [os.getpid(), holder(mebibytes), int(subprocess.check_output(detached, shell=True))]
        yield lambda ids: [pids] * len(ids)
        note.write_text(f"the engine {'lives' if start_time(pids[1]) else 'is gone'}")

    return sgb.predict_udf(load, "array<long>", "numpy", shared=shared)


def first(spark, score):
    return spark.range(0, 1, 1, 1).select(score("id")).collect()[0][0]


@pytest.mark.versions
@either_way
def test_load_and_the_model_run_on_the_main_thread(spark, shared):
    def load(_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        loop = asyncio.get_event_loop()

        def model(ids):
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            return loop.run_until_complete(asyncio.sleep(0, ids + 7))

        return model

    assert first(spark, sgb.predict_udf(load, "long", "numpy", shared=shared)) == 7


@pytest.mark.parametrize(
    ("end", "shared"),
    [
        *[("idles out", False), ("is dropped", False), thorough("is asked to end", False)],
        *[thorough("idles out", True), thorough("is dropped", True), ("is asked to end", True)],
        *[("is killed", False), ("is killed", True)],
    ],
)
def test_a_models_processes_end_with_it(spark, tmp_path, shared, end):
    setting = {"idles out": {"SPARK_GPU_BIND_IDLE_SECONDS": "1"}}.get(
        end, {"SPARK_GPU_BIND_CACHE_SIZE": "1"}
    )
    with workers_inherit(spark, **setting):
        own, *others = first(spark, with_engine(note := tmp_path / "note", shared))
        assert end == "idles out" or all(map(start_time, others))
        if end == "is dropped":
            next_model = sgb.predict_udf(
                lambda _: lambda _: [os.getpid()], "long", "numpy", shared=shared
            )
            assert first(spark, next_model) == own and not any(map(start_time, others))
            os.kill(own, signal.SIGKILL)
        elif end != "idles out":
            os.kill(own, signal.SIGKILL if end == "is killed" else signal.SIGTERM)
        assert gone(own, *others)
    assert end == "is killed" or note.read_text() == "the engine lives"


@either_way
def test_an_idle_models_engine_makes_way_for_a_task(spark, tmp_path, shared):
    pids = first(spark, with_engine(note := tmp_path / "note", shared, 9 << 10))
    each_task(spark, lambda: hold_gpu_memory(9 << 30), 1)
    assert not any(map(start_time, pids)) and note.exists()
    sgb.run(lambda _: None)  # which leaves the card clean


def test_a_model_that_drops_another_to_fit_still_owns_what_it_starts(machine):
    code = f"""
import subprocess, sys; sys.path.append({str(Path(scoring.__file__).parent)!r})
import scoring, spark_gpu_bind as sgb
sgb.bind_process()
attempts = [type("OutOfMemoryError", (Exception,), {{}})]
def weights():
    if attempts: raise attempts.pop()
def load(_):
    sgb.cached("weights", weights)
    print(subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)
    return abs
scoring.scored(abs, [1])
list(scoring.task(scoring.scorer(load), [[1]]))
"""
    assert gone(int(python(code, machine).stdout))


@pytest.mark.parametrize("hard", [2, 3])
def test_under_hard_limits_a_models_processes_end_or_it_is_refused(hard):
    code = f"""
import subprocess, sys; sys.path.append({str(Path(scoring.__file__).parent)!r})
import scoring
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(*scoring.scored(lambda _: [subprocess.Popen(["sleep", "300"], **quiet).pid], [1]))
"""
    limits = [f"--{name}={1 << 40}" for name in ("locks", "rss", "rttime")[:hard]]
    without_privilege = ["setpriv", "--bounding-set", "-sys_resource"] * (os.geteuid() == 0)
    done = run(["prlimit", *limits, *without_privilege, sys.executable, "-c", code], check=False)
    if hard == 3:
        assert "SettingError" in done.stderr and "ulimit" in done.stderr and not done.stdout
    else:
        assert gone(int(done.stdout))


def test_a_server_that_a_task_left_running_lives_and_is_named(spark):
    (server,) = each_task(spark, lambda: holder(6 << 10), 1)
    try:
        assert first(spark, sgb.predict_udf(lambda _: abs, "long", "numpy")) == 0
        too_large = sgb.predict_udf(lambda _: hold_gpu_memory(11 << 30), "long", "numpy")
        with pytest.raises(
            Exception, match=rf"(?s)GpuMemoryError.*process {server} \(.*which a task started"
        ):
            first(spark, too_large)
        sgb.run(lambda _: None)
        assert start_time(server)
    finally:
        os.kill(server, signal.SIGKILL)


def test_a_model_ends_only_its_own_among_a_workers_children(spark, tmp_path):
    def start(_):
        return [os.getpid(), subprocess.Popen(["sleep", "300"]).pid]

    users = F.udf(start, "array<long>", useArrow=False)
    with workers_inherit(spark, SPARK_GPU_BIND_CACHE_SIZE="2"):
        before, (own, *others) = (
            first(spark, users),
            first(spark, with_engine(tmp_path / "note", False)),
        )
        after = first(spark, users)
        os.kill(own, signal.SIGKILL)
        assert before[0] == own == after[0] and gone(*others)
    for pid in (before[1], after[1]):
        assert start_time(pid)
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("hang", [thorough("in Python"), "with Python's lock", "in load"])
def test_after_a_cancel_the_next_job_does_not_wait_for_a_hung_model(spark, tmp_path, hang):
    def stuck(_):
        (tmp_path / f"{os.getpid()} {holder(1)}").touch()
        ctypes.PyDLL(None).sleep(3600) if hang == "with Python's lock" else time.sleep(3600)

    scorer = sgb.predict_udf(
        stuck if hang == "in load" else lambda _: stuck, "long", "numpy", shared=True
    )
    job = BackgroundJob(spark, spark.range(0, 1, 1, 1).select(scorer("id")).collect)
    (pids,) = eventually(lambda: os.listdir(tmp_path))
    job.cancel()
    assert (
        first(spark, sgb.predict_udf(lambda _: lambda n: n + 7, "long", "numpy", shared=True)) == 7
    )
    assert gone(*map(int, pids.split()))


@either_way
def test_a_card_too_full_for_a_context_fails_at_the_first_try_with_its_holders(
    cluster, tmp_path, shared
):
    def model(ids):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return touch_gpu() and ids

    sgb.run(lambda _: None)
    each_task(cluster.spark, int, 1)
    score = sgb.predict_udf(lambda _: model, "long", "numpy", shared=shared)
    with started(HOLD.format((16 << 10) - 700), cluster.machine) as stranger:
        assert stranger.stdout.readline()
        with pytest.raises(
            Exception, match=rf"(?s)GpuMemoryError: .*a CUDA context.*process {stranger.pid} "
        ):
            cluster.spark.range(0, 5000, 1, 1).select(score("id")).collect()
    assert (tmp_path / "calls").read_text() == "."


def test_a_worker_has_one_pool_of_preparers():
    def pids(count):
        return set(
            scoring.scored(
                abs,
                range(64),
                prepare=lambda n: time.sleep(0.2) or np.full(len(n), os.getpid()),
                preparers=count,
            )
        )

    three, two = pids(3), pids(2)
    assert len(three) == 3 and two < three and gone(*three - two)


def test_a_halved_batch_is_told_of_by_default(machine):
    code = f"""
import sys; sys.path.append({str(Path(scoring.__file__).parent)!r})
import scoring, spark_gpu_bind as sgb
from spark_gpu_bind.testing import hold_gpu_memory
sgb.bind_process()
model = lambda ids: hold_gpu_memory(1 << 40) if len(ids) > 2 else ids
print(list(scoring.task(scoring.scorer(lambda _: model), [range(4)], on_gpu=True)))
"""
    done = python(code, machine)
    assert "[0, 1, 2, 3]" in done.stdout and "Batches now have 2 rows" in done.stderr


@pytest.mark.slow
def test_models_clean_up_when_the_application_stops(tmp_path):
    code = f"""
import pathlib, spark_gpu_bind as sgb
from spark_gpu_bind.testing import simulated_cluster
def scorer(shared):
    def load(_):
        yield abs
        import time; time.sleep(1); pathlib.Path({str(tmp_path)!r}, str(shared)).touch()
    return sgb.predict_udf(load, "long", "numpy", shared=shared)
with simulated_cluster(1) as cluster:
    cluster.spark.range(0, 1, 1, 1).select(scorer(False)("id"), scorer(True)("id")).collect()
"""
    python(code)
    assert eventually(lambda: sorted(os.listdir(tmp_path)) == ["False", "True"])
