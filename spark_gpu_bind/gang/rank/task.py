"""One rank's life in its barrier task: bind, receive rows, meet the others, work, report."""

import contextlib
import io
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import BarrierTaskContext, cloudpickle

from spark_gpu_bind import logs, settings
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.binding.select import enter
from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.formats import location
from spark_gpu_bind.data.sources.route import Intake
from spark_gpu_bind.data.store import RowStore, default_budget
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
    intake: Intake
    may_lease: bool

    def run(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rank = BarrierTaskContext.get().partitionId()
        reporter = Reporter(self.endpoint, rank, self.options.timeout)
        budget = self.options.memory_budget or default_budget(self.options.workers)
        device, is_bound = CPU, False
        with (
            reporter.reporting(),
            _stores(self.intake, budget) as stores,
            children.tied_to_this_process(),
        ):
            try:
                if self.options.device == "cuda":
                    device = task_device(self.may_lease)
                    enter(device, settings.load().wait_seconds)
                is_bound = True
                reporter.send(messages.Bound(device.uuid or "CPU"))
                for position, block in self.intake.blocks(batches):
                    reporter.note_activity()
                    _keep(stores, position, block)
                reporter.send(messages.Loaded())
                result = self._perform(rank, device, stores, reporter)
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

    def _perform(
        self, rank: int, device: Device, stores: list[RowStore], reporter: Reporter
    ) -> bytes:
        store, *held_out = stores
        log.debug("Rank %d has %d rows, %d bytes on disk", rank, store.rows, store.spilled_bytes)
        own = asdict(self._describe(rank, device, store))
        own["namespace"] = os.readlink("/proc/self/ns/net")
        own["validation_rows"] = sum(each.rows for each in held_out)
        gathered: list[Any] = reporter.all_gather(own, self.options.workers)
        peers = placement.on_loopback_if_together([Peer(**facts) for facts in gathered])
        if not self.options.share_gpus:
            placement.require_distinct_gpus(peers)
        context = RankContext(
            rank, peers, device, stores, reporter, self.options.timeout, self.intake.even_out
        )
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
        if self.may_lease:  # in local mode
            host = network.loopback_like(host)
        port = network.free_port_with_loopback(host, self.options.network.ports) if rank == 0 else 0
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


@contextlib.contextmanager
def _stores(intake: Intake, budget: int) -> Iterator[list[RowStore]]:
    """One for training, and one for validation if there are such rows."""
    schema, budgets = intake.schema, [budget]
    if intake.with_validation:
        schema, budgets = schema.remove(len(schema) - 1), [budget - budget // 4, budget // 4]
    with contextlib.ExitStack() as held:
        yield [held.enter_context(contextlib.closing(RowStore(schema, each))) for each in budgets]


def _keep(stores: list[RowStore], position: int, block: pa.RecordBatch) -> None:
    if len(stores) == 1:
        return stores[0].add(position, block)
    validates, rows = block.columns[-1], block.select(range(block.num_columns - 1))
    for store, chosen in zip(stores, (pc.invert(validates), validates), strict=True):
        if chosen.true_count:
            store.add(position, rows.filter(chosen) if chosen.false_count else rows)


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
