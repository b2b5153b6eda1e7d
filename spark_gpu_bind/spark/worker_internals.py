"""What the hook needs from Spark's Python worker."""

import faulthandler
import functools
import importlib
import os
import runpy
import socket
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any

import pyspark.accumulators
import pyspark.daemon
import pyspark.util
from pyspark import Accumulator

from spark_gpu_bind import patches
from spark_gpu_bind.spark.version import spark_version

# Runs one task, given the streams from and to the JVM.
WorkerMain = Callable[[IO[bytes], Any], None]
_accumulators = weakref.WeakValueDictionary[int, Accumulator[object]]()


def replace_main(replacement: WorkerMain) -> WorkerMain:
    """Stand in for the function that the daemon's `worker` calls. Returns that function."""
    stock: WorkerMain | None = getattr(pyspark.daemon, "worker_main", None)
    if stock:
        patches.install("pyspark.daemon.worker_main", pyspark.daemon, replacement)
        return stock
    custom = sys.argv[1] if sys.argv[1:2] and sys.argv[1].startswith("pyspark") else None
    module = importlib.import_module(custom or "pyspark.worker")
    main: WorkerMain = module.main
    patches.install("pyspark.worker.main", module, replacement)
    return main


def run_without_daemon(module: str) -> None:
    """Serve one task as Spark's worker module does, or as `module` does if it is not empty."""
    if module or spark_version() >= (4, 0):
        runpy.run_module(module or "pyspark.worker", run_name="__main__")
        return
    # Run as a script, Spark 3.5's worker would define add_path afresh and skip the binding.
    from pyspark.worker import main

    port, secret = (os.environ[f"PYTHON_WORKER_FACTORY_{name}"] for name in ("PORT", "SECRET"))
    stream, _ = connect_to_jvm(int(port), secret)
    with stream:
        stream.write(os.getpid().to_bytes(4, "big"))
        stream.flush()
        main(stream, stream)


def connect_to_jvm(endpoint: int | str, secret: str | None) -> tuple[IO[bytes], socket.socket]:
    """A stream to a port or a Unix socket of the JVM, and its socket."""
    home = "pyspark.util" if spark_version() >= (4, 0) else "pyspark.java_gateway"
    stream, connection = importlib.import_module(home).local_connect_and_auth(endpoint, secret)
    return stream, connection


def forget_inherited_crash_log() -> None:
    """Without this, a forked worker would write its crash to the front's log."""
    if helper := getattr(pyspark.util, "_faulthandler_helper", None):
        faulthandler.disable()
        helper.__init__()


def broadcast_paths() -> dict[int, str]:
    registry = _broadcast_module()._broadcastRegistry
    return {key: path for key, value in registry.items() if (path := getattr(value, "_path", None))}


def adopt_broadcasts(paths: dict[int, str]) -> None:
    """Make this worker's registry hold exactly these, keeping values that are already loaded."""
    module = _broadcast_module()
    registry = module._broadcastRegistry
    for broadcast in registry.keys() - paths.keys():
        del registry[broadcast]
    for broadcast, path in paths.items():
        registry.setdefault(broadcast, module.Broadcast(path=path))._path = path


def count_in_this_task(accumulator: Accumulator[object]) -> None:
    """A warm model adds to an earlier task's copy of an accumulator, which Spark has forgotten."""
    kept = _accumulators.setdefault(accumulator.aid, accumulator)
    kept._value = accumulator._value
    pyspark.accumulators._accumulatorRegistry.update({accumulator.aid: kept})


@functools.cache
def _broadcast_module() -> ModuleType:
    name = "pyspark.core.broadcast" if spark_version() >= (4, 0) else "pyspark.broadcast"
    return importlib.import_module(name)
