"""`on_gpu`: binding from inside the job, for clusters whose configuration is locked."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Generator
from typing import TypeVar, cast

from pyspark import TaskContext

from spark_gpu_bind import settings
from spark_gpu_bind.binding import assignment
from spark_gpu_bind.binding.assignment import Assignment, Device
from spark_gpu_bind.binding.mask.writes import TaskInReusedWorker
from spark_gpu_bind.binding.select import reveal_inherited_gpus, select
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.errors import DeviceMismatchError, NotBoundError
from spark_gpu_bind.executor.in_place import gpus_for
from spark_gpu_bind.executor.pool.worker import gpus_from_hook, hook_is_active
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.spark import task_start

F = TypeVar("F", bound=Callable[..., object])
_binding = threading.Lock()
_given = TaskGpus()


def _select_for(context: TaskContext, may_lease: bool) -> Assignment:
    global _given
    task, options = context.taskAttemptId(), settings.load()

    def still_running() -> bool:
        running = TaskContext.get()
        return running is not None and running.taskAttemptId() == task

    _given.close()
    _given = gpus_for(context, options, may_lease or options.lease)
    if not _given.gpus:
        return Assignment((), "select")
    if _given.exclusive or _given.lease:
        # Its context or lease would keep the GPU from the next task, in whatever worker.
        task_start.forbid_reuse()
    scope = TaskInReusedWorker(still_running, task_start.forbid_reuse)
    if not _given.masked_by_platform:
        reveal_inherited_gpus()
    bound = select(_given.gpus, _given.addresses, options, scope)
    assignment.publish(bound, still_running)
    return bound


def task_device(may_lease: bool = False) -> Device:
    """The task's first GPU: as the hook bound it, or else bound now in select mode."""
    if (bound := assignment.current()) is None:
        if (context := TaskContext.get()) is None:
            raise NotBoundError(
                "This function needs a task's GPU, and was called outside a Spark task. Pass it "
                "to mapPartitions or a UDF; outside Spark, call spark_gpu_bind.bind_process()."
            )
        with _binding:
            bound = assignment.current() or _select_for(context, may_lease)
    device = bound.device
    if bound.mode == "select":
        ordinal = libcuda.current_ordinal()
        if all(ordinal != assigned.ordinal for assigned in bound.devices):
            if ordinal is not None and hook_is_active():
                raise DeviceMismatchError(
                    f"A thread of worker {os.getpid()} is on cuda:{ordinal}, but the task owns "
                    f"{device} ({device.uuid}). Remove the call that sets another device."
                )
            libcuda.make_current(device.ordinal)
    return device


def gpus_to_share(may_lease: bool) -> TaskGpus | None:
    """The task's GPUs, for their resident. Opens no context. Close the result.

    None if the task holds an exclusive GPU by itself, so that no other process can use it.
    """
    if given := gpus_from_hook():
        given = TaskGpus(given.gpus, given.addresses, guest=given.guest)  # the lease is the front's
    elif assignment.current() or (context := TaskContext.get()) is None:
        task_device()
        given = TaskGpus(_given.gpus, _given.addresses)
    else:
        options = settings.load()
        given = gpus_for(context, options, may_lease or options.lease)
    if given.gpus and (given.guest or not given.exclusive):
        return given
    given.close()
    return None  # where there is no GPU at all, `task_device` then says so


def on_gpu(function: F) -> F:
    """Make a function or a generator run on the GPU of the Spark task that calls it.

    Without the hook, the first call in a task makes the task's GPU current, for the calling thread,
    the Python threads that it gives work, and its children. Threads that native libraries start are
    not bound, nor is code that runs while the task is unpickled. Under the hook, it only verifies.

    Args:
        function: What you would pass to `mapPartitions`, `mapInPandas`, `udf` and the like.

    Returns:
        A function with the same signature.

    Raises:
        NotBoundError: When called outside a task.
        NoGpuError: When called in a task that has no GPU.
        AddressError: When the task's address names no GPU, or could name two.
        GpuBusyError: When another process holds the task's exclusive-process GPU.
        DeviceMismatchError: When earlier code has put the worker on another GPU.
    """

    def call(*arguments: object, **options: object) -> object:
        task_device()
        return function(*arguments, **options)

    def generate(*arguments: object, **options: object) -> Generator[object, object, object]:
        generator = call(*arguments, **options)
        assert isinstance(generator, Generator)
        return (yield from generator)

    bound = generate if inspect.isgeneratorfunction(function) else call
    functools.update_wrapper(bound, function)
    # Spark tells kinds of UDF apart by signature, and does not follow __wrapped__.
    vars(bound)["__signature__"] = inspect.signature(function)
    return cast(F, bound)
