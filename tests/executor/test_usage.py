import os
import re
import signal
import time

import pytest
from harness import each_task, eventually, gone
from hypothesis import given
from hypothesis import strategies as st

import spark_gpu_bind as sgb
from spark_gpu_bind.devices.gpu import Gpu, Inventory
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.executor import timeline
from spark_gpu_bind.executor.counts import Figures
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.registry import Family, Pool, State, WorkerEntry
from spark_gpu_bind.executor.sampling import metrics, usage
from spark_gpu_bind.executor.sampling.holds import Holds
from spark_gpu_bind.executor.sampling.records import Sample, StageUsage
from spark_gpu_bind.executor.sampling.usage import Hold, UsageTotals
from spark_gpu_bind.testing import hold_gpu_memory, keep_gpu_busy, simulated_cluster
from spark_gpu_bind.testing.faults import own_processes


def samplers():
    return [pid for pid, role in own_processes().items() if role == "sampler"]


@pytest.mark.slow
def test_the_audit_and_the_metrics_tell_a_busy_stage_from_an_idle_one(tmp_path):
    conf = {"spark.executorEnv.SPARK_GPU_BIND_METRICS_DIR": tmp_path / "new"}
    with simulated_cluster(2, conf=conf) as cluster:
        spark = cluster.spark

        def figures(name):
            text = "".join(path.read_text() for path in tmp_path.glob("new/*.prom"))
            return re.findall(rf"(?m)^spark_gpu_bind_{name}{{(.*)}} (.*)", text)

        each_task(spark, lambda: keep_gpu_busy(8), 2)  # far longer than the workers' imports
        each_task(spark, lambda: hold_gpu_memory(4 << 30) and time.sleep(4), 1)
        report = sgb.audit(spark)
        assert "4616 MiB  GPU" in str(report)  # the audit has not ended the large idle worker
        busy, _, idle = sorted(report.executors[0].stages, key=lambda used: used.stage)
        assert busy.utilization > 0.5 > 0.1 > idle.utilization and idle.held_seconds >= 4
        assert busy.peak_memory < 1 << 30 and idle.peak_memory == (4096 + 520) << 20
        (advice,) = report.advice
        assert report.ok and advice.startswith("Stage 1 held GPU") and advice in str(report)
        assert "<polyline" in report.to_html()

        application = f'application="{spark.sparkContext.applicationId}",executor="0"'
        assert [labels.startswith(application) for labels, _ in figures("gpu_info")] == [True] * 2
        assert figures("worker_starts_total") == [(application, "4")]
        assert figures("refusals_total") == [(application, "0")]
        assert str(idle.peak_memory) in dict(figures("stage_peak_memory_bytes")).values()

        (first,) = samplers()
        os.kill(first, signal.SIGKILL)
        assert gone(first) and eventually(lambda: each_task(spark, os.getpid, 1) and samplers())
        assert sgb.audit(spark).executors[0].stages[0].held_seconds >= 4
        (second,) = samplers()
    assert gone(second) and not list((tmp_path / "new").iterdir())


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(1, 9))), st.integers(1, 7)
)
def test_time_held_counts_overlapping_tasks_once_whatever_the_period(tasks, period):
    totals = UsageTotals(since=0)
    for now in range(period, 40 + period, period):
        holds = [
            Hold(stage, "a", start, min(start + length, now))
            for stage, start, length in tasks
            if start < now and start + length > now - period
        ]
        totals.add(now, holds, {"a": Sample(now, 0.25, 7)})
    seconds = {(stage, s) for stage, start, length in tasks for s in range(start, start + length)}
    assert totals.held_seconds["a"] == len({second for _, second in seconds})
    assert {(u.stage, u.held_seconds, u.utilization) for u in totals.stages()} == {
        (stage, sum(s == stage for s, _ in seconds), 0.25) for stage, _ in seconds
    }


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ("look idle record look look", 1.5),
        ("look idle look record look", 2),  # the front writes the record after the worker has ended
        ("look record look idle look", 2),  # the task ends between the two halves of one look
        ("look record-of-another look look", 3),  # one task can run two workers
        ("idle record record-of-another look look", 0.75),
    ],
)
def test_a_look_just_as_a_task_ends_neither_loses_nor_adds_time(
    tmp_path, monkeypatch, steps, seconds
):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    folder = ExecutorFolder(None)
    folder.inventory = Inventory((Gpu(0, "a", "card"),))
    pool, holds, totals = Pool(folder), Holds(folder), UsageTotals(since=0)
    worker = WorkerEntry.of_this_process(Family(1, 1), State.BUSY, 7, 3)
    pool.listen(worker).close()
    now = start = pool.in_state_since(worker)
    for step in steps.split():
        if step == "look":
            now += 1
            totals.add(now, holds.look(now), {})
        elif step == "idle":
            pool.move(worker, State.IDLE)
        elif step == "record":
            timeline.append(folder, timeline.TaskRecord(3, 0, 7, 1, ["a"], start, start + seconds))
        else:
            timeline.append(folder, timeline.TaskRecord(3, 0, 7, 2, ["a"], start, start + 0.5))
    assert totals.held_seconds["a"] == pytest.approx(seconds)


def test_a_long_job_is_kept_whole_and_bounded():
    totals = UsageTotals(since=0)
    for now in range(1, 3000):
        totals.add(now, [Hold(now, "a", now - 1, now)], {"a": Sample(now, 0.5, 9 * (now == 5))})
    stages, samples = totals.usage()
    assert len(stages) == usage.MAX_STAGES and stages[-1].stage == 2999
    assert len(samples["a"]) <= usage.MAX_SAMPLES and max(s.memory for s in samples["a"]) == 9


def test_a_follower_gets_each_record_once_across_rotations(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    follower, seen = timeline.Follower(folder := ExecutorFolder(None)), []
    for task in range(1200):
        timeline.append(folder, timeline.TaskRecord(1, 2, task, 3, ["a" * 1000], 4.0, 5.0))
        if task % 7 == 0:
            seen += follower.new_records()
    assert [record.task for record in seen + follower.new_records()] == list(range(1200))


def written(folder):
    gpu = Gpu(0, "GPU-a", 'a "card"\\\n')
    stages = [StageUsage(stage, "GPU-a", 1.5, 0.5, 80 << 30) for stage in range(99)]
    file = metrics.MetricsFile(folder, '../an "app"\n', "0")
    counts = {"worker_starts": 3, "refusals": 0, "evictions": 1}
    file.write(
        [metrics.GpuFigures(gpu, False, 1, 2.5, Sample(0, 0.5, 9), stages)],
        counts,
        {"a/b": Figures(*range(13))},
    )
    return file


def test_names_stay_text_and_abandoned_files_go(tmp_path):
    for name in ("spark_gpu_bind_killed.prom", "another.prom"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    written(tmp_path).remove_abandoned()
    other, own = sorted(tmp_path.iterdir())
    assert other.name == "another.prom" and r'application="../an \"app\"\n"' in own.read_text()
    assert own.read_text().count("stage_held_seconds_total{") == metrics.STAGES_OF_EACH_GPU
    with pytest.raises(SettingError, match="METRICS_DIR"):
        metrics.require_writable(str(own))
