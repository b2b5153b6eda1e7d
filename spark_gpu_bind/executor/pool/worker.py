"""A worker that is bound to one set of GPUs for life, and serves any front's tasks on them."""

import contextlib
import functools
import io
import os
import socket
import time
from typing import IO, NamedTuple

import pyspark

from spark_gpu_bind import links, logs, processes
from spark_gpu_bind.binding import assignment, cache, memory_share
from spark_gpu_bind.binding.assignment import Assignment
from spark_gpu_bind.binding.isolate import isolate, pin_near
from spark_gpu_bind.binding.mask import enforcement
from spark_gpu_bind.binding.select import reveal_inherited_gpus, select
from spark_gpu_bind.devices import contexts, libcuda
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.executor.pool.diagnosis import Diagnosis
from spark_gpu_bind.executor.pool.eviction import Evictor
from spark_gpu_bind.executor.pool.garbage import Collector
from spark_gpu_bind.executor.pool.registry import State, WorkerEntry
from spark_gpu_bind.executor.protocol.handoff import Handoff, Status, ToFront, refusal
from spark_gpu_bind.executor.protocol.streams import ExplainingWriter, Replay
from spark_gpu_bind.executor.sampling import client as sampler
from spark_gpu_bind.executor.task_gpus import TaskGpus, show_addresses
from spark_gpu_bind.settings import Settings
from spark_gpu_bind.spark import daemon_internals, task_start, worker_internals
from spark_gpu_bind.spark.daemon_internals import TaskServer

log = logs.logger(__name__)
_CLAIM_SECONDS = 5.0  # a front that claims a worker connects at once, unless it was killed
_RECHECK_SECONDS = 0.5  # idle for longer, a context is checked again: a thread may have broken it
_bound_to: TaskGpus | None = None
_diagnosis: Diagnosis | None = None


def hook_is_active() -> bool:
    return _bound_to is not None


def gpus_from_hook() -> TaskGpus | None:
    return _bound_to


def diagnosis() -> Diagnosis | None:
    """For code that reports its errors by another way than Spark's. None without a front."""
    return _diagnosis


def end_idle_neighbours() -> None:
    """End the idle workers and idle residents on this worker's GPUs, if it has a front."""
    if _diagnosis:
        evictor, gpus = _diagnosis.evictor, _diagnosis.given.gpus
        evictor.clear(gpus, sampler.memory(evictor.pool.folder, gpus).values())


def bind(given: TaskGpus, settings: Settings) -> Assignment:
    global _bound_to
    if not given.gpus and not settings.hide_from_cpu_tasks:
        reveal_inherited_gpus()
        bound = Assignment(())
    elif given.gpus and settings.mode == "select" and not given.guest:
        if settings.numa:
            pin_near(given.gpus)
        reveal_inherited_gpus()
        bound = select(given.gpus, given.addresses, settings)
    else:
        bound = isolate(given.gpus, given.addresses, settings)
    if given.limit:
        memory_share.limit(given.gpus[0], bound.device.ordinal, given.limit)
    assignment.publish(bound)
    _bound_to = given
    return bound


class _Task(NamedTuple):
    handoff: Handoff
    front: ToFront
    spark: socket.socket
    lifeline: int


