"""How an answer's tokens are chosen. `llm_udf` describes the settings."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from decimal import Decimal

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError, did_you_mean

DEFAULT_MAX_TOKENS = 4096
_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-6, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: tuple[str, ...] = ()
    seed: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, object]) -> "Sampling":
        """Of settings that were `checked`. One that narrows the choice asks for a choice."""
        narrows = not given.keys().isdisjoint(("top_p", "top_k", "min_p"))
        return cls(**{"temperature": float(narrows), **given})  # type: ignore[arg-type]

    def for_prompt(self, tokens: list[int], context: int) -> "Sampling":
        """Its seed depends on the prompt alone, since a retry may get the rows in another order."""
        seed = None
        if self.seed is not None and self.temperature:
            digest = hashlib.sha256(repr((self.seed, tokens)).encode()).digest()
            seed = int.from_bytes(digest[:8]) >> 1
        room = min(self.max_tokens, context - len(tokens))
        return dataclasses.replace(self, max_tokens=room, seed=seed)


NAMES = [field.name for field in dataclasses.fields(Sampling)]


def require_known(names: Mapping[str, object]) -> None:
    for name in names.keys() - NAMES:
        raise SettingError(
            f"{name!r} is no sampling setting; use {', '.join(NAMES)}.{did_you_mean(name, NAMES)}"
        )


def checked(given: Mapping[str, object]) -> dict[str, object]:
    """Without those that are None. Raises SettingError."""
    return {name: _checked(name, value) for name, value in given.items() if value is not None}


def _checked(name: str, value: object) -> object:
    if name == "stop":
        texts = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(text, str) and text for text in texts):
            raise SettingError(f"stop is {value!r}; use a text or a list of texts, none empty.")
        return tuple(texts)
    if name not in _RANGES:
        least = {"max_tokens": 1, "top_k": 0, "seed": -(2**63)}[name]
        return settings.count(name, value, least)
    low, high = _RANGES[name]
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if not low <= (number := float(str(value)) if is_number else math.nan) <= high:
        raise SettingError(f"{name} is {value!r}; use a number from {low:g} to {high:g}.")
    return number
