"""The shared model's side: a thread for each link stages batches, and the main one runs models."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

from spark_gpu_bind import links, settings
from spark_gpu_bind.binding.assignment import CPU, assignment
from spark_gpu_bind.errors import CudaError
from spark_gpu_bind.executor.resident import ResidentContext
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Packed, unpacked
from spark_gpu_bind.inference.contracts import Answer
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.model import Model, model_of
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.inference.shared import Opening, Reply, Request, ToClient
from spark_gpu_bind.inference.shared.waiting import WaitingBatches

_POLL_SECONDS = 0.1
T = TypeVar("T")


def serve(context: ResidentContext) -> None:
    """Returns when the process is retired or idle. Raises CudaError if its GPU fails."""
    _Server(context).serve()


class _Server:
    def __init__(self, context: ResidentContext) -> None:
        self._context, self._device = context, (assignment().devices or (CPU,))[0]
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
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
        """If the GPU has failed, the process ends, and every task learns the cause from that."""
        try:
            with self._context.working_for(tickets):
                return work()
        except (Exception, SystemExit) as error:
            try:
                failures.require_working(self._device, error)
            except CudaError as broken:
                raise error if isinstance(error, CudaError) else broken from None
            return failures.portable(error, "The shared model")

    def _attend(self, link: ToClient) -> None:
        with contextlib.suppress(EOFError), contextlib.ExitStack() as using:
            link.send(Reply())
            (opening, most_rows), parcels = _receive(link)
            assert opening
            self._work.put(functools.partial(self._open, opening, link, loading := Future[Model]()))
            using.callback(loading.add_done_callback, functools.partial(_release, link))
            try:
                model = _await(loading, link)
                while True:
                    model.most_rows = min(model.most_rows, most_rows)
                    _reply(link, model, self._score(link, model, opening, parcels))
                    del parcels
                    (_, most_rows), parcels = _receive(link)
            except Exception as error:
                link.send(Reply(problem=failures.portable(error, "The shared model")))

    def _open(self, opening: Opening, link: ToClient, loading: Future[Model]) -> None:
        if loading.set_running_or_notify_cancel():
            opening.files.adopt()
            model = self._on_behalf(
                [opening.ticket], lambda: model_of(opening.scorer, self._device)
            )
            if isinstance(model, Exception):
                return loading.set_exception(model)
            model.users.add(link)
            loading.set_result(model)

    def _score(
        self, link: ToClient, model: Model, opening: Opening, parcels: list[Packed]
    ) -> Answer | Fault | None:
        for may_merge in (True, False):
            answers = []
            # Unpacked again for the second try, since the model may have changed its input.
            for batch in unpacked(parcels, model.target):
                answer = self._waiting.add(model, opening, batch, may_merge)
                self._work.put(self._waiting.score_next)
                if isinstance(outcome := _await(answer, link), Fault):
                    return outcome
                if outcome is None:
                    break
                answers.append(outcome)
            else:
                break
        return Answer.joined(answers) if answers else None


def _receive(link: ToClient) -> tuple[Request, list[Packed]]:
    request, descriptors = link.receive_with_descriptors()
    return request, list(map(Parcel, descriptors))


def _reply(link: ToClient, model: Model, outcome: Answer | Fault | None) -> None:
    if isinstance(outcome, Answer):
        parcel = Parcel[Answer].of(outcome)
        link.send(Reply(model.most_rows), [parcel.descriptor])
    else:
        link.send(Reply(model.most_rows, outcome))


def _release(link: ToClient, loading: Future[Model]) -> None:
    if not (loading.cancelled() or loading.exception()):
        loading.result().users.remove(link)


def _await(work: Future[T], link: ToClient) -> T:
    while not futures.wait([work], _POLL_SECONDS).done:
        if link.is_cut():
            work.cancel()
            raise EOFError
    return work.result()
