"""Threads that decode batches on the GPU, in the order of their arrival and ahead of the model."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import Arriving, NumpyFormat
from spark_gpu_bind.data.images import codec
from spark_gpu_bind.data.images.staging import Pictures
from spark_gpu_bind.data.protocols import Array
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.errors import GpuBindError, ScoringError

_THREADS = 3  # so that the GPU's engines have work while other batches are checked or resized
_AHEAD_BYTES = 320 << 20
_RECHECK_SECONDS = 0.1  # a batch that is dropped frees its room without a word
_SHARE_A_SECOND, _MOST_SHARE, _BUSY = 0.04, 0.95, 0.95


@dataclass(eq=False)
class _Job:
    pictures: Pictures
    wanted: bool = False
    batch: Future[Array] = field(default_factory=Future)


class Decoder:
    def __init__(self, open_codec: Callable[[], Callable[[Pictures], Array]]) -> None:
        self.share_for_cores = 0.0
        self._changed = threading.Condition()
        self._waiting: weakref.WeakKeyDictionary[_Job, None] = weakref.WeakKeyDictionary()
        self._ahead: weakref.WeakSet[_Job] = weakref.WeakSet()
        for _ in range(_THREADS):
            threading.Thread(
                None, self._work, "spark-gpu-bind-decode", [open_codec], daemon=True
            ).start()

    def start(self, pictures: Pictures) -> _Job:
        with self._changed:
            self._waiting[job := _Job(pictures)] = None
            self._changed.notify()
        return job

    def collect(self, jobs: Sequence[_Job]) -> list[Array]:
        """These go first, and whatever else has been decoded ahead."""
        with self._changed:
            for job in jobs:
                job.wanted = True
            self._ahead.difference_update(jobs)
            self._changed.notify_all()
        futures.wait([job.batch for job in jobs])  # all, since they read their senders' memory
        return [job.batch.result() for job in jobs]

    def _work(self, open_codec: Callable[[], Callable[[Pictures], Array]]) -> None:
        decode = None
        with contextlib.suppress(Exception):  # each batch tries again, and gets the error
            decode = open_codec()  # while the model loads
        while True:
            asked, job, began = time.monotonic(), self._next(), time.monotonic()
            try:
                decode = decode or open_codec()
                job.batch.set_result(decode(job.pictures))
            except Exception as error:
                job.batch.set_exception(_not_a_rows_fault(error))
            self._adjust_share(time.monotonic() - began, began - asked)
            del job

    def _next(self) -> _Job:
        with self._changed:
            while not (job := self._due()):
                self._changed.wait(_RECHECK_SECONDS)
            del self._waiting[job]
            if not job.wanted:
                self._ahead.add(job)
            return job

    def _due(self) -> _Job | None:
        waiting = list(self._waiting)
        has_room = sum(job.pictures.batch_bytes for job in self._ahead) < _AHEAD_BYTES
        due = [job for job in waiting if job.wanted] or (waiting if has_room else [])
        return due[0] if due else None

    def _adjust_share(self, busy: float, idle: float) -> None:
        """It grows while this decoder has no rest, and falls once the cores or the model lag."""
        change = (busy - idle * _BUSY / (1 - _BUSY)) * _SHARE_A_SECOND / _THREADS
        change = max(change, -(busy + idle) * _SHARE_A_SECOND)
        self.share_for_cores = min(max(self.share_for_cores + change, 0), _MOST_SHARE)


@dataclass(frozen=True)
class Decoding(Arriving):
    decoder: Decoder
    jobs: list[_Job]
    target: NumpyFormat

    def finished(self) -> Array:
        try:
            return self.target.adopt(self.decoder.collect(self.jobs))
        finally:
            self.jobs.clear()


_decoders: dict[int, Decoder] = {}
_starting = threading.Lock()
os.register_at_fork(after_in_child=_decoders.clear)


def of(device: Device) -> Decoder:
    """This process's. Raises NoGpuError if a library is missing."""
    with _starting:
        if device.ordinal not in _decoders:
            codec.libraries()
            _decoders[device.ordinal] = Decoder(lambda: codec.Codec(device))
        return _decoders[device.ordinal]


def decoding(parts: Sequence[Pictures | Decoding], target: NumpyFormat) -> Decoding:
    """One batch of all the parts, whose decoding is under way."""
    decoder = of(target.device)
    jobs = (part.jobs if isinstance(part, Decoding) else [decoder.start(part)] for part in parts)
    return Decoding(decoder, [job for some in jobs for job in some], target)


def share_for_cores(device: Device) -> float:
    return known.share_for_cores if (known := _decoders.get(device.ordinal)) else 0


def _not_a_rows_fault(error: Exception) -> Exception:
    """Or `error_col` would blame each file for what is wrong with the decoder."""
    if isinstance(error, GpuBindError) or is_out_of_memory(error):
        return error
    failure = ScoringError(
        f"The GPU's JPEG decoder failed: {error!r:.300}. Check that the images extra matches the "
        "driver's CUDA version, or pass Images(decoder='cpu')."
    )
    failure.__cause__ = error
    return failure
