"""A real Spark cluster inside this process's JVM, on loopback."""

import contextlib
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyspark
from pyspark.sql import SparkSession

from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.devices.masks import HIDDEN_MASK, MASK, is_guarded
from spark_gpu_bind.driver.configure import configure
from spark_gpu_bind.driver.guard import guard_driver
from spark_gpu_bind.driver.session_settings import is_in_process
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.spark import driver_internals
from spark_gpu_bind.spark.java import without_java_trace
from spark_gpu_bind.testing.machine import SimulatedMachine

# Short-lived JVMs start faster without the optimising compiler.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xshare:auto"


@dataclass(frozen=True)
class SimulatedCluster:
    """A running test cluster.

    Attributes:
        spark: Its session.
        machine: Its simulated host, which knows who opened which GPU.
    """

    spark: SparkSession
    machine: SimulatedMachine


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Apply changes (None removes), and afterwards restore the environment and the guard."""
    before, guarded = dict(os.environ), is_guarded()
    enforcement.release()
    try:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        yield
    finally:
        enforcement.release()
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        if guarded:
            guard_driver()


@contextlib.contextmanager
def simulating(machine: SimulatedMachine, mask: str | None = None) -> Iterator[None]:
    """This process and those that it starts see the machine's GPUs."""
    with _environment({**machine.environment(), MASK: mask, HIDDEN_MASK: None}):
        machine.load_here()
        yield


def scratch_spark_home(folder: Path) -> Path:
    """Spark's workers write into their home, which may be read-only or shared."""
    real = Path(os.environ.get("SPARK_HOME") or Path(pyspark.__file__).parent)
    home = folder / "spark-home"
    home.mkdir()
    for part in ("bin", "jars"):
        (home / part).symlink_to(real / part)
    # Each daemon would compile PySpark's archive afresh, so a folder takes the archive's name.
    unpacked = home / "python/lib/pyspark.zip"
    unpacked.mkdir(parents=True)
    (unpacked / "pyspark").symlink_to(Path(pyspark.__file__).parent)
    for archive in (real / "python/lib").glob("py4j*"):
        unpacked.with_name(archive.name).symlink_to(archive)
    if (package := real / "python/pyspark").exists():
        (home / "python/pyspark").symlink_to(package)
    (home / "RELEASE").touch()
    return home


def discovery_script(folder: Path, addresses: Sequence[str], resource: str = "gpu") -> Path:
    script = folder / f"discover-{resource}"
    report = json.dumps({"name": resource, "addresses": list(addresses)})
    script.write_text(f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(report)}\n")
    script.chmod(0o700)
    return script


