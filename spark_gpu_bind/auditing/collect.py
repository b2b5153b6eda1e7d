"""What one executor can see of its host's GPUs. Runs in a task, and creates no context."""

import contextlib
import os
import socket
from dataclasses import asdict

from pyspark import TaskContext

from spark_gpu_bind import processes, settings
from spark_gpu_bind.auditing.records import Identity, Role, SeenGpu, SeenHolder, Sighting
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
from spark_gpu_bind.executor.task_start import addresses_of


def _assignments(folder: ExecutorFolder, records: list[timeline.TaskRecord]) -> dict[int, set[str]]:
    given: dict[int, set[str]] = {}
    for record in records:
        if record.end is None:  # bound outside the pool; a reused worker has had several GPUs
            given.setdefault(record.pid, set()).update(record.uuids)
    with contextlib.closing(Pool(folder)) as pool:
        for entry in pool.living():
            given[int(entry.pid)] = {gpu.uuid for gpu in pool.gpus(entry)}
    return given


def _holder(pid: int, memory: int | None, jvm: int, given: dict[int, set[str]]) -> SeenHolder:
    lineage = [] if libcuda.is_loaded_in(pid) is False else list(processes.lineage(pid))
    worker = next((ancestor for ancestor in lineage if ancestor in given), None)
    role: Role
    if is_mps_server(pid):
        role = "MPS server"
    elif not lineage:
        role = "unknown"
    elif pid == jvm:
        role = "executor JVM"
    elif worker == pid and processes.name(pid) == resident.NAME:
        role = "shared model"
    elif worker:
        role = "worker" if worker == pid else "worker's child"
    else:
        role = "unbound worker" if jvm in lineage else "other"
    assigned = sorted(given[worker]) if worker else None
    return SeenHolder(pid=pid, memory=memory, role=role, assigned=assigned, lineage=lineage)


def _holders(jvm: int, given: dict[int, set[str]]) -> dict[str, list[SeenHolder]]:
    """By GPU UUID, where NVML can tell."""
    described = {
        uuid: [_holder(pid, memory, jvm, given) for pid, memory in found]
        for uuid, found in context_holders().items()
        if found is not None
    }
    if all(holder["role"] != "unknown" for found in described.values() for holder in found):
        return described
    # A process that has just ended also looks like one in another pid namespace.
    again = context_holders().items()
    remaining = {uuid: dict(found) for uuid, found in again if found is not None}
    return {
        uuid: [holder for holder in found if holder["pid"] in remaining[uuid]]
        for uuid, found in described.items()
        if uuid in remaining
    }


def identify() -> Identity:
    """Which executor this is. It also notes this task's GPUs as the executor's."""
    jvm = processes.enclosing_jvm()
    identity = Identity(
        executor=executor_id(jvm),
        host=socket.gethostname(),
        pid_space=processes.pid_space(),
        jvm=jvm,
        jvm_masked=JVM_MASK in os.environ,
        hook=hook_is_active(),
        error=None,
    )
    options, context = settings.load(), TaskContext.get()
    if context and hook_is_active():
        (executor_folder().path / f"audit-stage-{context.stageId()}").touch()
    if not hook_is_active() and context and (addresses := addresses_of(context, options)):
        try:
            executor_folder().resolve(addresses, options)
        except GpuBindError as error:
            identity["error"] = str(error)
    return identity


def inspect() -> Sighting:
    identity, folder = identify(), executor_folder()
    records = timeline.read(folder)
    seen: Sighting = {
        **identity,
        "gpus": [],
        "lost_cards": [],
        "tasks": list(map(asdict, records)),
        "stages": [],
    }
    usage = sampler.usage(folder)
    own = {int(path.name.rpartition("-")[2]) for path in folder.path.glob("audit-stage-*")}
    seen["stages"] = [asdict(used) for used in usage.stages if used.stage not in own]
    try:
        holders = _holders(identity["jvm"], _assignments(folder, records))
        owned = {*folder.claimed_uuids(), *(uuid for record in records for uuid in record.uuids)}
        if identity["jvm_masked"]:
            owned |= {gpu.uuid for gpu in usable_gpus(folder.mask, folder.inventory)}
        seen["lost_cards"] = list(map(str, folder.inventory.lost)) + [
            f"{gpu} has failed: {failure.cause}."
            for gpu in folder.inventory.gpus
            if (failure := failed_gpus.failure_of(folder, gpu))
        ]
        seen["gpus"] = [
            SeenGpu(
                index=gpu.index,
                uuid=gpu.uuid,
                name=gpu.name,
                owned=gpu.uuid in owned,
                holders=holders.get(gpu.uuid),
                memory=gpu.memory,
                samples=usage.samples.get(gpu.uuid, []),
            )
            for gpu in folder.inventory.gpus
            if not gpu.mig_enabled
        ]
    except GpuBindError as error:
        seen["error"] = str(error)
    return seen
