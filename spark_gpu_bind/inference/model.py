"""A warm model, and the Runner that calls one in the task's own worker."""

import contextlib
import functools
import sys
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.assignment import CPU, Device, assignment
from spark_gpu_bind.data.images import decoder
from spark_gpu_bind.data.images.staging import Pictures
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.executor.decorator import task_device
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.loading import loading_on
from spark_gpu_bind.inference import failures, pace
from spark_gpu_bind.inference.arguments import Arguments, Packed, unpacked
from spark_gpu_bind.inference.calls import Call, Caller, Calls, Terms
from spark_gpu_bind.inference.contracts import Answer, Scorer
from spark_gpu_bind.inference.counters import EngineWork
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.loaded import Loaded, leave
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.user_model import kept

_CANCEL_SECONDS = 5.0


class Model(Loaded):
    def __init__(self, scorer: Scorer, device: Device) -> None:
        self.target = scorer.open_format(device)
        self.most_rows = sys.maxsize  # that fit in the GPU's memory; later tasks start from it
        self.calls: Calls | None = None
        gpus = [each.uuid for each in assignment().devices] if device.is_gpu else []
        with loading_on(executor_folder(), gpus) if gpus else contextlib.nullcontext():
            super().__init__(lambda: scorer.load(device), lambda model: scorer.check(model, device))
        self.width = 0  # a task's batches at once, if it has `calls`
        if at_once := scorer.pace.calls_at_once(self._value):
            name, prepare = "spark-gpu-bind-call", self._prepare_thread
            threads = (
                None if pace.is_async(self._value) else ThreadPoolExecutor(at_once, name, prepare)
            )
            self.calls, self.width = (
                Calls(self.events.loop, device, threads),
                pace.batches_at_once(at_once),
            )
            self.events.loop.call_soon_threadsafe(prepare)
            self.events.start()

    def close(self) -> None:
        if self.calls:
            self.calls.closed = True
        super().close()

    def _prepare_thread(self) -> None:
        cache.use(self._cache)
        if turn_gradients := getattr(self.target.library, "set_grad_enabled", None):
            turn_gradients(False)  # for good, since a coroutine runs after its call has returned

    def answer(self, scorer: Scorer, batch: object) -> Answer | Fault:
        """The scorer is the calling task's, which may want other outputs than the first did."""
        try:
            result = self.events.awaited(scorer.call(self.enter(), batch, self.target))
        except Exception as error:
            return failures.fault(error, self.target.device)
        return scorer.answer(result, batch, self.target.device)

    def answer_among(
        self, caller: Caller, scorer: Scorer, batches: list[Arguments], started: Callable[[], None]
    ) -> Answer | Fault:
        """As `answer`, from any thread, beside the other calls that are in flight."""
        assert self.calls
        each_row, device = scorer.pace.each_row, self.target.device

        def call(given: Arguments) -> Call:
            make = functools.partial(scorer.call, self._value, given, self.target)
            convert = functools.partial(scorer.answer, batch=given, device=device)
            return Call(make, kept if each_row else convert)

        units = [row for batch in batches for row in batch.each_row()] if each_row else batches
        goes_on = each_row and scorer.bad_rows.report
        width = scorer.pace.calls_at_once(self._value)
        terms = Terms(width, scorer.pace.timeout, goes_on, max(width, scorer.pace.engine_room))
        outcomes: list[Any] | Fault = self.calls.run(caller, list(map(call, units)), terms, started)
        if isinstance(outcomes, Fault):
            return outcomes if each_row else outcomes._replace(row=None)
        if not each_row:
            return Answer.joined(outcomes)
        errors = {n: each.message for n, each in enumerate(outcomes) if isinstance(each, Fault)}
        results = [None if n in errors else each for n, each in enumerate(outcomes)]
        answer = scorer.answer(results, Arguments(len(results), []), device)
        return Answer(answer.results, answer.errors | errors)


def model_of(scorer: Scorer, device: Device) -> Model:
    """Warm, or loaded now."""
    try:
        model = cache.of_process.get(device, scorer.key, lambda: Model(scorer, device))
        model.enter()  # calls in flight do not, since another model may be loading meanwhile
        return model
    except Exception as error:
        if device.is_gpu and is_out_of_memory(error):
            raise failures.too_full(device, "the model", error) from error
        raise


class LocalRunner:
    def __init__(self, scorer: Scorer, on_gpu: bool, may_lease: bool) -> None:
        self.device = task_device(may_lease) if on_gpu else CPU
        self.target, self.most_rows = scorer.open_format(self.device), sys.maxsize
        self._scorer, self._done = scorer, contextlib.ExitStack()
        self.width, self._caller = 1, Caller()

    @property
    def share_for_cores(self) -> float:
        return decoder.share_for_cores(self.device)

    def load(self, count: Callable[[EngineWork], None]) -> None:
        self._model, self._count = model_of(self._scorer, self.device), count
        self._model.users.add(self)
        self.most_rows, self.width = self._model.most_rows, self._model.width or 1
        self._done.callback(self._model.users.remove, self)
        if calls := self._model.calls:
            self._done.callback(lambda: futures.wait([calls.leave(self._caller)], _CANCEL_SECONDS))

    def gather(self, parts: list[Packed | Arguments]) -> list[object]:
        """A single part that no preparer made is a batch, of whatever kind the scorer stages."""
        first = parts[0]
        has_files = isinstance(first, Arguments) and isinstance(first.values[0], Pictures)
        is_whole = len(parts) == 1 and not (has_files or isinstance(first, Parcel))
        return list(parts if is_whole else unpacked(parts, self.target))

    def run(self, gathered: list[Any], started: Callable[[], None]) -> Answer | Fault:
        self._model.most_rows, answers = self.most_rows, []
        if self._model.calls:
            outcome = self._model.answer_among(self._caller, self._scorer, gathered, started)
            self._count(self._caller.new_work())
            return outcome
        while gathered:  # each goes as soon as it is scored
            if isinstance(outcome := self._model.answer(self._scorer, gathered.pop(0)), Fault):
                return outcome
            answers.append(outcome)
        return Answer.joined(answers)

    def close(self) -> None:
        self._done.close()
        leave()
