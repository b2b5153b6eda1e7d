"""Which tasks have held which GPUs since the last look, from the pool and the timeline."""

from spark_gpu_bind.executor import timeline
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.registry import Pool
from spark_gpu_bind.executor.sampling.usage import Hold

_Key = tuple[int, str]  # a task, and a GPU's UUID


class Holds:
    def __init__(self, folder: ExecutorFolder) -> None:
        self._pool, self._ended = Pool(folder), timeline.Follower(folder)
        self.running: dict[_Key, Hold] = {}  # at the last look
        self._recorded: set[_Key] = set()  # whose records the last look found

    def look(self, now: float) -> list[Hold]:
        running = {
            (entry.task, gpu.uuid): Hold(entry.stage, gpu.uuid, since, now)
            for entry in self._pool.entries()
            if entry.has_task and entry.alive and (since := self._pool.in_state_since(entry))
            for gpu in self._pool.gpus(entry)
        }
        holds, recorded = list(running.values()), set[_Key]()
        for task in self._ended.new_records():  # one for each worker, and a task can run two
            holds += [Hold(task.stage, uuid, task.start, task.end or 0) for uuid in task.uuids]
            recorded |= {(task.task, uuid) for uuid in task.uuids}
        # A worker turns idle before its front writes the record, so a task can be in neither.
        for key in self.running.keys() - self._recorded - running.keys() - recorded:
            holds.append(self.running[key]._replace(end=now))
        self.running, self._recorded = running, recorded
        return holds