class BoundWorker:
    def __init__(self, evictor: Evictor, entry: WorkerEntry, given: TaskGpus) -> None:
        global _diagnosis
        self._pool, self._settings = evictor.pool, evictor.settings
        self._entry, self._given = entry, given
        self._diagnosis = _diagnosis = Diagnosis(evictor, given)
        self._listener = evictor.pool.listen(entry)
        self._exclusive = given.exclusive
        self._bound = Assignment(())
        self._task_started = False
        self._failure: Exception | None = None
        self._spark_main: worker_internals.WorkerMain
        self._current: _Task

    def serve(self, stock_worker: TaskServer) -> None:
        worker_internals.forget_inherited_crash_log()
        try:
            self._bound = bind(self._given, self._settings)
            self._spark_main = worker_internals.replace_main(self._main)
        except Exception as error:
            self._failure = error
        try:
            self._serve_fronts(stock_worker)
        finally:
            self._pool.move(self._entry, State.LEAVING)
            cache.of_process.close_resources()

    def _serve_fronts(self, stock_worker: TaskServer) -> None:
        garbage, idle_since = Collector(), time.monotonic()
        while front := self._await_front():
            with front:
                try:
                    handoff, (spark, lifeline) = front.receive_with_descriptors()
                except EOFError:
                    log.debug("Worker %s ends: a front retired it.", self._entry.pid)
                    break
                stale = time.monotonic() - idle_since > _RECHECK_SECONDS
                if stale and (reason := contexts.why_unusable()):  # the front finds another worker
                    log.debug("Worker %s ends: %s.", self._entry.pid, reason)
                    break
                self._run(
                    _Task(handoff, front, socket.socket(fileno=spark), lifeline), stock_worker
                )
            if self._entry.state is not State.IDLE:
                break
            idle_since = time.monotonic()
            garbage.after_task()
        else:
            log.debug("Worker %s ends: it was idle for too long.", self._entry.pid)

    def _await_front(self) -> ToFront | None:
        front: ToFront | None = links.accept(self._listener, self._settings.idle_seconds)
        is_idle = self._entry.state is State.IDLE
        if front or (is_idle and self._pool.move(self._entry, State.LEAVING)):
            return front
        return links.accept(self._listener, _CLAIM_SECONDS)

    def _run(self, task: _Task, stock_worker: TaskServer) -> None:
        self._current = task
        number, stage = task.handoff.task, task.handoff.stage  # the front has claimed it for them
        self._entry = self._entry._replace(state=State.BUSY, task=number, stage=stage)
        processes.arm_lifeline(task.lifeline, os.getpid())
        task.front.send(Status.STARTED)
        with task.spark as spark:
            spark.setblocking(True)  # whatever default timeout an earlier task has set
            if self._failure:
                self._pool.folder.count("refusals")
                self._finish(succeeded=False, healthy=False)
                spark.sendall(refusal(self._failure))
            else:
                stock_worker(spark, True)

    def _main(self, _unread_only: IO[bytes], output: IO[bytes]) -> None:
        task, spark = self._current.handoff, self._current.spark
        size = int(os.environ.get("SPARK_BUFFER_SIZE", io.DEFAULT_BUFFER_SIZE * 8))
        succeeded = healthy = self._task_started = False
        try:
            worker_internals.adopt_broadcasts(task.broadcasts)
            task_start.at_next_task_start(self._start_task)
            source = io.BufferedReader(Replay(task.replay, spark), size)
            explain = functools.partial(self._diagnosis.of_error, task.task)
            self._spark_main(
                source, ExplainingWriter(output, explain) if self._given.gpus else output
            )
            succeeded = healthy = True
        except SystemExit:
            # Spark also drops the connection of a task that merely left input unread. Its worker
            # clears the context only on success, and then ours can stay warm.
            healthy = self._task_started and pyspark.TaskContext.get() is None
            raise
        except GpuBindError as error:
            output.write(refusal(error))
        finally:
            # Before Spark's last flush frees the slot, so that the next task finds this worker.
            self._finish(succeeded, healthy)

    def _start_task(self, context: pyspark.TaskContext) -> None:
        self._task_started = True
        show_addresses(context, self._settings, self._bound)
        had_a_choice = len(self._bound.devices) > 1 or self._bound.mode == "select"
        if had_a_choice and libcuda.current_ordinal() not in (None, self._bound.device.ordinal):
            libcuda.make_current(self._bound.device.ordinal)

    def _reason_to_end(self, healthy: bool) -> str | None:
        if not healthy:
            return "its task failed"
        if not daemon_internals.workers_are_reused():
            return "spark.python.worker.reuse is off"
        if task_start.reuse_is_forbidden():
            return "its task asked for that"
        if enforcement.has_hidden_gpus():
            return "its task hid one of its GPUs, which CUDA may remember"
        if self._given.lease and self._exclusive:
            return "its context would keep a leased, exclusive GPU from other programs"
        return None if contexts.is_idle_and_working() else contexts.why_unusable()

    def _finish(self, succeeded: bool, healthy: bool) -> None:
        task = self._current
        if reason := self._reason_to_end(healthy):
            log.debug("Worker %s ends: %s.", self._entry.pid, reason)
        processes.disarm_lifeline(task.lifeline)
        os.close(task.lifeline)
        moved = self._pool.move(self._entry, State.LEAVING if reason else State.IDLE)
        self._entry = moved or self._entry._replace(state=State.LEAVING)
        with contextlib.suppress(EOFError):
            task.front.send(
                Status.FINISHED if succeeded else Status.CUT_SHORT if healthy else Status.FAILED
            )
