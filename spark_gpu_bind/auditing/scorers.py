"""What each scorer did, what held each scoring stage back, and what to change."""

from collections import defaultdict
from collections.abc import Sequence

from spark_gpu_bind.auditing.counts import ScoringCounts
from spark_gpu_bind.auditing.stages import MAX_ROWS

HEADINGS = (
    "Stage", "Scorer", "Rows", "Errors", "Loading", "Reading", "Preparing", "Model", "Writing",
    "In flight", "Held back by",
)  # fmt: skip
_WAITS_FOR_SPARK = ("reading", "writing")


def rows(scorers: Sequence[ScoringCounts]) -> list[tuple[str, ...]]:
    """Those that took longest, in the order of their stages."""
    longest = sorted(scorers, key=_seconds, reverse=True)[:MAX_ROWS]
    return [
        (
            str(each.stage), each.scorer, f"{each.rows:,}", f"{each.errors:,}",
            *(f"{seconds:.1f} s" for seconds in (each.loading_seconds, *_steps(each))),
            f"{each.calls_in_flight:.0f} of {each.calls_to_fill}" if each.calls_to_fill else "-",
            each.held_back_by or "-",
        )
        for each in sorted(longest, key=lambda each: each.stage)
    ]  # fmt: skip


def advice(scorers: Sequence[ScoringCounts]) -> list[str]:
    """For each scoring stage that took long enough to judge, the slowest first."""
    stages: defaultdict[int, list[ScoringCounts]] = defaultdict(list)
    for each in sorted(scorers, key=_seconds, reverse=True):
        if each.held_back_by:
            stages[each.stage].append(each)
    return [_sentence(_culprit(found)) for found in list(stages.values())[:MAX_ROWS]]


def _culprit(slowest_first: list[ScoringCounts]) -> ScoringCounts:
    """To the other scorers of its stage, a slow one looks like a slow Spark."""
    long = [each for each in slowest_first if _seconds(each) > _seconds(slowest_first[0]) / 2]
    return next((each for each in long if each.held_back_by not in _WAITS_FOR_SPARK), long[0])


def _sentence(counts: ScoringCounts) -> str:
    name, model = counts.scorer, f"{counts.model_seconds:.1f} s in the model"
    calls = f"{counts.calls_in_flight or 0:.0f} of {counts.calls_to_fill} calls in flight"
    match counts.held_back_by:
        case "reading":
            finding = (
                f"reading: {name} waited {counts.reading_seconds:.1f} s for Spark's rows, and "
                f"spent {model}. Speed up the scan and the stage's other steps, or let more tasks "
                "feed each GPU, with a fractional GPU amount and shared=True."
            )
        case "preparing":
            finding = (
                f"preparing: {name} spent {counts.preparing_seconds:.1f} s making its input, and "
                f"{model}. Make `prepare` cheaper, or give it more cores and `prepare_processes`. "
                "Without `prepare`, raise `batch_size`, or run more tasks on each GPU."
            )
        case "writing":
            finding = (
                f"writing: {name} took {counts.writing_seconds:.1f} s to give Spark its results, "
                f"and spent {model}. Return smaller results, speed up the steps after the scorer, "
                "or run more tasks on each GPU."
            )
        case "too few calls":
            finding = (
                f"too few calls: {name} had {calls}, on average. Give it fewer and larger "
                "partitions, or run more tasks on each GPU with shared=True. If you have lowered "
                "a language model's `concurrency`, raise it."
            )
        case _ if counts.calls_to_fill:
            finding = (
                f"the model: {name} spent {model}, with {calls}. If the model can take more, "
                "raise `concurrency`. Otherwise add GPUs, or use a smaller model."
            )
        case _:
            finding = (
                f"the model: {name} spent {model}. If the GPU's utilisation is low, move the "
                "model's CPU work into `prepare`, or raise `batch_size`. Otherwise add GPUs, or "
                "use a smaller model."
            )
    if counts.loading_seconds > _seconds(counts):
        finding += (
            f" Its tasks waited longer, {counts.loading_seconds:.1f} s, for the model to load, "
            "which a later query on the same workers does not repeat."
        )
    return f"Stage {counts.stage} was held back by {finding}"


def _steps(counts: ScoringCounts) -> tuple[float, ...]:
    reading, preparing = counts.reading_seconds, counts.preparing_seconds
    return reading, preparing, counts.model_seconds, counts.writing_seconds


def _seconds(counts: ScoringCounts) -> float:
    return max(_steps(counts))
