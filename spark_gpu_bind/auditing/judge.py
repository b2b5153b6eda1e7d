"""From what each executor saw to the audit's findings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spark_gpu_bind.auditing import scorers, stages
from spark_gpu_bind.auditing.counts import ScoringCounts
from spark_gpu_bind.auditing.records import GpuReport, Holder, Role, Sighting
from spark_gpu_bind.auditing.report import AuditReport

_MASK_THE_JVM = "configure(jvm=True), or `spark-gpu-bind conf --jvm`"
_NATIVE_THREAD = "A native thread ignores select mode; use isolate mode."
_REMEDIES: dict[Role, str] = {
    "worker": _NATIVE_THREAD,
    "worker's child": _NATIVE_THREAD,
    "shared model": "Remove the native code that changes CUDA_VISIBLE_DEVICES in it.",
    "unbound worker": "Turn the hook on, or decorate the task's function with on_gpu.",
    "executor JVM": f"The hook cannot bind JVM threads. Use {_MASK_THE_JVM}.",
    "driver": (
        "Call guard_driver() before any GPU call, or use spark-gpu-bind-python. For the driver's "
        f"JVM, use {_MASK_THE_JVM}."
    ),
    "other": "It is not part of this application; end it, or use other GPUs.",
}


@dataclass(frozen=True)
class _Neighbours:
    """This application's processes that share one executor's pid namespace."""

    drivers: set[int]
    jvms: set[int]


def build_report(
    sightings: Sequence[Sighting],
    driver_space: str,
    driver_pids: list[int],
    unreached: int,
    scored: Sequence[ScoringCounts] = (),
) -> AuditReport:
    """`driver_space` is the driver's pid namespace, and `unreached` counts silent executors."""
    report = AuditReport([], [], [f"{unreached} executors ran no audit task."] if unreached else [])
    owners: dict[str, str] = {}
    for seen in sorted(sightings, key=_host_then_number):
        name = f"executor {seen.report.executor} on {seen.report.host}"
        near = _Neighbours(
            set(driver_pids if seen.pid_space == driver_space else ()),
            {other.jvm for other in sightings if other.pid_space == seen.pid_space},
        )
        if seen.error:
            report.problems.append(f"On {name}: {seen.error}")
        report.unknowns.extend(f"On {name}: {card}" for card in seen.lost_cards)
        gpus = [_judge_gpu(gpu, seen, near) for gpu in seen.report.gpus]
        for gpu in gpus:
            where = f"GPU {gpu.index} ({gpu.uuid}) of {name}"
            if gpu.owned and (first := owners.setdefault(gpu.uuid, name)) != name:
                report.problems.append(
                    f"{where} is shared with {first}: both discovered it. Run one executor for "
                    "each host, or give each its own GPUs."
                )
            _add_findings(report, gpu, where)
        report.executors.append(replace(seen.report, gpus=gpus))
    report.scorers.extend(scored)
    report.advice.extend([*stages.advice(report.executors), *scorers.advice(scored)])
    return report


def _host_then_number(seen: Sighting) -> tuple[str, int, str]:
    return seen.report.host, len(seen.report.executor), seen.report.executor


def _add_findings(report: AuditReport, gpu: GpuReport, where: str) -> None:
    if gpu.holders is None:
        report.unknowns.append(f"NVML does not list the processes on {where}.")
    for holder in gpu.holders or ():
        if holder.stray:
            report.problems.append(
                f"Stray context: process {holder.pid} ({holder.role}) is on {where}. "
                + _REMEDIES[holder.role]
            )
        elif holder.stray is None:
            report.unknowns.append(f"Process {holder.pid} on {where} is in another pid namespace.")


def _judge_gpu(gpu: GpuReport, seen: Sighting, near: _Neighbours) -> GpuReport:
    judged = (_judge_holder(holder, gpu, seen, near) for holder in gpu.holders or ())
    return gpu if gpu.holders is None else replace(gpu, holders=list(filter(None, judged)))


def _judge_holder(
    holder: Holder, gpu: GpuReport, seen: Sighting, near: _Neighbours
) -> Holder | None:
    """None for a process that is none of this executor's business."""
    role, stray, lineage = holder.role, None, seen.lineages[holder.pid]
    if role == "other" and near.jvms.intersection(lineage):
        return None  # its own executor reports it
    if role == "other" and near.drivers.intersection(lineage):
        role = "driver"
    if role in ("other", "unknown", "MPS server") and not gpu.owned:
        return None
    if role == "MPS server":
        stray = False
    elif role == "executor JVM":  # which may use the executor's own GPUs, as spark-rapids does
        stray = not gpu.owned or (holder.pid in near.drivers and not seen.jvm_masked)
    elif role != "unknown":
        stray = gpu.uuid not in (holder.assigned or ())
    return replace(holder, role=role, stray=stray)
