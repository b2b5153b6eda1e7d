"""What each stage did with the GPUs that it held, and which stages left them idle."""

from collections import defaultdict
from collections.abc import Sequence

from spark_gpu_bind.auditing.records import ExecutorReport
from spark_gpu_bind.executor.sampling.records import StageUsage

HEADINGS = ("Stage", "Executor", "GPU", "Held", "Utilisation", "Peak memory")
MAX_ROWS = 20
IDLE_SECONDS, IDLE_UTILIZATION = 2.0, 0.1  # held for at least this long, and used less than this
_REMEDY = (
    "If it needs no GPU, run it under a resource profile without one. If its GPU waits for rows, "
    "move decoding into predict_udf's `prepare`, or let tasks share the card with a fractional "
    "GPU amount."
)


def rows(executors: Sequence[ExecutorReport]) -> list[tuple[str, ...]]:
    """Those that held a GPU longest, in the order of their stages."""
    every = [(used, executor) for executor in executors for used in executor.stages]
    longest = sorted(every, key=lambda pair: -pair[0].held_seconds)[:MAX_ROWS]
    found: list[tuple[int, int, int, tuple[str, ...]]] = []
    for used, executor in longest:
        index = next((gpu.index for gpu in executor.gpus if gpu.uuid == used.uuid), -1)
        cells = (
            str(used.stage),
            executor.executor,
            f"{index} {used.uuid[:12]}",
            f"{used.held_seconds:.1f} s",
            "unknown" if used.utilization is None else f"{used.utilization:.0%}",
            "unknown" if used.peak_memory is None else f"{used.peak_memory >> 20} MiB",
        )
        found.append((used.stage, executors.index(executor), index, cells))
    return [cells for *_, cells in sorted(found)]


def advice(executors: Sequence[ExecutorReport]) -> list[str]:
    """A sentence for each stage that left GPUs idle, the most wasteful first."""
    idle: defaultdict[int, list[tuple[str, StageUsage]]] = defaultdict(list)
    for executor in executors:
        numbers = {gpu.uuid: gpu.index for gpu in executor.gpus}
        for used in filter(_is_idle, executor.stages):
            name = f"GPU {numbers.get(used.uuid, used.uuid)} of executor {executor.executor}"
            idle[used.stage].append((name, used))
    seconds = {stage: sum(used.held_seconds for _, used in on) for stage, on in idle.items()}
    sentences = []
    for stage in sorted(idle, key=lambda stage: -seconds[stage])[:MAX_ROWS]:
        on = idle[stage]
        busy = sum(used.held_seconds * (used.utilization or 0) for _, used in on) / seconds[stage]
        where = on[0][0] if len(on) == 1 else f"{len(on)} GPUs"
        sentences.append(
            f"Stage {stage} held {where} for {seconds[stage]:.0f} GPU-seconds, and left "
            f"{'it' if len(on) == 1 else 'them'} idle: utilisation was {busy:.0%}. {_REMEDY}"
        )
    return sentences


def _is_idle(used: StageUsage) -> bool:
    return (
        used.held_seconds - used.loading_seconds >= IDLE_SECONDS
        and used.utilization is not None
        and used.utilization < IDLE_UTILIZATION
    )
