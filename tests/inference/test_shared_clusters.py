"""Shared models on clusters that need settings of their own."""

import os
import signal

import pytest
from harness import gone

import spark_gpu_bind as sgb
from spark_gpu_bind.testing import simulated_cluster, touch_gpu

pytestmark = pytest.mark.slow


def test_without_the_hook_a_model_spans_the_tasks_gpus_and_is_replaced_if_killed(tmp_path):
    def load(_):
        spanned = sorted(touch_gpu(device.ordinal) for device in sgb.assignment().devices)

        def model(ids, pids):
            if not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            rows = len(ids)
            return [spanned] * rows, [os.getpid()] * rows, pids

        return model

    def prepare(ids):
        return ids, [os.getpid()] * len(ids)

    returns = "gpus array<string>, pid long, preparer long"
    scorer = sgb.predict_udf(load, returns, "numpy", prepare=prepare, shared=True, batch_size=8)
    options = {"addresses": ["1", "3"], "task_gpus": 2, "cores": 2, "hook": False}
    with simulated_cluster(4, **options) as cluster:
        rows = [row[0] for row in cluster.spark.range(0, 64, 1, 2).select(scorer("id")).collect()]
        own = sorted(cluster.machine.uuids[1::2])
        assert [row.gpus for row in rows] == [own] * 64 and (tmp_path / "killed").exists()
        (pid,), preparers = {row.pid for row in rows}, {row.preparer for row in rows}
        assert len(preparers) == 2  # the one task at a time has both cores
        assert not any(cluster.machine.opened_by(each) for each in preparers)
    assert gone(pid, *preparers)


def test_a_task_with_a_whole_gpu_prepares_several_small_partitions():
    def prepare(ids):
        return -ids

    with simulated_cluster(1, task_gpus=1) as cluster:

        def tasks_and_rows(**options):
            score = sgb.predict_udf(lambda _: abs, "long", "numpy", batch_size=2, **options)
            scored = cluster.spark.range(0, 600, 1, 12).select(score("id"))
            tasks = scored._jdf.queryExecution().toRdd().getNumPartitions()
            return tasks, [row[0] for row in scored.collect()]

        assert tasks_and_rows(prepare=prepare) == (3, list(range(600)))
        assert tasks_and_rows(prepare=prepare, merge_partitions=False)[0] == 12
        assert tasks_and_rows()[0] == 12
