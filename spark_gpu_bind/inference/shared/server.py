"""The shared model's side. A thread stages each request's batch, and the main one runs models.

A model with calls in flight has its own thread instead: see inference/calls.py.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from spark_gpu_bind import links, settings
from spark_gpu_bind.binding.assignment import CPU, assignment
from spark_gpu_bind.data.images import decoder
from spark_gpu_bind.errors import CudaError, EngineError
from spark_gpu_bind.executor.resident import ResidentContext
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Packed, unpacked
from spark_gpu_bind.inference.calls import Caller
from spark_gpu_bind.inference.contracts import Answer
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.model import Model, model_of
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.shared import Opening, Reply, Request, ToClient
from spark_gpu_bind.inference.shared.waiting import WaitingBatches

_POLL_SECONDS = 0.1
_CANCEL_SECONDS = 1.0  # before the keeper is told of calls that do not end
_PLAIN_WIDTH = 2  # so that one batch is staged while the one before is on the device
T = TypeVar("T")


def serve(context: ResidentContext) -> None:
    """Returns when the process is retired or idle. Raises if its GPU or an engine fails."""
    _Server(context).serve()


@dataclass
class _Visit:
    """One task's link."""

    link: ToClient
    opening: Opening
    loading: Future[Model] = field(default_factory=Future)
    caller: Caller = field(default_factory=Caller)
    sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, reply: Reply, answer: Answer | None = None) -> None:
        parcels = [] if answer is None else [Parcel[Answer].of(answer)]
        with self.sending:
            self.link.send(reply, [parcel.descriptor for parcel in parcels])

    def result_of(self, work: Future[T]) -> T:
        while not futures.wait([work], _POLL_SECONDS).done:
            if self.link.is_cut():
                work.cancel()
                raise EOFError
        if work.cancelled():
            raise EOFError
        return work.result()


class _Server:
    def __init__(self, context: ResidentContext) -> None:
        self._context, self._device = context, (assignment().devices or (CPU,))[0]
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._waiting = WaitingBatches(self._on_behalf)

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while work := self._work.get():
            work()

    def _listen(self) -> None:
        idle_seconds, last_used = settings.load().idle_seconds, time.monotonic()
        clients: list[threading.Thread] = []
        while time.monotonic() - last_used < idle_seconds and not self._context.is_retired():
            link: ToClient | None = links.accept(self._context.listener, _POLL_SECONDS)
            if link:
                clients.append(threading.Thread(target=self._attend, args=[link], daemon=True))
                clients[-1].start()
            if clients := [client for client in clients if client.is_alive()]:
                last_used = time.monotonic()
        self._work.put(None)

    def _on_behalf(self, tickets: list[int], work: Callable[[], T]) -> T | Exception:
        """If the GPU or an engine has failed, the process ends, and every task learns the cause."""
        try:
            with self._context.working_for(tickets):
                return work()
        except EngineError:
            raise
        except (Exception, SystemExit) as error:
            try:
                failures.require_working(self._device, error)
            except CudaError as broken:
                raise error if isinstance(error, CudaError) else broken from None
            return failures.portable(error, "The shared model")

    def _attend(self, link: ToClient) -> None:
        with contextlib.suppress(EOFError), contextlib.ExitStack() as using:
            link.send(Reply())
            while True:
                request, descriptors = link.receive_with_descriptors()
                if request.opening:
                    visit = _Visit(link, request.opening)
                    self._work.put(functools.partial(self._open, visit))
                    using.callback(self._release, visit)
                reply = functools.partial(self._reply, visit, request, descriptors)
                threading.Thread(target=reply, daemon=True).start()

    def _open(self, visit: _Visit) -> None:
        if visit.loading.set_running_or_notify_cancel():
            scorer, files, ticket = visit.opening
            files.adopt()
            model = self._on_behalf([ticket], lambda: model_of(scorer, self._device))
            if isinstance(model, Exception):
                return visit.loading.set_exception(model)
            model.users.add(visit.link)
            visit.loading.set_result(model)

    def _release(self, visit: _Visit) -> None:
        if visit.loading.cancel() or visit.loading.exception():
            return
        if calls := (model := visit.loading.result()).calls:
            cancelled = calls.leave(visit.caller)
            if not futures.wait([cancelled], _CANCEL_SECONDS).done:
                self._work.put(lambda: self._on_behalf([visit.opening.ticket], cancelled.result))
                futures.wait([cancelled])
        model.users.remove(visit.link)

    def _reply(self, visit: _Visit, request: Request, descriptors: list[int]) -> None:
        parcels, reply = list(map(Packed, descriptors)), Reply(request.number)
        with contextlib.suppress(EOFError):
            try:
                model = visit.result_of(visit.loading)
                model.most_rows = min(model.most_rows, request.most_rows)
                outcome = self._score(visit, model, parcels, reply) if parcels else None
                reply = Reply(request.number, model.most_rows, model.width or _PLAIN_WIDTH)
                reply = reply._replace(share_for_cores=decoder.share_for_cores(self._device))
                if model.calls:
                    reply = reply._replace(work=visit.caller.new_work())
                if isinstance(outcome, Fault):
                    visit.send(reply._replace(problem=outcome))
                else:
                    visit.send(reply, outcome)
            except Exception as error:
                visit.send(reply._replace(problem=failures.portable(error, "The shared model")))

    def _score(
        self, visit: _Visit, model: Model, parcels: list[Packed], reply: Reply
    ) -> Answer | Fault:
        if not model.calls:
            return self._score_in_turn(visit, model, parcels)
        started = functools.partial(visit.send, reply._replace(only_started=True))
        batches = unpacked(parcels, model.target)
        try:
            outcome = model.answer_among(visit.caller, visit.opening.scorer, batches, started)
        except (CudaError, EngineError) as error:
            self._work.put(functools.partial(_raise, error))
            return visit.result_of(Future())  # it learns the cause once this process has gone
        return outcome.portable("The shared model") if isinstance(outcome, Fault) else outcome

    def _score_in_turn(self, visit: _Visit, model: Model, parcels: list[Packed]) -> Answer | Fault:
        for may_merge in (True, False):
            answers = []
            # Unpacked again for the second try, since the model may have changed its input.
            for batch in unpacked(parcels, model.target):
                answer = self._waiting.add(model, visit.opening, batch, may_merge)
                self._work.put(self._waiting.score_next)
                if isinstance(outcome := visit.result_of(answer), Fault):
                    return outcome
                if outcome is None:
                    break
                answers.append(outcome)
            else:
                break
        return Answer.joined(answers)


def _raise(error: Exception) -> NoReturn:
    raise error
