"""What one executor can see of its host's GPUs. Runs in a task, and creates no context."""

import os
import socket

from pyspark import TaskContext

from spark_gpu_bind import processes, settings
from spark_gpu_bind.auditing.records import ExecutorReport, GpuReport, Holder, Role, Sighting
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.gpu import is_mps_server
from spark_gpu_bind.devices.inventory import context_holders
from spark_gpu_bind.devices.masks import JVM_MASK, usable_gpus
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.executor import failed_gpus, resident, timeline
from spark_gpu_bind.executor.folder import ExecutorFolder, executor_folder
from spark_gpu_bind.executor.identity import executor_id
from spark_gpu_bind.executor.pool.registry import Pool
from spark_gpu_bind.executor.pool.worker import hook_is_active
from spark_gpu_bind.executor.sampling import client as sampler
from spark_gpu_bind.executor.task_gpus import addresses_of


def _assignments(folder: ExecutorFolder, records: list[timeline.TaskRecord]) -> dict[int, set[str]]:
    given: dict[int, set[str]] = {}
    for record in records:
        if record.end is None:  # bound outside the pool; a reused worker has had several GPUs
            given.setdefault(record.pid, set()).update(record.uuids)
    for entry in (pool := Pool(folder)).living():
        given[entry.pid] = {gpu.uuid for gpu in pool.gpus(entry)}
    return given


def _holder(pid: int, memory: int | None, seen: Sighting, given: dict[int, set[str]]) -> Holder:
    lineage = [] if libcuda.is_loaded_in(pid) is False else list(processes.lineage(pid))
    seen.lineages[pid] = lineage
    worker = next((ancestor for ancestor in lineage if ancestor in given), None)
    role: Role
    if is_mps_server(pid):
        role = "MPS server"
    elif not lineage:
        role = "unknown"
    elif pid == seen.jvm:
        role = "executor JVM"
    elif worker == pid and processes.name(pid) == resident.NAME:
        role = "shared model"
    elif worker:
        role = "worker" if worker == pid else "worker's child"
    else:
        role = "unbound worker" if seen.jvm in lineage else "other"
    return Holder(pid, role, memory, sorted(given[worker]) if worker else None, stray=None)


def _holders(seen: Sighting, given: dict[int, set[str]]) -> dict[str, list[Holder]]:
    """By GPU UUID, where NVML can tell."""
    described = {
        uuid: [_holder(pid, memory, seen, given) for pid, memory in found]
        for uuid, found in context_holders().items()
        if found is not None
    }
    if all(holder.role != "unknown" for found in described.values() for holder in found):
        return described
    # A process that has just ended also looks like one in another pid namespace.
    again = context_holders().items()
    remaining = {uuid: dict(found) for uuid, found in again if found is not None}
    return {
        uuid: [holder for holder in found if holder.pid in remaining[uuid]]
        for uuid, found in described.items()
        if uuid in remaining
    }


def claim_task_gpus() -> str:
    """Note this task's GPUs as the executor's. Returns why that cannot be done, or nothing."""
    options, context = settings.load(), TaskContext.get()
    if context and hook_is_active():  # which has noted them
        executor_folder().note_own_stage(context.stageId())
    elif context and (addresses := addresses_of(context, options)):
        try:
            executor_folder().resolve(addresses, options)
        except GpuBindError as error:
            return str(error)
    return ""


def inspect() -> Sighting:
    error, folder, jvm = claim_task_gpus(), executor_folder(), processes.enclosing_jvm()
    tasks, usage = timeline.read(folder), sampler.usage(folder)
    own = folder.own_stages()
    stages = [used for used in usage.stages if used.stage not in own]
    report = ExecutorReport(
        executor_id(jvm), socket.gethostname(), hook_is_active(), [], tasks, stages
    )
    seen = Sighting(report, processes.pid_space(), jvm, JVM_MASK in os.environ, error)
    try:
        holders = _holders(seen, _assignments(folder, tasks))
        owned = {*folder.claimed_uuids(), *(uuid for task in tasks for uuid in task.uuids)}
        if seen.jvm_masked:
            owned |= {gpu.uuid for gpu in usable_gpus(folder.mask, folder.inventory)}
        seen.lost_cards += map(str, folder.inventory.lost)
        for gpu in folder.inventory.gpus:
            if failure := failed_gpus.failure_of(folder, gpu):
                seen.lost_cards.append(f"{gpu} has failed: {failure.cause}.")
            if not gpu.mig_enabled:
                use = holders.get(gpu.uuid), gpu.memory, usage.samples.get(gpu.uuid, [])
                report.gpus.append(
                    GpuReport(gpu.index, gpu.uuid, gpu.name, gpu.uuid in owned, *use)
                )
    except GpuBindError as failed:
        seen.error = str(failed)
    return seen
