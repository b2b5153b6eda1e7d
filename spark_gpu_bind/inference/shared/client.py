"""A task's side of a shared model. It opens no context."""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa

from spark_gpu_bind import logs
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.executor.decorator import gpus_to_share
from spark_gpu_bind.executor.model_process import ModelProcess
from spark_gpu_bind.executor.pool.registry import WorkerEntry
from spark_gpu_bind.executor.task_gpus import TaskGpus
from spark_gpu_bind.inference import pipeline
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.parcels import Link, Parcel
from spark_gpu_bind.inference.pipeline import Steps
from spark_gpu_bind.inference.preparation import Prepared
from spark_gpu_bind.inference.recovery import Batch, LoadedModel, Model, Scored
from spark_gpu_bind.inference.shared import NEED_MODEL, Opening
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.spark.job_files import JobFiles

_SERVER = "spark_gpu_bind.inference.shared.server:serve"
_LINKS = 2  # so that one batch is staged while the one before is on the device
_ATTEMPTS = 3  # a process can end as idle just as a task finds it
log = logs.logger(__name__)


def score(
    scorer: UserModel, on_gpu: bool, may_lease: bool, source: Iterator[list[pa.Array]]
) -> Iterator[pa.Array]:
    """As `pipeline.score`, with the model in its own process."""
    if (given := gpus_to_share(may_lease) if on_gpu else TaskGpus()) is None:
        log.info("The task holds an exclusive GPU by itself, so its own worker loads the model.")
        yield from pipeline.score(scorer, on_gpu, may_lease, source)
        return
    device = next((Device(gpu.uuid, given.addresses[0], 0, gpu.name) for gpu in given.gpus), CPU)
    client = _Client(process := ModelProcess(given.gpus, given.addresses, _SERVER))
    with (
        contextlib.closing(given),
        process.in_use(),
        ThreadPoolExecutor(_LINKS) as calls,
        contextlib.closing(client),
    ):
        loading = calls.submit(client.open, scorer, JobFiles.of_this_worker())
        yield from pipeline.flow(scorer, source, lambda _: _steps(scorer, device), loading, calls)


def _steps(scorer: UserModel, device: Device) -> Steps[LoadedModel, Batch[Callable[[], Prepared]]]:
    preparing = scorer.start_preparing()

    def stage(table: pa.Table) -> Callable[[], Prepared]:
        if preparing:
            return functools.partial(preparing.collect, preparing.submit(table))
        parcel = Parcel.of([scorer.columns.stage(NumpyFormat(CPU), table)])
        return lambda: Prepared([parcel], {})

    def call(model: Model, collect: Callable[[], Prepared]) -> Scored | Fault:
        parcels, errors, release = collect()
        outcome: Scored | Fault = model(parcels)
        release()
        return outcome if isinstance(outcome, Fault) else Scored(outcome.results, errors)

    steps = scorer.recovering(device, stage, call, preparing)
    return replace(steps, ahead=steps.ahead + _LINKS - 1)


class _Client:
    def __init__(self, process: ModelProcess) -> None:
        self._process = process
        self._links: list[Link] = []
        self._free: queue.SimpleQueue[tuple[Link, WorkerEntry]] = queue.SimpleQueue()
        self._closed = False

    def open(self, scorer: UserModel, files: JobFiles) -> LoadedModel:
        for _ in range(_LINKS):
            connection = self._connect()
            if (reply := self._ask(*connection, Opening(scorer.key, files))) == NEED_MODEL:
                reply = self._ask(*connection, scorer)
            self._free.put(connection)
        return LoadedModel(self._call, reply)

    def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.cut()

    def _connect(self) -> tuple[Link, WorkerEntry]:
        for _ in range(_ATTEMPTS):
            entry, end = self._process.connect()
            if end:
                link = Link(end, functools.partial(getattr, entry, "alive"))
                with contextlib.suppress(EOFError):
                    link.receive()
                    self._links.append(link)
                    if self._closed:
                        link.cut()
                    return link, entry
        raise self._process.death(entry)

    def _call(self, parcels: list[Parcel]) -> Any:
        connection = self._free.get()
        try:
            return self._ask(*connection, None, *parcels)
        finally:
            self._free.put(connection)

    def _ask(self, link: Link, entry: WorkerEntry, message: object, *parcels: Parcel) -> Any:
        try:
            link.send(message, parcels)
            reply, _ = link.receive()
        except EOFError:
            if self._closed:
                raise
            raise self._process.death(entry) from None
        if isinstance(reply, Exception):
            raise reply
        return reply
