"""The process that Spark takes for its worker. It never runs user code or CUDA.

It reads each task's header, and lends its socket to a worker that is bound to the task's GPUs.
"""

import contextlib
import faulthandler
import math
import os
import select
import socket
import time
import traceback
from typing import NoReturn

from spark_gpu_bind import logs, processes
from spark_gpu_bind.errors import GpuBindError, GpuFailedError
from spark_gpu_bind.executor import failed_gpus, timeline
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.admission import Admission
from spark_gpu_bind.executor.pool.arrival import Arrival
from spark_gpu_bind.executor.pool.eviction import Evictor
from spark_gpu_bind.executor.pool.registry import Pool, State, WorkerEntry
from spark_gpu_bind.executor.pool.worker import BoundWorker
from spark_gpu_bind.executor.protocol.broadcasts import BroadcastTable
from spark_gpu_bind.executor.protocol.handoff import Handoff, Status, ToWorker
from spark_gpu_bind.executor.protocol.header import TaskHeader, read_header
from spark_gpu_bind.executor.protocol.streams import without_delay
from spark_gpu_bind.executor.sampling import client as sampler
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.links import Link
from spark_gpu_bind.settings import Settings
from spark_gpu_bind.spark.daemon_internals import TaskServer, take_crash_log_of
from spark_gpu_bind.spark.version import spark_version

log = logs.logger(__name__)
ABANDONED_GRACE_SECONDS = 2.0  # for `finally` blocks, after Spark hangs up as LIMIT does
_HANDOFF_ATTEMPTS = 5
_REFUSAL_SECONDS = 1.0  # for the driver to drop a failed card, which would else eat every retry
_SAMPLER_CHECK_SECONDS = 2.0
FRONT_NAME, WORKER_NAME = "python-front", "python-worker"  # as top and ps show them


