"""The part of a card that spark-rapids keeps in the executor's JVM, as the driver planned it."""

import os
from typing import NamedTuple

SHARE_SETTING = "spark.gpuBind.rapidsShare"
POOL_VARIABLE = "_SPARK_GPU_BIND_RAPIDS_POOL"
# Set where Python needs the card as well as the JVM, so that an exclusive one cannot do.
SHARING_VARIABLE = "_SPARK_GPU_BIND_RAPIDS_SHARES_CARD"


class RapidsPool(NamedTuple):
    """It takes `fraction` of the card and `extra` bytes. The driver does not know the card."""

    fraction: float = 0.0
    extra: int = 0

    def __str__(self) -> str:
        return f"{self.fraction:g} {self.extra}"

    def size(self, card_bytes: int) -> int:
        return min(max(int(self.fraction * card_bytes) + self.extra, 0), card_bytes)

    def share(self, card_bytes: int) -> float:
        return self.size(card_bytes) / card_bytes if card_bytes else self.fraction


def planned() -> RapidsPool | None:
    """None unless the session was started with this package's settings for spark-rapids."""
    if not (text := os.environ.get(POOL_VARIABLE)):
        return None
    fraction, extra = text.split()
    return RapidsPool(float(fraction), int(extra))


def exclusive_refusal(gpu: object) -> str:
    return (
        f"{gpu} is in exclusive-process mode, so spark-rapids in the executor's JVM would keep "
        "every Python task off it. Use default compute mode (nvidia-smi -c DEFAULT) or MPS. If "
        f"Python tasks need no GPU, set {SHARE_SETTING} to 1."
    )
