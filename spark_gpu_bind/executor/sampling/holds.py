"""Which tasks have held which GPUs since the last look, from the pool and the timeline."""

from spark_gpu_bind.executor import timeline
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.registry import Pool
from spark_gpu_bind.executor.sampling.usage import Hold


class Holds:
    def __init__(self, folder: ExecutorFolder) -> None:
        self._pool, self._ended = Pool(folder), timeline.Follower(folder)
        self.running: dict[tuple[int, str], Hold] = {}  # at the last look, by task and UUID

    def look(self, now: float) -> list[Hold]:
        running = {
            (int(entry.state), gpu.uuid): Hold(int(entry.stage), gpu.uuid, since, now)
            for entry in self._pool.entries()
            if entry.has_task and entry.alive and (since := self._pool.in_state_since(entry))
            for gpu in self._pool.gpus(entry)
        }
        ended = {
            (task.task, uuid): Hold(task.stage, uuid, task.start, task.end or 0)
            for task in self._ended.new_records()
            for uuid in task.uuids
        }
        # A worker turns idle before its front writes the record, so a task can be in neither.
        ending = {key: hold._replace(end=now) for key, hold in self.running.items()}
        self.running = {key: hold for key, hold in running.items() if key not in ended}
        return list((ending | running | ended).values())
