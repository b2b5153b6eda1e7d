"""Start a gang in a barrier stage, and watch it until it ends."""

import contextlib
import functools
import pickle
import queue
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa
from pyspark.resource import ResourceProfile
from pyspark.sql import DataFrame, Row, SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.data.sources import delivery
from spark_gpu_bind.driver.jobs import BackgroundJob
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.executor.protocol.header import FRESH_WORKER_TAG, SPARING_TAG, WHOLE_GPUS_TAG
from spark_gpu_bind.gang.channel import Server
from spark_gpu_bind.gang.driver.allocation import Allocation
from spark_gpu_bind.gang.driver.monitor import Monitor
from spark_gpu_bind.gang.driver.rendezvous import Rendezvous
from spark_gpu_bind.gang.driver.spark_errors import explained, found_by_spark
from spark_gpu_bind.gang.options import GangOptions
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.gang.rank.task import RESULTS, Rank
from spark_gpu_bind.spark.version import spark_version

log = logs.logger(__name__)
T = TypeVar("T")
_LAST_WORDS_SECONDS = 1.0


def launch(
    work: Callable[[RankContext], T],
    rows: delivery.Delivery,
    options: GangOptions,
    on_relay: Callable[[bytes], None] = lambda data: None,
    fresh_workers: bool = False,
    spare_small_workers: bool = False,
) -> list[T]:
    """Run `work` on each rank. `on_relay` gets, on the driver, what ranks give `Reporter.relay`.

    With `fresh_workers`, the executor hook gives each rank a worker that has run nothing yet. With
    `spare_small_workers`, it leaves other small workers warm on the ranks' GPUs.
    """
    spark: SparkSession = rows.partitions.sparkSession
    cluster = Cluster(spark)
    whole_gpus = options.device == "cuda" and not options.share_gpus
    needs = options.workers, whole_gpus, options.wait_for_slots
    allocation = Allocation(cluster, *needs) if cluster.allocates_dynamically() else None
    profile = None if allocation else cluster.gang_profile(*needs)
    with contextlib.ExitStack() as running:
        running.callback(rows.release)
        monitor = Monitor(options.timeout, options.progress, on_relay)
        running.callback(monitor.close)
        # In local mode the ranks are on this host, whatever address Spark has chosen.
        hosts = options.network.driver_hosts(None if cluster.in_process else spark)
        server = Server(*hosts, options.network.ports)
        running.callback(server.close)
        rank = Rank(work, options, server.endpoint, rows.intake, cluster.in_process)
        collect = _barrier_stage(rows.partitions, rank, profile, allocation)
        tags = [FRESH_WORKER_TAG] * fresh_workers + [WHOLE_GPUS_TAG] * whole_gpus
        tags += [SPARING_TAG] * spare_small_workers
        log.debug("Starting %d ranks; listening on port %d", options.workers, server.endpoint.port)
        job = BackgroundJob(spark, collect, tags)
        running.callback(job.cancel)
        if allocation:
            running.callback(allocation.end)
        running.callback(server.close)  # first, so that ranks stop before Spark gets to them

        def once_loaded() -> None:
            server.stop_listening()  # until now, Spark might have started the ranks again
            if allocation:
                allocation.release_row_holders()

        results = _supervise(job, server, monitor, Rendezvous(server, options.workers, once_loaded))
    if monitor.joined < options.workers:
        warnings.warn(
            f"Some ranks could not reach the driver at {server.endpoint.host}, port "
            f"{server.endpoint.port}, so their output was not shown. Pass "
            "network=Network(host=..., ports=...) with what executors can reach.",
            stacklevel=3,
        )
    return [pickle.loads(result) for _, result in sorted(results, key=lambda row: row[0])]


def _barrier_stage(
    partitions: DataFrame,
    rank: Rank,
    profile: ResourceProfile | None,
    allocation: Allocation | None,
) -> Callable[[], list[Row]]:
    def run_rank(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return rank.run(batches)

    stage = partitions.mapInArrow
    if allocation:
        return functools.partial(allocation.collect, stage(run_rank, RESULTS, barrier=True))
    if profile is None:
        return stage(run_rank, RESULTS, barrier=True).collect
    if spark_version() >= (4, 0):
        return stage(run_rank, RESULTS, barrier=True, profile=profile).collect
    return stage(run_rank, RESULTS, barrier=True).rdd.withResources(profile).collect


def _supervise(
    job: BackgroundJob[list[Row]], server: Server, monitor: Monitor, rendezvous: Rendezvous
) -> list[Row]:
    ended = None
    while True:
        with contextlib.suppress(queue.Empty):
            for _ in range(server.inbox.qsize() or 1):
                rank, message = server.inbox.get(timeout=0.02)
                monitor.receive(rank, message)
                rendezvous.receive(rank, message)
        rendezvous.answer_if_ready(monitor.joined)
        if rendezvous.has_waiting_ranks:
            monitor.require_all_for_gather()
        if failure := monitor.earliest_failure(settled_only=True):
            raise found_by_spark(job.error) or failure
        if job.wait(0):
            ended = ended or time.monotonic()
            if not monitor.running or time.monotonic() > ended + _LAST_WORDS_SECONDS:
                break
    if job.error is None:
        return job.result or []
    reported = monitor.earliest_failure(settled_only=False)
    raise found_by_spark(job.error) or reported or explained(job.error)
