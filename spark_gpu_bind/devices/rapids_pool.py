"""The part of a card that spark-rapids keeps in the executor's JVM, as the driver planned it."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from spark_gpu_bind import processes

SHARE_SETTING = "spark.gpuBind.rapidsShare"
POOL_VARIABLE = "_SPARK_GPU_BIND_RAPIDS_POOL"
# Set where Python needs the card as well as the JVM, so that an exclusive one cannot do.
SHARING_VARIABLE = "_SPARK_GPU_BIND_RAPIDS_SHARES_CARD"
_UNPLANNED = (
    "spark-rapids runs in the executor's JVM, and by default its pool takes all of the card. Build "
    "the session with configure(), or use `spark-gpu-bind conf PLATFORM --rapids-share 0.5`."
)
_UNPOOLED = (
    "spark-rapids runs in the executor's JVM with no pool, so nothing limits what it takes. Remove "
    f"spark.rapids.memory.gpu.pool=NONE, and it is held to {SHARE_SETTING} of the card."
)


class RapidsPool(NamedTuple):
    """It takes `fraction` of the card and `extra` bytes. The driver does not know the card."""

    fraction: float = 0.0
    extra: int = 0

    @classmethod
    def parse(cls, text: str) -> "RapidsPool":
        fraction, extra = text.split()
        return cls(float(fraction), int(extra))

    def __str__(self) -> str:
        return f"{self.fraction:g} {self.extra}"

    def size(self, card_bytes: int) -> int:
        return min(max(int(self.fraction * card_bytes) + self.extra, 0), card_bytes)

    def share(self, card_bytes: int) -> float:
        return self.size(card_bytes) / card_bytes if card_bytes else self.fraction


def planned() -> RapidsPool | None:
    """None unless the session was started with this package's settings for spark-rapids."""
    return RapidsPool.parse(text) if (text := os.environ.get(POOL_VARIABLE)) else None


def held_bytes(card_bytes: int) -> int:
    return (planned() or RapidsPool()).size(card_bytes)


def is_in_this_executor() -> bool:
    """Whether spark-rapids has started on a GPU in the JVM that this process descends from."""
    with contextlib.suppress(OSError):
        return b"cudfjni" in Path(f"/proc/{processes.enclosing_jvm()}/maps").read_bytes()
    return False


def advice(card_bytes: int) -> str:
    """For a task that has run out of memory. Empty where spark-rapids is not there."""
    if (pool := planned()) is None:
        return _UNPLANNED if is_in_this_executor() else ""
    if pool == RapidsPool():
        return _UNPOOLED
    return (
        f"spark-rapids keeps about {pool.share(card_bytes):.0%} of the card as its pool, in the "
        f"executor's JVM. To leave Python more, lower {SHARE_SETTING}, or your own pool setting."
    )


def exclusive_refusal(gpu: object) -> str:
    return (
        f"{gpu} is in exclusive-process mode, so spark-rapids in the executor's JVM would keep "
        "every Python task off it. Use default compute mode (nvidia-smi -c DEFAULT) or MPS. If "
        f"Python tasks need no GPU, set {SHARE_SETTING} to 1."
    )
