"""The user's function, run as torchrun would run a script: in a process that ends with it."""

import concurrent.futures.thread
import contextlib
import io
import os
import pickle
import sys
import threading
import time
import types
import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pyspark import cloudpickle

from spark_gpu_bind.binding.assignment import assignment
from spark_gpu_bind.gang.rank import host_leader, interfaces, torch_group, trainers, variables
from spark_gpu_bind.gang.rank.checkpoints import CheckpointFolder, RankCheckpoints
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.spark import task_start

T = TypeVar("T")
THREAD_WAIT_SECONDS = 60.0


class Program(Generic[T]):
    def __init__(
        self, function: Callable[[RankContext], T], folder: CheckpointFolder | None
    ) -> None:
        self._function, self._folder, self._run_id = function, folder, uuid.uuid4().hex
        self._pickled = b""

    def __getstate__(self) -> dict[str, object]:
        """Unpickling imports the user's modules, which must wait for the variables and the GPU."""
        pickled = _pickled_with_main(self._function)
        return {"_pickled": pickled, "_folder": self._folder, "_run_id": self._run_id}

    def __call__(self, context: RankContext) -> T | None:
        task_start.forbid_reuse()
        self._export_variables(context)
        host_leader.tell_trainers(context.local_rank, [peer.machine for peer in context.peers])
        context.on_success.callback(torch_group.stop, context.reporter)
        with contextlib.ExitStack() as held:
            if self._folder:
                if context.rank == 0:
                    self._folder.claim(held)
                context.checkpoints = RankCheckpoints(
                    self._folder, context.peers, context.device, context.reporter, context.training
                )
                context.on_success.callback(context.checkpoints.finish)
            return self._call(context)

    def _call(self, context: RankContext) -> T | None:
        context.settle_rows()
        trainers.adapt(context.rank, context.training.passes)
        earlier_threads = set(threading.enumerate())
        result: T | None = None
        try:
            unpickler = pickle.Unpickler(io.BytesIO(self._pickled))
            function, drivers_main = unpickler.load(), unpickler.load()
            for name, value in drivers_main.items():
                vars(sys.modules["__main__"]).setdefault(name, value)
            result = function(context)
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        _let_threads_finish(set(threading.enumerate()) - earlier_threads)
        return result

    def _export_variables(self, context: RankContext) -> None:
        sees_all = context.device.is_gpu and assignment().mode == "select"
        ordinal = context.device.ordinal if sees_all else None
        os.environ.update(
            variables.for_trainers(context.rank, context.peers, ordinal, self._run_id)
        )
        own = context.peers[context.rank]
        os.environ.update(interfaces.variables(own.host))
        if context.rank == 0:
            interfaces.confine_torch_store(own.host, own.port)


def _pickled_with_main(function: object) -> bytes:
    """Two pickles: the function, and the classes and functions of __main__ that it brings.

    A rank gives them their names in its own __main__, where torch.save and pickle look for them.
    """
    named: dict[str, object] = {}

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, value: object) -> Any:
            if (
                isinstance(value, type | types.FunctionType)
                and value.__module__ == "__main__"
                and id(vars(sys.modules["__main__"]).get(value.__name__)) == id(value)
            ):
                named[value.__name__] = value
            return super().reducer_override(value)  # type: ignore[no-untyped-call]

    pickler = Pickler(file := io.BytesIO())  # type: ignore[no-untyped-call]
    for value in (function, named):  # with one memo, so the second only refers to the first
        pickler.dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


def _let_threads_finish(threads: set[threading.Thread]) -> None:
    """As Python does at exit, which Spark's worker skips. One may be saving a checkpoint."""
    if not (awaited := [thread for thread in threads if not thread.daemon]):
        return
    # A pool's idle threads end only when told to.
    threading.Thread(target=concurrent.futures.thread._python_exit, daemon=True).start()
    deadline = time.monotonic() + THREAD_WAIT_SECONDS
    for thread in awaited:
        thread.join(max(deadline - time.monotonic(), 0))
        if thread.is_alive():
            print(
                f"The thread {thread.name!r} still runs {THREAD_WAIT_SECONDS:g} s after the "
                "function returned, and ends with the rank. Join it, or make it a daemon.",
                file=sys.stderr,
            )
