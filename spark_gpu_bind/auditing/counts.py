"""What a session's scorers have counted, as the driver's JVM has added it up."""

from dataclasses import dataclass
from typing import Literal

from pyspark.sql import SparkSession

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.executor.counts import Figures
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.jvm.java_parts import Part

Cause = Literal["reading", "preparing", "model", "too few calls", "writing"]
SHORTEST_JUDGED_SECONDS = 1.0
_NEARLY = 0.9  # a step that the model waits for takes longer than it; one that keeps up may tie
_FULL_ENOUGH = 0.5


@dataclass(frozen=True)
class ScoringCounts:
    """What one scorer did in one query. Each partition counts once, however often Spark ran it.

    Times are sums over tasks. A task reads, prepares and scores at once, so they overlap.

    Attributes:
        scorer: Its `name`.
        query: The query's number in Spark's SQL page, or None for a job on `DataFrame.rdd`.
        stage: Spark's id for the stage that ran it first.
        rows: The rows that got a result, a null or an error.
        errors: Those of the rows that got an error.
        batches: How many batches the rows were cut into.
        prompt_tokens: The tokens of the prompts that a language model answered.
        answer_tokens: The tokens that it wrote, also for answers that made a bad row.
        loading_seconds: The time that tasks waited for the model to load.
        reading_seconds: The time that they waited for Spark's rows.
        preparing_seconds: The time in `prepare`, or in making the model's arrays.
        model_seconds: The time in which the model had rows of the task's, with any wait for a turn.
        writing_seconds: The time that tasks took to give Spark their results.
        calls_in_flight: The mean for one copy of the model while it had any, over all of its tasks.
            None for a model that is called with one batch at a time.
        calls_to_fill: How many would fill it: its `concurrency`, or what a language model's engine
            can take if that is more. None where `calls_in_flight` is.
        held_back_by: "reading", "preparing", "model", "too few calls" or "writing". None if no
            step took a second.
    """

    scorer: str
    query: int | None
    stage: int
    rows: int
    errors: int
    batches: int
    prompt_tokens: int
    answer_tokens: int
    loading_seconds: float
    reading_seconds: float
    preparing_seconds: float
    model_seconds: float
    writing_seconds: float
    calls_in_flight: float | None
    calls_to_fill: int | None
    held_back_by: Cause | None


def scoring_counts(spark: SparkSession) -> list[ScoringCounts]:
    """Tell what the session's scorers have done. It runs no job, so it can be called during one.

    Args:
        spark: The session, classic or Spark Connect.

    Returns:
        An entry for each scorer in each query, oldest first, up to the latest 1,000. It has the
        tasks that have succeeded so far.

    Raises:
        SettingError: The planner's rules are off, or their Java does not fit this Spark.
    """
    if cause := why_uncounted(spark):
        raise SettingError(cause)
    if not java_parts.was_asked_for(spark):
        return []
    # Over VALUES, the optimizer itself makes the call, so this needs no task slot.
    ((lines,),) = spark.sql(f"select {java_parts.CATALOG}.Counts() from values (0)").collect()
    return [_parsed(*line.split()) for line in lines.splitlines()]


def why_uncounted(spark: SparkSession) -> str:
    if not settings.load().planner_rules:
        return "Scorers are not counted while SPARK_GPU_BIND_PLANNER_RULES is false. Remove that."
    if java_parts.was_asked_for(spark) and (cause := java_parts.obstacle(spark, Part.COUNTING)):
        return (
            f"Scorers are not counted, since spark_gpu_bind's Java could not be loaded ({cause}). "
            "Count the results in a query instead."
        )
    return ""


def _parsed(scorer: str, query: str, stage: str, *numbers: str) -> ScoringCounts:
    return counts_from(scorer, int(query), int(stage), Figures(*map(float, numbers)))


def counts_from(scorer: str, query: int, stage: int, sums: Figures) -> ScoringCounts:
    engine = sums.engine_seconds
    return ScoringCounts(
        scorer, None if query < 0 else query, stage,
        int(sums.rows), int(sums.errors), int(sums.batches),
        int(sums.prompt_tokens), int(sums.answer_tokens),
        round(sums.loading_seconds, 6), round(sums.reading_seconds, 6),
        round(sums.preparing_seconds, 6), round(sums.model_seconds, 6),
        round(sums.writing_seconds, 6),
        round(sums.call_seconds / engine, 2) if engine else None,
        round(sums.room_seconds / engine) if engine else None,
        _cause(sums),
    )  # fmt: skip


def _cause(sums: Figures) -> Cause | None:
    others: dict[Cause, float] = {
        "reading": sums.reading_seconds,
        "preparing": sums.preparing_seconds,
        "writing": sums.writing_seconds,
    }
    slowest = max(others, key=others.__getitem__)
    if max(others[slowest], sums.model_seconds) < SHORTEST_JUDGED_SECONDS:
        return None
    if sums.call_seconds < _FULL_ENOUGH * sums.room_seconds:
        # A single call keeps the model's clock running, so a step that starves it may only tie.
        return slowest if others[slowest] > _NEARLY * sums.model_seconds else "too few calls"
    return "model" if sums.model_seconds > _NEARLY * others[slowest] else slowest
