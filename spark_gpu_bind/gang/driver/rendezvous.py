"""The driver's part in `all_gather`, and in letting ranks finish together.

Spark's own allGather is only the fallback: an executor exits if a task is killed inside it.
"""

import time
from collections.abc import Callable

from spark_gpu_bind.gang.channel import HANDSHAKE_SECONDS, Server
from spark_gpu_bind.gang.messages import Gather, Gathered, Json, Loaded, Message, Returning

_JOIN_SECONDS = 3 * HANDSHAKE_SECONDS


class Rendezvous:
    def __init__(self, server: Server, workers: int, once_loaded: Callable[[], None]) -> None:
        self._server, self._workers, self._once_loaded = server, workers, once_loaded
        self._loaded: set[int] = set()
        self._offered: dict[int, Json] = {}
        self._returning: set[int] = set()
        self._first_offer: float | None = None
        self._through_spark = False

    @property
    def has_waiting_ranks(self) -> bool:
        return bool(self._offered)

    def receive(self, rank: int, message: Message) -> None:
        if isinstance(message, Gather):
            self._offered[rank] = message.value
            self._first_offer = self._first_offer or time.monotonic()
        elif isinstance(message, Loaded):
            self._loaded.add(rank)
            if len(self._loaded) == self._workers:
                self._once_loaded()
        elif isinstance(message, Returning):
            self._returning.add(rank)
            if len(self._returning) == self._workers:
                for each in self._returning:
                    self._server.send(each, Gathered([]))

    def answer_if_ready(self, joined: int) -> None:
        # A rank that cannot reach the driver is waiting in Spark's. Once there, all stay there.
        if self._first_offer and joined < self._workers:
            self._through_spark |= time.monotonic() > self._first_offer + _JOIN_SECONDS
        if self._through_spark or len(self._offered) == self._workers:
            values = [self._offered[rank] for rank in sorted(self._offered)]
            for rank in self._offered:
                self._server.send(rank, Gathered(None if self._through_spark else values))
            self._offered.clear()
