"""What the hook adds to a task's error: a failed card, who holds the memory, or a busy GPU."""

import os
import re
import socket
from dataclasses import dataclass

from spark_gpu_bind.devices import rapids_pool
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.devices.out_of_memory import tells_of_out_of_memory
from spark_gpu_bind.errors import GpuFailedError
from spark_gpu_bind.executor.pool import holdings
from spark_gpu_bind.executor.pool.eviction import Evictor
from spark_gpu_bind.executor.sampling import client as sampler
from spark_gpu_bind.executor.sampling.records import Memory
from spark_gpu_bind.executor.task_gpus import TaskGpus

HOLDERS_NAMED = 8
_BUSY = re.compile(r"busy or unavailable|DEVICE_UNAVAILABLE|DevicesUnavailable")
_EXCLUSIVE = """
spark_gpu_bind: this task's GPU is in exclusive-process mode, and another process has a context on
it. One task can run two Python workers, as in a UDF followed by .rdd.map, or two chained UDFs of
different kinds; only one of them can hold such a GPU. Do the GPU work in one function, or put a
shuffle or a checkpoint between the two. If the task has one worker, nvidia-smi names the holder.
"""
_WHO_HOLDS = "spark_gpu_bind: the memory of"


@dataclass(frozen=True)
class Diagnosis:
    evictor: Evictor
    given: TaskGpus

    def of_error(self, task: int, traceback: str) -> str:
        """Text to follow the traceback. Empty if the GPUs have nothing to do with it."""
        if failed := self.failed_card(task):
            kind = f"{type(failed).__module__}.{type(failed).__name__}"
            cause = "The above exception was the direct cause of the following exception:"
            return f"\n{cause}\n\n{kind}: {failed}\n"
        if self.given.exclusive and _BUSY.search(traceback):
            if rapids_pool.planned() or rapids_pool.is_in_this_executor():
                return f"\nspark_gpu_bind: {rapids_pool.exclusive_refusal(self.given)}\n"
            return _EXCLUSIVE
        return self.of_memory(traceback)

    def failed_card(self, task: int) -> GpuFailedError | None:
        if self.given.gpus:
            sampler.check_health(self.evictor.pool.folder, self.given.gpus)
        return self.given.failure(self.evictor.pool.folder, task)

    def of_memory(self, traceback: str) -> str:
        """Who holds the memory, if it ran out. Idle holders then end, for the retry's sake."""
        if not self.given.gpus or _WHO_HOLDS in traceback or not tells_of_out_of_memory(traceback):
            return ""
        memories = sampler.memory(self.evictor.pool.folder, self.given.gpus)
        lines = [self._holders(gpu, memories.get(gpu)) for gpu in self.given.gpus]
        if of_pool := rapids_pool.advice(self.given.gpus[0].memory):
            lines.append(of_pool)
        if self.given.limit:
            lines.append(
                f"SPARK_GPU_BIND_MEMORY_SHARE holds this task to {self.given.limit:.0%} of the "
                "card. Use smaller batches, or give each task more of a GPU."
            )
        if ended := self.evictor.clear(self.given.gpus, memories.values()):
            lines.append(
                f"Idle processes on the card ({ended}) have been ended, so a retry has more."
            )
        return "".join(f"\n{line}" for line in lines) + "\n"

    def _holders(self, gpu: Gpu, memory: Memory | None) -> str:
        opening = f"{_WHO_HOLDS} {gpu} on {socket.gethostname()}"
        if memory is None:
            return f"{opening} cannot be read through NVML."
        found = holdings.holdings(memory, self.evictor.pool.living())
        # Counted apart, so that other programs cannot crowd out the holders that this job controls.
        own = [each for each in found if each.worker][:HOLDERS_NAMED]
        others = [each for each in found if not each.worker][:HOLDERS_NAMED]
        named = [each.in_words(os.getpid()) for each in found if each in own + others]
        if len(found) > len(named):
            named.append(f"{len(found) - len(named)} more hold the rest")
        who = "; ".join(named) or "NVML lists no process"
        return f"{opening} has {memory.used >> 20} of {memory.total >> 20} MiB in use: {who}."
