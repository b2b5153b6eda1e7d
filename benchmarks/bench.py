"""The benchmark's cluster, stopwatch and report."""

import collections
import contextlib
import math
import re
import statistics
import threading
import time
from pathlib import Path

from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.testing import embedded_cluster, faults, simulated_cluster

ARROW_BATCH = "spark.sql.execution.arrow.maxRecordsPerBatch"
COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
SAMPLE_SECONDS = 0.1


class Bench(contextlib.ExitStack):
    def __init__(self, options, folder):
        super().__init__()
        self.options, self.folder, self.on_gpu = options, folder, options.device == "cuda"
        self.medians, self.answers, self.ratios, self.disagreements = {}, {}, {}, []
        self._spark = None

    @contextlib.contextmanager
    def cluster(self, slots, conf=None, **options):
        """All slots share one GPU. The JVMs run with Spark's default flags."""
        defaults = dict.fromkeys(
            ["spark.driver.extraJavaOptions", "spark.executor.extraJavaOptions"]
        )
        options |= {"cores": slots, "task_gpus": 1 / slots, "conf": defaults | (conf or {})}
        if self.on_gpu:
            card = read_inventory().cards[0]
            with embedded_cluster([str(card.index)], memory_mb=2500 * slots, **options) as spark:
                yield spark
        else:
            with simulated_cluster(1, memory_mb=2048, **options) as simulated:
                yield simulated.spark

    @property
    def spark(self):
        """One session for us and the peers, which also get the hook's warm workers."""
        return self._spark or self.start_spark()

    def start_spark(self, conf=None):
        self._spark = self.enter_context(self.cluster(self.options.slots, conf))
        return self._spark

    def stop_spark(self):
        self.close()
        self._spark = None

    @contextlib.contextmanager
    def arrow_batches(self, rows, columnar=False):
        """A peer's settings. Columnar input, on by default, would halve its speed here."""
        settings = {ARROW_BATCH: rows, COLUMNAR_INPUT: columnar}
        for key, value in settings.items():
            self.spark.conf.set(key, value)
        yield
        for key in settings:
            self.spark.conf.unset(key)

    def time(self, name, action, repeats=None):
        if self.options.skip and re.search(self.options.skip, name):
            return None
        seconds = []
        for _ in range(1 + (self.options.repeats if repeats is None else repeats)):
            start = time.perf_counter()
            self.answers[name] = action()
            seconds.append(time.perf_counter() - start)
        self.medians[name] = statistics.median(seconds[1:] or seconds)
        warm = ", ".join(f"{value:.2f}" for value in seconds[1:])
        figures = f"cold {seconds[0]:6.2f} s   median {self.medians[name]:6.2f} s"
        print(f"{name:66} {figures} of {warm or 'that run'}", flush=True)
        return self.answers[name]

    def agree(self, values, tolerance):
        values = {name: value for name, value in values.items() if value is not None}
        if not all(
            math.isclose(v, min(values.values()), rel_tol=tolerance) for v in values.values()
        ):
            self.disagreements.append(f"The results differ: {values}")
            print(self.disagreements[-1], flush=True)

    def compare(self, ours, *peers):
        """Against the fastest of `peers`."""
        timed = [name for name in peers if name in self.medians]
        if timed and ours in self.medians:
            best = min(timed, key=self.medians.get)
            self.ratios[ours, best] = self.medians[best] / self.medians[ours]

    def conclude(self):
        if self.disagreements:
            raise SystemExit("\n".join(self.disagreements))
        print("\nSpeed-ups (above 1 is faster):")
        for (ours, peer), ratio in self.ratios.items():
            print(f"{ratio:6.2f}x  {ours}  vs  {peer}")


@contextlib.contextmanager
def sampling(take_sample):
    done = threading.Event()

    def repeat():
        while not done.wait(SAMPLE_SECONDS):
            take_sample()

    sampler = threading.Thread(target=repeat)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()


def peak_worker_mib(action):
    """The most resident memory that any one worker has while `action` runs."""
    sizes = [0]

    def measure():
        for pid in (pid for pid, role in faults.own_processes().items() if role == "worker"):
            with contextlib.suppress(OSError):
                sizes.append(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) >> 8)

    with sampling(measure):
        action()
    return max(sizes)


def python_mib(without=None):
    """The memory of all Python processes under this one. Pages that they share count once."""
    kibibytes = 0
    for pid in faults.own_processes():
        with contextlib.suppress(OSError):
            is_python = Path(f"/proc/{pid}/exe").resolve().name.startswith("python")
            if is_python and Path(f"/proc/{pid}/comm").read_text().strip() != without:
                words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
                kibibytes += int(words[words.index("Pss:") + 1]) if words else 0
    return kibibytes >> 10


@contextlib.contextmanager
def printing_stages(spark):
    """How long each Spark stage of the block ran."""
    tracker, seen = spark.sparkContext.statusTracker(), collections.defaultdict(list)

    def look():
        for stage in tracker.getActiveStageIds():
            seen[stage].append(time.perf_counter())

    with sampling(look):
        yield
    print("stages:", ", ".join(f"{times[-1] - times[0]:.1f} s" for times in seen.values()))
