"""Twenty seeded kills of one resumable job, while another program reads its output."""

import contextlib
import json
import os
import random
import signal
import tempfile
import threading

import pyarrow.parquet as pq
import pytest
from clusters.downloads import delta_jars
from harness import eventually, gone, started, thorough

from spark_gpu_bind import processes
from spark_gpu_bind.testing.faults import own_processes

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

KILLS = ["worker"] * 11 + ["executor"] * 4
KILLS += [
    "driver",
    "driver's Python",
    "driver in a commit",
    "driver in a commit",
    "driver after one",
]
JOB = """
import json, os, time
import numpy as np
import spark_gpu_bind as sgb
from spark_gpu_bind.testing import simulated_cluster

folder, start, jars = os.environ["FOLDER"], int(os.environ["START"]), os.environ["JARS"]

def model(ids):
    if not os.path.exists(f"{folder}/hurry"):
        time.sleep(0.2)
    answers = np.random.default_rng().integers(0, 1 << 60, len(ids))
    with open(f"{folder}/answers/{os.getpid()}", "a") as notes:
        notes.write("".join(f"{n} {y}\\n" for n, y in zip(ids, answers)))
    return answers

conf = {"spark.sql.execution.arrow.maxRecordsPerBatch": 20, "spark.task.maxFailures": 20}
if jars:
    conf |= {f"spark.{side}.extraClassPath": jars for side in ("driver", "executor")}
    conf["spark.sql.extensions"] = "io.delta.sql.DeltaSparkSessionExtension"
    conf["spark.sql.catalog.spark_catalog"] = "org.apache.spark.sql.delta.catalog.DeltaCatalog"
    conf["spark.databricks.delta.snapshotPartitions"] = 2
with simulated_cluster(1, executors=2, conf=conf) as cluster:
    score = sgb.predict_udf(lambda device: model, "long", "numpy", batch_size=20)
    rows = cluster.spark.range(0, 150_000 + start * 1000, 1, 20 + start)
    format = "delta" if jars else "parquet"
    summary = sgb.write_resumable(
        rows, lambda todo: todo.withColumn("y", score("id")), f"{folder}/out",
        key="id", commit_seconds=0.3, format=format,
    )
    stored = cluster.spark.read.format(format).load(f"{folder}/out").collect()
    print(json.dumps([summary.written + summary.skipped, stored]))
"""


class Reader(threading.Thread):
    """It opens the folder over and over, without Spark."""

    def __init__(self, folder):
        super().__init__(daemon=True)
        self.folder, self.seen, self.reads, self.faults = folder, {}, 0, []
        self.ended = threading.Event()

    def run(self):
        while not self.ended.wait(0.1):
            try:
                self.read()
            except Exception as error:
                self.faults.append(error)

    def read(self):
        pairs = []
        for file in self.folder.glob("*.parquet"):
            pairs += zip(*pq.ParquetFile(file).read().to_pydict().values(), strict=True)
        assert len(dict(pairs)) == len(pairs), "a key is repeated"
        assert self.seen.items() <= dict(pairs).items(), "a row changed or went"
        self.seen, self.reads = dict(pairs), self.reads + 1


class Job:
    def __init__(self, folder, jars):
        self.folder, self.jars, self.starts = folder, jars, 0
        self.running, self.left = contextlib.ExitStack(), []

    def start(self):
        self.starts += 1
        scratch = self.running.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        given = {"FOLDER": str(self.folder), "START": str(self.starts), "JARS": self.jars}
        self.python = self.running.enter_context(started(JOB, TMPDIR=scratch, **given))

    def pids(self, role):
        found = [pid for pid, each in own_processes().items() if each == role]
        return sorted(pid for pid in found if self.python.pid in processes.lineage(pid))

    def jvm(self):
        """A child that it is about to start has the same command line."""
        found = [p for p in self.pids("other") if "pyspark-shell" in processes.command_line(p)]
        return min(found, key=lambda pid: len(list(processes.lineage(pid))))

    def sizes(self, pattern):
        sizes = {}
        for file in self.folder.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                sizes[file] = file.stat().st_size
        return sizes

    def await_rows(self):
        """Until tasks have kept more rows."""
        pattern = "out/_spark_gpu_bind/*/*.piece"
        for _ in range(2):  # the first piece may have been on its way at the last kill
            before = self.sizes(pattern).items()
            changed = lambda: self.sizes(pattern).items() - before  # noqa: B023, E731
            assert eventually(lambda: self.python.poll() is not None or changed(), 400)  # noqa: B023
            assert self.python.poll() is None

    def freeze_in_a_commit(self, after):
        """Before the new file gets its name, or after that with its pieces left."""
        jvm, draft = self.jvm(), "out/_spark_gpu_bind/*/????????-*.draft"

        def is_there(before):
            if after or self.jars:
                changed = self.sizes("out/*.parquet") != before
                return changed and self.sizes("out/_spark_gpu_bind/*/*.piece")
            return self.sizes(draft)

        while self.python.poll() is None:
            before = self.sizes("out/*.parquet")
            while self.python.poll() is None and not is_there(before):
                pass
            os.kill(jvm, signal.SIGSTOP)
            if is_there(before):
                return
            os.kill(jvm, signal.SIGCONT)
        pytest.fail("the job ended")

    def kill(self, what, chance):
        if what in ("worker", "executor"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(eventually(lambda: self.pids(what))), signal.SIGKILL)
            return
        if what.endswith(("commit", "one")):
            self.freeze_in_a_commit(after=what.endswith("one"))
        everyone = [p for p in own_processes() if self.python.pid in processes.lineage(p)]
        if what != "driver's Python":
            os.kill(self.jvm(), signal.SIGKILL)
        self.python.kill()
        self.python.wait()
        self.left += everyone  # executors go on for a moment, beside the next driver
        self.start()


@pytest.mark.parametrize(("seed", "delta"), [(0, False), thorough(1, False), thorough(2, True)])
def test_every_key_is_there_once_and_a_reader_never_sees_a_repeat(tmp_path, seed, delta):
    chance, reader = random.Random(seed), Reader(tmp_path / "out")
    (tmp_path / "answers").mkdir()
    job = Job(tmp_path, ":".join(map(str, delta_jars())) if delta else "")
    with job.running:
        job.running.callback(reader.ended.set)
        if not delta:  # each version of a table has the rows of the one before
            reader.start()
        job.start()
        for what in chance.sample(KILLS, 20):
            job.await_rows()
            job.kill(what, chance)
        (tmp_path / "hurry").touch()
        total, stored = json.loads(job.python.stdout.read().splitlines()[-1])

    assert total == 156_000 and sorted(n for n, _ in stored) == list(range(total))
    answers = {line for file in tmp_path.glob("answers/*") for line in file.read_text().split("\n")}
    assert all(f"{n} {y}" in answers for n, y in stored)
    assert len(answers) < total * 1.1, "the kills lost more than their last moments"
    assert reader.faults == [] and reader.seen.items() <= dict(stored).items()
    files = list(tmp_path.glob("out/*.parquet"))
    assert delta or (reader.reads > 20 and len(files) <= 12 * job.starts)
    assert gone(*job.left)