class Front:
    def __init__(
        self, spark: socket.socket, settings: Settings, stock_worker: TaskServer, daemon: int
    ) -> None:
        self._spark, self._settings, self._stock_worker = spark, settings, stock_worker
        processes.rename(FRONT_NAME)
        self._version = spark_version()
        self._folder = executor_folder()
        self._pool = Pool(self._folder)
        self._evictor = Evictor(self._pool, settings)
        self._admission = Admission(
            self._pool, settings, daemon, self._evictor, self._spawn, self._pause
        )
        self._sampler_check_due = 0.0
        self._broadcasts = BroadcastTable()
        self._lifeline = processes.Lifeline().read_end
        # Spark 4.2 starts a watchdog thread here; a fork would inherit its held lock.
        faulthandler.cancel_dump_traceback_later()

    def serve_task(self) -> int:
        """Returns the exit code that Spark's own worker would."""
        header = read_header(self._receive, self._version)
        self._broadcasts.apply(header)
        if header.resources or self._settings.lease or self._settings.metrics_dir:
            self._keep_sampler_running()
        try:
            return self._run_in_worker(header)
        except GpuFailedError:
            self._pause(_REFUSAL_SECONDS)
            raise

    def _keep_sampler_running(self) -> None:
        if time.monotonic() > self._sampler_check_due:
            self._sampler_check_due = time.monotonic() + _SAMPLER_CHECK_SECONDS
            try:
                sampler.keep_running(self._folder)
            except OSError as error:
                log.warning("The sampler cannot start: %s", error)

    def _run_in_worker(self, header: TaskHeader) -> int:
        for _ in range(_HANDOFF_ATTEMPTS):
            given, entry = self._admission.admit(header)
            log.debug("Task %d goes to worker %s, on %s.", header.task, entry.pid, given)
            with contextlib.closing(given):
                if (code := self._lend(header, given, entry)) is not None:
                    return code
            log.debug("Worker %s ends: it was gone before it took the task.", entry.pid)
            entry.kill()
            self._pool.remove(entry)
        raise GpuBindError(
            f"{_HANDOFF_ATTEMPTS} Python workers in a row died before they took the task. See the "
            "executor's stderr, and check the host's free memory."
        )

    def _receive(self, size: int) -> bytes:
        without_delay(self._spark)
        return self._spark.recv(size)

    def _pause(self, seconds: float) -> None:
        if self._poll(seconds):
            raise EOFError

    def _poll(self, seconds: float, worker: ToWorker | None = None) -> set[int]:
        """Wait for Spark to hang up, or for the worker to speak."""
        poller = select.poll()
        poller.register(self._spark, select.POLLRDHUP)
        if worker:
            poller.register(worker, select.POLLIN)
        return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}

    def _lend(self, header: TaskHeader, given: TaskGpus, entry: WorkerEntry) -> int | None:
        """Run the task in the worker. None if the worker was gone before it began."""
        worker: ToWorker | None = self._pool.connect(entry)
        if worker is None:
            return None
        task = Handoff(header.task, header.stage, self._broadcasts.paths, header.replay)
        start = time.time()
        with worker:
            with contextlib.suppress(EOFError):
                worker.send(task, [self._spark.fileno(), self._lifeline])
            if self._next_status(worker, entry) is not Status.STARTED:
                return None
            outcome = self._next_status(worker, entry)
        if given.gpus and not header.is_head_start:
            uuids = [gpu.uuid for gpu in given.gpus]
            ids = (header.stage, header.partition, header.task, entry.pid)
            times = (round(start, 4), round(time.time(), 4))
            succeeded = outcome in (Status.FINISHED, Status.CUT_SHORT)
            timeline.append(self._folder, timeline.TaskRecord(*ids, uuids, *times, succeeded))
        if outcome is None:
            if given.gpus:  # so that the retry names the card, if that was the cause
                sampler.check_health(self._folder, given.gpus)
            self._exit_with_worker(entry, f"it died during task {header.task}")
        if given.lease and given.exclusive:  # the next holder of the lease must find the GPU free
            processes.wait_until(lambda: not entry.alive, self._settings.wait_seconds)
        return outcome.value

    def _next_status(self, worker: ToWorker, entry: WorkerEntry) -> Status | None:
        """None if the worker died."""
        deadline = math.inf
        while worker.fileno() not in (ready := self._poll(1, worker)):
            failures = (failed_gpus.failure_of(self._folder, gpu) for gpu in self._pool.gpus(entry))
            if any(failure and failure.lost for failure in failures):
                deadline = min(deadline, time.monotonic() + self._settings.wait_seconds)
            if time.monotonic() > deadline:
                self._exit_with_worker(entry, "its GPU is lost, and its task hangs")
            if ready and not worker.is_ready(ABANDONED_GRACE_SECONDS):
                self._exit_with_worker(entry, "Spark abandoned its task, which did not stop")
            if not entry.alive and not worker.is_ready(0):
                return None  # its forked children still hold the connection
        try:
            return worker.receive()
        except EOFError:
            return None

    def _exit_with_worker(self, entry: WorkerEntry, reason: str) -> NoReturn:
        """Spark takes this process for the worker, so it must see this one die too."""
        log.debug("Worker %s ends: %s.", entry.pid, reason)
        self._pool.move(entry, State.LEAVING)
        entry.kill()
        take_crash_log_of(str(entry.pid))
        with contextlib.suppress(OSError):
            self._spark.shutdown(socket.SHUT_RDWR)
        os._exit(1)

    def _spawn(self, arrival: Arrival) -> WorkerEntry:
        header, given, family = arrival
        serving = header.task, header.stage
        self._pool.living()  # which removes the dead
        to_worker, to_front = (Link[WorkerEntry, WorkerEntry](end) for end in socket.socketpair())
        # Forked twice, so that the worker is the daemon's child and outlives this front.
        if (middle := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    os.close(self._lifeline)
                    for resource in (to_worker, self._spark, self._broadcasts, given):
                        resource.close()
                    processes.rename(WORKER_NAME)
                    entry = WorkerEntry.of_this_process(family, State.BUSY, *serving)
                    worker = BoundWorker(self._evictor, entry, given)
                    with to_front:
                        to_front.send(entry)
                    worker.serve(self._stock_worker)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        to_front.close()
        os.waitpid(middle, 0)
        with to_worker, contextlib.suppress(EOFError):
            entry = to_worker.receive()
            self._folder.count("worker_starts")
            return entry
        raise GpuBindError(
            "A Python worker could not be started. See the executor's stderr, and check the "
            "host's process and memory limits."
        )
