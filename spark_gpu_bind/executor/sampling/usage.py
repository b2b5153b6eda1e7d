"""Add up, from one sample to the next and in bounded memory, what each stage does with each GPU."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from spark_gpu_bind.executor.sampling.records import Sample, StageUsage, Usage

MAX_STAGES, MAX_SAMPLES = 1000, 1200  # stages on all GPUs together, and samples of each GPU
SHORTEST_SAMPLED_SECONDS = 1.0  # NVML's own figure is a mean over up to this long


class Hold(NamedTuple):
    """One task's time on one GPU."""

    stage: int
    uuid: str
    start: float
    end: float


@dataclass
class _Totals:
    held: float = 0.0
    sampled: float = 0.0  # the part of `held` whose utilisation is known
    busy: float = 0.0
    loading: float = 0.0
    peak: int | None = None


class UsageTotals:
    def __init__(self, since: float) -> None:
        self.held_seconds: defaultdict[str, float] = defaultdict(float)  # by any stage, by UUID
        self._counted_until, self._sampled_from = 0.0, since
        self._stages: dict[tuple[int, str], _Totals] = {}
        self._samples: defaultdict[str, list[Sample]] = defaultdict(list)

    def add(
        self,
        now: float,
        holds: Iterable[Hold],
        samples: Mapping[str, Sample],
        loading: Container[str] = (),
    ) -> None:
        """`holds` are of the tasks that have ended since the last call, and of those that run.

        A model is `loading` on some GPUs, whose utilisation then says nothing about the stage.
        """
        spans: defaultdict[str, list[Hold]] = defaultdict(list)
        for hold in holds:
            spans[hold.uuid].append(hold)
        for uuid, on_gpu in spans.items():
            self.held_seconds[uuid] += _covered(on_gpu, self._counted_until, now)
            last_end = max(hold.end for hold in on_gpu)
            for stage in Counter(hold.stage for hold in on_gpu):
                own = [hold for hold in on_gpu if hold.stage == stage]
                totals = self._stages.pop((stage, uuid), _Totals())
                self._stages[stage, uuid] = totals  # the latest last
                totals.held += (held := _covered(own, self._counted_until, now))
                totals.loading += held * (uuid in loading)
                if sample := samples.get(uuid):
                    sample = sample._replace(utilization=None) if uuid in loading else sample
                    is_last = any(hold.end == last_end for hold in own)
                    _credit(totals, sample, _covered(own, self._sampled_from, now), is_last)
        for key in list(self._stages)[:-MAX_STAGES]:
            del self._stages[key]
        for uuid, sample in samples.items():
            _keep(self._samples[uuid], sample)
        self._counted_until = self._sampled_from = now

    def stages(self) -> list[StageUsage]:
        """The one that has run last comes last."""
        return [
            StageUsage(
                *key,
                round(each.held, 3),
                each.busy / each.sampled if each.sampled >= SHORTEST_SAMPLED_SECONDS else None,
                each.peak,
                round(each.loading, 3),
            )
            for key, each in self._stages.items()
        ]

    def usage(self) -> Usage:
        return Usage(self.stages(), dict(self._samples))


def _covered(holds: Iterable[Hold], start: float, end: float) -> float:
    """The seconds from `start` to `end` that lie in at least one hold."""
    seconds = 0.0
    for hold in sorted(holds, key=lambda hold: hold.start):
        if (stop := min(hold.end, end)) > (start := max(start, hold.start)):
            seconds, start = seconds + stop - start, stop
    return seconds


def _credit(totals: _Totals, sample: Sample, seconds: float, had_the_gpu_last: bool) -> None:
    if sample.utilization is not None:
        totals.sampled += seconds
        totals.busy += seconds * sample.utilization
    if sample.memory is not None and seconds and had_the_gpu_last:
        totals.peak = max(totals.peak or 0, sample.memory)


def _keep(samples: list[Sample], sample: Sample) -> None:
    """Older samples are merged in pairs, so a long job stays whole and grows coarser."""
    samples.append(sample)
    if len(samples) > MAX_SAMPLES:
        older = MAX_SAMPLES // 4 * 2
        samples[:older] = [_merged(samples[at : at + 2]) for at in range(0, older, 2)]


def _merged(pair: list[Sample]) -> Sample:
    shares = [sample.utilization for sample in pair if sample.utilization is not None]
    sizes = [sample.memory for sample in pair if sample.memory is not None]
    return Sample(
        pair[-1].time, statistics.fmean(shares) if shares else None, max(sizes, default=None)
    )
