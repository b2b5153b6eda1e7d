"""A warm model, and the Runner that calls one in the task's own worker."""

import contextlib
import sys

from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.executor.decorator import task_device
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Arguments, Packed, unpacked
from spark_gpu_bind.inference.contracts import Answer, Scorer
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.loaded import Loaded, leave
from spark_gpu_bind.inference.parcels import Parcel


class Model(Loaded):
    def __init__(self, scorer: Scorer, device: Device) -> None:
        self.target = scorer.open_format(device)
        self.most_rows = sys.maxsize  # that fit in the GPU's memory; later tasks start from it
        super().__init__(lambda: scorer.load(device), lambda model: scorer.check(model, device))

    def answer(self, scorer: Scorer, batch: object) -> Answer | Fault:
        """The scorer is the calling task's, which may want other outputs than the first did."""
        try:
            result = scorer.call(self.enter(), batch, self.target)
        except Exception as error:
            return failures.fault(error, self.target.device)
        return scorer.answer(result, batch, self.target.device)


def model_of(scorer: Scorer, device: Device) -> Model:
    """Warm, or loaded now."""
    try:
        return cache.of_process.get(device, scorer.key, lambda: Model(scorer, device))
    except Exception as error:
        if device.is_gpu and is_out_of_memory(error):
            raise failures.too_full(device, "the model", error) from error
        raise


class LocalRunner:
    width = 1

    def __init__(self, scorer: Scorer, on_gpu: bool, may_lease: bool) -> None:
        self.device = task_device(may_lease) if on_gpu else CPU
        self.target, self.most_rows = scorer.open_format(self.device), sys.maxsize
        self._scorer, self._done = scorer, contextlib.ExitStack()

    def load(self) -> None:
        self._model = model_of(self._scorer, self.device)
        self._model.users.add(self)
        self.most_rows = self._model.most_rows
        self._done.callback(self._model.users.remove, self)

    def gather(self, pieces: list[Packed | Arguments]) -> list[object]:
        """A single piece that no preparer made is a batch, of whatever kind the scorer stages."""
        is_whole = len(pieces) == 1 and not isinstance(pieces[0], Parcel)
        return list(pieces if is_whole else unpacked(pieces, self.target))

    def run(self, gathered: list[object]) -> Answer | Fault:
        self._model.most_rows, answers = self.most_rows, []
        while gathered:  # each goes as soon as it is scored
            if isinstance(outcome := self._model.answer(self._scorer, gathered.pop(0)), Fault):
                return outcome
            answers.append(outcome)
        return Answer.joined(answers)

    def close(self) -> None:
        self._done.close()
        leave()