@contextlib.contextmanager
def embedded_cluster(
    addresses: Sequence[str],
    *,
    executors: int = 1,
    cores: int | None = None,
    executor_gpus: int | None = None,
    task_gpus: float = 1,
    memory_mb: int = 1024,
    hook: bool = True,
    guard: bool = True,
    jvm: bool | None = None,
    master: str | None = None,
    conf: Mapping[str, object] | None = None,
) -> Iterator[SparkSession]:
    """Run Spark on loopback, on this host's GPUs, for the length of a `with` block.

    The cluster starts a JVM of its own, and ends it afterwards.

    Args:
        addresses: The GPU addresses that each worker's discovery script prints.
        executors: The number of workers. All of them discover the same addresses.
        cores: Each executor's cores. By default, enough for its tasks to use every GPU.
        executor_gpus: Each executor's GPU amount. By default, all the addresses.
        task_gpus: Each task's GPU amount, which may be a fraction.
        memory_mb: Each executor's heap.
        hook: Build the session with `configure`. False gives stock Spark.
        guard: Guard this process, as the driver, until the block ends.
        jvm: Whether to mask the executors' JVMs too, as for `configure`.
        master: Another master, such as "local[4]", in place of a local cluster.
        conf: Further Spark settings. A value of None removes one of the cluster's own.

    Yields:
        The session.

    Raises:
        GpuBindError: This process already has a Spark JVM, or Spark did not start.
    """
    if driver_internals.jvm_is_running():
        raise GpuBindError(
            "This process already has a Spark JVM, whose environment cannot be changed. Start "
            "this cluster before any other session, or in a process of its own."
        )
    executor_gpus = executor_gpus or len(addresses)
    cores = cores or max(round(executor_gpus / task_gpus), 1)
    master = master or f"local-cluster[{executors},{cores},{memory_mb}]"
    with tempfile.TemporaryDirectory(prefix="spark-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        options: dict[str, object] = {
            "spark.master": master,
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.master.rest.enabled": "false",
            "spark.log.level": "ERROR",
            # A barrier stage that comes before the executors would wait 15 s to look again.
            "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
            "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": 600,
            "spark.local.dir": scratch,
            "spark.sql.warehouse.dir": str(folder / "warehouse"),
            "spark.sql.shuffle.partitions": cores * executors,
            "spark.executor.memory": f"{memory_mb}m",
            "spark.driver.extraJavaOptions": QUICK_JVM,
            "spark.executor.extraJavaOptions": QUICK_JVM,
        }
        if not is_in_process(master):
            options["spark.executor.cores"] = cores
            if addresses:
                script = discovery_script(folder, addresses)
                options |= {
                    "spark.worker.resource.gpu.discoveryScript": script,
                    "spark.worker.resource.gpu.amount": len(addresses),
                    "spark.executor.resource.gpu.amount": executor_gpus,
                    "spark.task.resource.gpu.amount": task_gpus,
                }
        builder = SparkSession.builder
        for key, value in {**options, **(conf or {})}.items():
            if value is not None:
                text = str(value).lower() if isinstance(value, bool) else str(value)
                builder = builder.config(key, text)
        variables = {
            "SPARK_HOME": str(scratch_spark_home(folder)),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_SCALA_VERSION": "2.12" if pyspark.__version__.startswith("3.") else "2.13",
            "PYSPARK_PYTHON": sys.executable,
        }
        with _environment(variables), contextlib.ExitStack() as running:
            running.callback(driver_internals.stop_jvm)
            if guard:
                guard_driver()
            spark = _start(configure(builder, guard=False, jvm=jvm) if hook else builder)
            running.callback(spark.stop)
            try:
                yield spark
            except BaseException as error:
                driver_internals.detach_from_jvm(error)
                raise


def _start(builder: SparkSession.Builder) -> SparkSession:
    try:
        return builder.getOrCreate()
    except GpuBindError:
        raise
    except Exception as error:
        driver_internals.detach_from_jvm(error)
        raise GpuBindError(
            f"The cluster did not start: {without_java_trace(error)}\nCheck the cluster's options "
            "and `conf`. The JVM's own output is on standard error."
        ) from error


@contextlib.contextmanager
def simulated_cluster(
    gpus: int = 4,
    *,
    exclusive: bool = False,
    mask: str | None = None,
    addresses: Sequence[str] | None = None,
    machine: SimulatedMachine | None = None,
    **options: Any,
) -> Iterator[SimulatedCluster]:
    """Run real Spark over simulated GPUs, with the hook and the guard on, for a `with` block.

    Args:
        gpus: The number of simulated GPUs.
        exclusive: Put them in exclusive-process mode.
        mask: The CUDA_VISIBLE_DEVICES that executors inherit.
        addresses: What discovery prints. By default, every GPU's index.
        machine: A machine of your own, in place of `gpus` and `exclusive`.
        **options: Passed to `embedded_cluster`.

    Yields:
        The cluster, with its session and its machine.

    Raises:
        GpuBindError: There is no C compiler, this process already has a Spark JVM, or Spark did
            not start.
    """
    with tempfile.TemporaryDirectory(prefix="gpus-", ignore_cleanup_errors=True) as folder:
        machine = machine or SimulatedMachine(folder, gpus, exclusive=exclusive)
        if addresses is None:
            addresses = [str(index) for index in range(len(machine.uuids))]
        with simulating(machine, mask), embedded_cluster(addresses, **options) as spark:
            yield SimulatedCluster(spark, machine)
