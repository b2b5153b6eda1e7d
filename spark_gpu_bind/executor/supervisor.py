"""Start Spark's own daemon, with a front in place of each worker that it forks."""

import atexit
import contextlib
import gc
import importlib
import importlib.util
import os
import runpy
import socket
import sys

from spark_gpu_bind import logs, processes, settings
from spark_gpu_bind.binding.select import reveal_inherited_gpus
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.errors import GpuBindError, SettingError
from spark_gpu_bind.executor import in_place
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.front import Front
from spark_gpu_bind.executor.protocol import handoff
from spark_gpu_bind.executor.sampling import metrics
from spark_gpu_bind.spark import daemon_internals, task_start
from spark_gpu_bind.spark.daemon_internals import TaskServer
from spark_gpu_bind.spark.version import KNOWN_VERSIONS, spark_version

log = logs.logger(__name__)
_GRACE_SECONDS = 10.0
_STARTED_IN_DAEMON = (
    "CUDA would start in the Python daemon, and its workers could not use it. Remove the module "
    "that starts it from SPARK_GPU_BIND_PRELOAD or SPARK_GPU_BIND_CHAIN_DAEMON."
)


class _Dispatcher:
    """Replaces pyspark.daemon.worker, which each fork of the daemon calls once for each task."""

    def __init__(self, options: settings.Settings | Exception, stock_worker: TaskServer) -> None:
        self._options, self._stock_worker = options, stock_worker
        self._daemon = os.getpid()
        self._known_spark = spark_version() in KNOWN_VERSIONS
        self._front: Front | None = None

    def __call__(self, spark: socket.socket, authenticated: bool) -> int:
        if not self._known_spark:
            task_start.at_next_task_start(in_place.bind_task_on_unknown_spark)
            return self._stock_worker(spark, authenticated)
        try:
            if self._front is None:
                daemon_internals.restore_signals()
                if not (authenticated or daemon_internals.authenticate(spark)):
                    return 1
                if isinstance(self._options, Exception):
                    raise self._options
                self._front = Front(spark, self._options, self._stock_worker, self._daemon)
            gc.freeze()  # or Spark's collection after each task walks what earlier ones imported
            return self._front.serve_task()
        except (EOFError, ConnectionError):
            return 1
        except (GpuBindError, OSError) as error:
            log.debug("A task is refused: %s", error)
            with contextlib.suppress(OSError, SettingError):
                executor_folder().count("refusals")
            with contextlib.suppress(OSError):
                spark.sendall(handoff.refusal(error))
            return 1


def _tie_descendants_to_this_process() -> None:
    """Spark's daemon signals its group when it exits, but not when it is killed."""
    os.setpgid(0, 0)
    processes.adopt_orphans()
    processes.arm_lifeline(processes.Lifeline().read_end, -os.getpid())
    atexit.register(_await_group)


def _await_group() -> None:
    """Spark has asked them to end, and this process's end will kill them."""
    processes.wait_until(lambda: not processes.others_in_group(), _GRACE_SECONDS, period=0.05)


def _starts_cuda(modules: list[str]) -> bool:
    """Tried in a child: here CUDA would fail quietly, and every worker would inherit that."""
    if (child := os.fork()) == 0:
        try:
            os.dup2(2, 1)  # Spark reads the daemon's port from standard output
            reveal_inherited_gpus()
            for module in modules:
                importlib.import_module(module)
        finally:
            os._exit(libcuda.started())
    return os.waitpid(child, 0)[1] != 0


def _checked_settings() -> settings.Settings:
    options = settings.load()
    if options.metrics_dir:
        metrics.require_writable(options.metrics_dir)
    chained = options.chain_daemon
    modules = list(filter(None, map(str.strip, options.preload.split(","))))
    if modules and _starts_cuda(modules):
        raise SettingError(_STARTED_IN_DAEMON)
    try:
        for module in modules:
            importlib.import_module(module)
        if chained and importlib.util.find_spec(chained) is None:
            raise ImportError(f"No module named {chained!r}")
    except ImportError as error:
        raise SettingError(
            f"A module in SPARK_GPU_BIND_PRELOAD or SPARK_GPU_BIND_CHAIN_DAEMON cannot be "
            f"imported ({error}). Install it on the executors, or correct the setting."
        ) from None
    if chained in ("pyspark.daemon", "spark_gpu_bind.daemon"):
        raise SettingError(f"SPARK_GPU_BIND_CHAIN_DAEMON={chained} already runs. Remove it.")
    return options


def main() -> None:
    in_place.hide_gpus_until_bound()
    options: settings.Settings | Exception
    try:
        options = _checked_settings()
    except SettingError as error:
        options = error  # reported as each task's error, where people look
    if spark_version() not in KNOWN_VERSIONS:
        print("spark_gpu_bind: unknown Spark version; one process per task.", file=sys.stderr)

    def install_dispatcher(stock_worker: TaskServer) -> TaskServer:
        _tie_descendants_to_this_process()
        gc.freeze()  # Spark collects garbage after each task, in the front too
        log.debug("The daemon starts, with %s.", options)
        started = SettingError(_STARTED_IN_DAEMON)
        return _Dispatcher(started if libcuda.started() else options, stock_worker)

    manager = daemon_internals.replace_worker_on_start(install_dispatcher)
    if isinstance(options, settings.Settings) and options.chain_daemon:
        runpy.run_module(options.chain_daemon, run_name="__main__")
    else:
        manager()
