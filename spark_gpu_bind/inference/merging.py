"""How many rows a task needs, for its model to be full nearly all the time.

A model runs dry at the end of each task, and fills at the start of the next. jvm/parts/merging/
gives a task several small partitions, up to this many rows. More would only cost more to retry.
"""

from spark_gpu_bind.inference.grouping import rows_to_group
from spark_gpu_bind.inference.pace import DEFAULT_ASYNC_ROWS
from spark_gpu_bind.inference.user_model import UserModel

_ROUNDS_OF_CALLS, _PREPARED_BATCHES, _MOST_ROWS = 32, 128, 1 << 18
_PIECES_IN_A_ROW = 8  # a guess, since only `split` can tell


def rows_for_a_task(scorer: UserModel, task_gpus: float, shared: bool) -> int:
    """0 where partitions need no merging. `task_gpus` is 0 if Spark assigns none."""
    pace, batch = scorer.pace, scorer.batch_limits[0]
    if pace.each_row:
        rows = _ROUNDS_OF_CALLS * (pace.concurrency or DEFAULT_ASYNC_ROWS)
    elif (pace.concurrency or 1) > 1:
        rows = _ROUNDS_OF_CALLS * (pace.concurrency or 1) * batch
    else:  # smaller tasks fill each other's gaps
        has_helpers = scorer.preparation or scorer.split
        rows = _PREPARED_BATCHES * batch if has_helpers and task_gpus >= 1 else 0
    share = task_gpus if shared and 0 < task_gpus < 1 else 1
    rows = int(min(rows, _MOST_ROWS) * share)
    if scorer.group_by_length:  # a task can group only its own rows
        rows = max(rows, min(rows_to_group(batch), _MOST_ROWS))
    return -(-rows // _PIECES_IN_A_ROW) if scorer.split else rows
