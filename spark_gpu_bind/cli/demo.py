"""Show where tasks land without the hook and with it, then train and score on public data."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pyspark import TaskContext
from pyspark.sql import SparkSession

from spark_gpu_bind.auditing.job import audit
from spark_gpu_bind.binding.assignment import assignment
from spark_gpu_bind.cli.doctor.findings import OK
from spark_gpu_bind.cli.doctor.host import java
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.errors import GpuBindError, NoGpuError
from spark_gpu_bind.testing import SimulatedMachine, embedded_cluster
from spark_gpu_bind.testing.cluster import simulating
from spark_gpu_bind.testing.touch import touch_gpu_in_native_thread
from spark_gpu_bind.xgboost import XGBClassifier, library

SIMULATED_GPUS, MOST_WORKERS, TASKS_PER_GPU = 4, 2, 3


def _has_real_gpus() -> bool:
    try:
        return bool(Resolver.of_this_process().addresses())
    except NoGpuError:
        return False


def _digits() -> pd.DataFrame:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise GpuBindError("The demo's data comes with scikit-learn: pip install it.") from None
    return load_digits(as_frame=True).frame.sample(frac=1, random_state=0)


def _show_placement(spark: SparkSession, resolver: Resolver, hook: bool) -> bool:
    def place(_: object) -> Iterator[tuple[str, str]]:
        context = TaskContext.get()
        assert context
        address = assignment().device.address if hook else context.resources()["gpu"].addresses[0]
        try:
            yield address, touch_gpu_in_native_thread()
        except GpuBindError as error:
            yield address, str(error)

    print(f"\n{'With' if hook else 'Without'} the hook, a library's own thread allocates:")
    tasks = TASKS_PER_GPU * len(resolver.addresses())
    placed = Counter(spark.sparkContext.parallelize([], tasks).mapPartitions(place).collect())
    names = {gpu.uuid[4:]: f"GPU {gpu.index}" for gpu in resolver.inventory.gpus}
    wrong = 0
    for (address, used), count in sorted(placed.items()):
        assigned = resolver.resolve(address)
        right = used[4:] == assigned.uuid[4:]
        wrong += 0 if right else count
        outcome = f"ran on {names[used[4:]]}" if used[4:] in names else f"failed: {used}"
        print(f"  {count:2} tasks given GPU {assigned.index} {outcome}{'' if right else '  WRONG'}")
    print(f"  {wrong} of {tasks} tasks were on the wrong GPU.")
    return not wrong


def _train_and_score(spark: SparkSession, digits: pd.DataFrame, device: str, workers: int) -> bool:
    train, test = digits[:1400], digits[1400:]
    print(
        f"\nTraining on {len(train)} handwritten digits (UCI, by Alpaydin and Kaynak, as shipped "
        f"with scikit-learn): {workers} workers, device={device!r}."
    )
    estimator = XGBClassifier(label="target", workers=workers, device=device, n_estimators=30)
    model = estimator.fit(spark.createDataFrame(train))
    scored = model.transform(spark.createDataFrame(test)).select("prediction", "probability")
    predictions, probabilities = zip(*scored.collect(), strict=True)
    alone = model.get_booster().inplace_predict(test.drop(columns="target").to_numpy())
    gap = np.abs(np.array([vector.toArray() for vector in probabilities]) - alone).max()
    print(f"  Accuracy on {len(test)} held-out digits: {np.mean(predictions == test.target):.3f}")
    print(f"  Largest difference from plain XGBoost's probabilities: {gap:.1e}")
    return bool(gap < 1e-5)


def main(simulate: bool, report: str | None) -> int:
    if (found := java()).level != OK:
        raise GpuBindError(f"{found.message} {found.remedy}")
    digits, real = _digits(), not simulate and _has_real_gpus()
    library.xgboost()
    with contextlib.ExitStack() as running:
        if not real:
            folder = running.enter_context(tempfile.TemporaryDirectory())
            running.enter_context(simulating(SimulatedMachine(folder, SIMULATED_GPUS)))
        resolver = Resolver.of_this_process()
        addresses = resolver.addresses()
        if not real:
            print(f"Using {len(addresses)} SIMULATED GPUs; the arithmetic runs on the CPU.")
        elif len(addresses) > 1:
            print(f"Using {len(addresses)} real GPUs.")
        else:
            print("Using 1 real GPU. With one, no task can stray; --simulate shows four.")
        with embedded_cluster(addresses, hook=False) as spark:
            _show_placement(spark, resolver, hook=False)
        spark = running.enter_context(embedded_cluster(addresses))
        bound = _show_placement(spark, resolver, hook=True)
        workers = 1 if addresses[0].startswith("MIG-") else min(len(addresses), MOST_WORKERS)
        agrees = _train_and_score(spark, digits, "cuda" if real else "cpu", workers)
        findings = audit(spark)
        print(f"\n{findings}")
        print(
            f"The driver (pid {os.getpid()}) started CUDA: {'YES' if libcuda.started() else 'no'}"
        )
        if report:
            findings.save_html(report)
        return 0 if bound and agrees and not libcuda.started() else 1
