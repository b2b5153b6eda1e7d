"""An executor's figures, as a file for node_exporter's textfile collector.

Not prometheus_client's: an executor that is shipped this package may have no other.
"""

import contextlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.executor.counts import Figures
from spark_gpu_bind.executor.folder import Event
from spark_gpu_bind.executor.sampling.records import Sample, StageUsage

STAGES_OF_EACH_GPU = 20  # each is a new series for Prometheus to store
ABANDONED_SECONDS = 600
_PREFIX = "spark_gpu_bind_"
_HELP = {
    "gpu_info": "Always 1. The labels say which application and executor hold the GPU.",
    "gpu_failed": "1 if the GPU has failed, and tasks are refused on it.",
    "gpu_running_tasks": "Tasks that hold the GPU now.",
    "gpu_held_seconds_total": "Time in which at least one task held the GPU.",
    "gpu_utilization_ratio": "Share of the last moment in which a kernel ran on the GPU.",
    "gpu_memory_used_bytes": "Memory in use on the GPU, by any process.",
    "stage_held_seconds_total": "Time in which at least one of the stage's tasks held the GPU.",
    "stage_utilization_ratio": "The GPU's mean utilisation while the stage held it.",
    "stage_peak_memory_bytes": "The most memory in use on the GPU while the stage held it.",
    "worker_starts_total": "Python workers that the hook has started.",
    "refusals_total": "Tasks that the hook refused before their code ran.",
    "evictions_total": "Idle workers and shared models that were ended for their memory.",
    "scorer_rows_total": "Rows scored on this executor. A row that is scored again counts again.",
    "scorer_errors_total": "Those of the scored rows that got an error.",
    "scorer_batches_total": "Batches that the scored rows were cut into.",
    "scorer_prompt_tokens_total": "Tokens of the prompts that a language model answered.",
    "scorer_answer_tokens_total": "Tokens that a language model wrote.",
    "scorer_loading_seconds_total": "Time that tasks waited for the model to load.",
    "scorer_reading_seconds_total": "Time that tasks waited for Spark's rows.",
    "scorer_preparing_seconds_total": "Time that tasks spent making the model's input.",
    "scorer_model_seconds_total": "Time in which the model had rows of a task's, over all tasks.",
    "scorer_writing_seconds_total": "Time that tasks took to give Spark their results.",
    "scorer_engine_seconds_total": "Time in which a task's model had calls in flight.",
    "scorer_call_seconds_total": "That time, multiplied by the calls in flight.",
    "scorer_room_seconds_total": "That time, multiplied by the calls that would fill the model.",
}


class GpuFigures(NamedTuple):
    gpu: Gpu
    failed: bool
    running_tasks: int
    held_seconds: float
    sample: Sample
    stages: Sequence[StageUsage]


def require_writable(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise SettingError(
            f"SPARK_GPU_BIND_METRICS_DIR is {folder!r}, which is no folder that the executor's "
            "user can write to. Give it that right on every host, or remove the setting."
        )


class MetricsFile:
    def __init__(self, folder: str, application: str, executor: str) -> None:
        self._labels = {"application": application, "executor": executor}
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{application[-150:]}-{executor[-50:]}")
        self._path = Path(folder, f"{_PREFIX}{name}.prom")

    def write(
        self,
        gpus: Sequence[GpuFigures],
        counts: Mapping[Event, int],
        scorers: Mapping[str, Figures],
    ) -> None:
        text = render(self._labels, gpus, counts, scorers)
        draft = self._path.with_suffix(".draft")  # the collector reads only *.prom
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.chmod(0o644)  # node_exporter is another user
        draft.rename(self._path)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def remove_abandoned(self) -> None:
        """A sampler that is killed with its container leaves a claim to GPUs that are free."""
        for path in self._path.parent.glob(f"{_PREFIX}*.prom"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()


def render(
    owner: Mapping[str, str],
    gpus: Sequence[GpuFigures],
    counts: Mapping[Event, int],
    scorers: Mapping[str, Figures],
) -> str:
    series: dict[str, list[str]] = {name: [] for name in _HELP}

    def add(labels: Mapping[str, object], **values: float | None) -> None:
        text = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels.items())
        for name, value in values.items():
            if value is not None:
                series[name].append(f"{_PREFIX}{name}{{{text}}} {round(value, 4)}\n")

    add(owner, **{f"{event}_total": count for event, count in counts.items()})
    for scorer, sums in scorers.items():
        totals = {f"scorer_{name}_total": value for name, value in sums._asdict().items()}
        add({**owner, "scorer": scorer}, **totals)
    for each in gpus:
        where = {**owner, "gpu": each.gpu.index, "uuid": each.gpu.uuid}
        add({**where, "model": each.gpu.name}, gpu_info=1)
        add(
            where,
            gpu_failed=int(each.failed),
            gpu_running_tasks=each.running_tasks,
            gpu_held_seconds_total=each.held_seconds,
            gpu_utilization_ratio=each.sample.utilization,
            gpu_memory_used_bytes=each.sample.memory,
        )
        for used in each.stages[-STAGES_OF_EACH_GPU:]:
            add(
                {**where, "stage": used.stage},
                stage_held_seconds_total=used.held_seconds,
                stage_utilization_ratio=used.utilization,
                stage_peak_memory_bytes=used.peak_memory,
            )
    return "".join(_heading(name) + "".join(lines) for name, lines in series.items() if lines)


def _heading(name: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP {_PREFIX}{name} {_HELP[name]}\n# TYPE {_PREFIX}{name} {kind}\n"


def _escaped(value: object) -> str:
    return str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
