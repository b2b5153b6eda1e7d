"""One rank's life in its barrier task: bind, receive rows, meet the others, work, report."""

import contextlib
import io
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
from pyspark import BarrierTaskContext, cloudpickle

from spark_gpu_bind import logs, settings
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.binding.select import enter
from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.formats import location
from spark_gpu_bind.data.store import RowStore, TwoSplitStore, default_budget
from spark_gpu_bind.devices.gpu import on_wsl
from spark_gpu_bind.errors import (
    DataError,
    DeviceMismatchError,
    GpuBindError,
    GpuFailedError,
    RankError,
)
from spark_gpu_bind.executor.decorator import task_device
from spark_gpu_bind.executor.pool.worker import diagnosis
from spark_gpu_bind.gang import messages, network, placement
from spark_gpu_bind.gang.channel import Endpoint
from spark_gpu_bind.gang.options import GangOptions
from spark_gpu_bind.gang.placement import Peer
from spark_gpu_bind.gang.rank import children, lost_gpu
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.gang.rank.reporter import Reporter

log = logs.logger(__name__)
RESULTS = "rank int, result binary"
MAX_RESULT_BYTES = 1 << 30


class _HostOnlyPickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        # Every tensor pickles one of these, whose own `device` warns that it is deprecated.
        typed_storage = type(value).__name__ == "TypedStorage"
        place = location(value._untyped_storage if typed_storage else value) or ""
        if place.startswith("cuda"):
            raise DeviceMismatchError(
                f"The rank's result holds a {type(value).__name__} on {place}, and the "
                "driver has no GPU. Move it to the host first, with .cpu() or .get()."
            )
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Rank:
    work: Callable[[RankContext], object]
    options: GangOptions
    endpoint: Endpoint
    schema: pa.Schema
    receive: Callable[[Iterator[pa.RecordBatch], int, RowStore], None]
    may_lease: bool
    with_validation: bool

    def run(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rank = BarrierTaskContext.get().partitionId()
        reporter = Reporter(self.endpoint, rank, self.options.timeout)
        budget = self.options.memory_budget
        kind = TwoSplitStore if self.with_validation else RowStore
        store = kind(self.schema, budget or default_budget(self.options.workers))
        device, is_bound = CPU, False
        with (
            reporter.reporting(),
            contextlib.closing(store),
            children.tied_to_this_process(),
        ):
            try:
                if self.options.device == "cuda":
                    device = task_device(self.may_lease)
                    enter(device, settings.load().wait_seconds)
                is_bound = True
                reporter.send(messages.Bound(device.uuid or "CPU"))
                self.receive(_noting(batches, reporter), rank, store)
                result = self._perform(rank, device, store, reporter)
            except BaseException as error:
                failed, findings = _diagnosed(error)
                if self.options.lost_gpu_is_death and (
                    lost := failed or lost_gpu.failure_behind(error, device, is_bound)
                ):
                    reporter.send(messages.Crash(f"its GPU was lost. {lost}"))
                    os._exit(1)
                raise _reported(error, rank, device, reporter, findings) from None
        columns = [pa.array([rank], pa.int32()), pa.array([result], pa.binary())]
        yield pa.record_batch(columns, ["rank", "result"])

    def _perform(self, rank: int, device: Device, store: RowStore, reporter: Reporter) -> bytes:
        held_out = None
        if isinstance(store, TwoSplitStore):
            held_out = store.validation
            store = store.training
        log.debug("Rank %d has %d rows, %d bytes on disk", rank, store.rows, store.spilled_bytes)
        own = asdict(self._describe(rank, device, store))
        own["validation_rows"] = held_out.rows if held_out else 0
        gathered: list[Any] = reporter.all_gather(own, self.options.workers)
        peers = [Peer(**facts) for facts in gathered]
        if not self.options.share_gpus:
            placement.require_distinct_gpus(peers)
        context = RankContext(rank, peers, device, store, reporter, self.options.timeout, held_out)
        pickled = io.BytesIO()
        _HostOnlyPickler(pickled).dump(self.work(context))  # type: ignore[no-untyped-call]
        if pickled.tell() > MAX_RESULT_BYTES:
            raise DataError(
                f"The rank's result takes {pickled.tell() >> 20} MiB, and the limit is "
                f"{MAX_RESULT_BYTES >> 20} MiB. Write it to storage and return the path."
            )
        context.on_success.close()
        return pickled.getvalue()

    def _describe(self, rank: int, device: Device, store: RowStore) -> Peer:
        address = BarrierTaskContext.get().getTaskInfos()[rank].address
        host = network.ip_address(address.rpartition(":")[0] or address)
        port = network.free_port(host, self.options.network.ports) if rank == 0 else 0
        shapes: dict[str, list[int]] = {}
        nested = [
            f.name for f in store.schema if arrays.is_list(f.type) or arrays.is_vector(f.type)
        ]
        for batch in store.batches() if nested else ():
            found = {name: arrays.row_shape(batch[name]) for name in nested if name not in shapes}
            shapes |= {name: list(shape) for name, shape in found.items() if shape is not None}
            if len(shapes) == len(nested):
                break
        return Peer(host, socket.gethostname(), device.uuid, on_wsl(), store.rows, shapes, port)


def _noting(batches: Iterator[pa.RecordBatch], reporter: Reporter) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        reporter.note_activity()
        yield batch


def _diagnosed(error: BaseException) -> tuple[GpuFailedError | None, str]:
    """The failure of the rank's GPU, if any, and what to add to its error."""
    if (hook := diagnosis()) is None:
        return None, ""
    if failed := hook.failed_card(BarrierTaskContext.get().taskAttemptId()):
        return failed, f"\n{failed}"
    return None, hook.of_memory(f"{type(error).__name__}: {error}")


def _reported(
    error: BaseException, rank: int, device: Device, reporter: Reporter, findings: str
) -> BaseException:
    """Tell the driver. Returns the same news as an error, for a driver that cannot be reached."""
    failed = reporter.fail(error, findings)
    who = f"Rank {rank} on {socket.gethostname()} (pid {os.getpid()}, {device.uuid or 'CPU'})"
    if isinstance(error, GpuBindError):
        return error
    return RankError(f"{who} raised {failed.summary}\n{failed.traceback}")
