"""What a value written to CUDA_VISIBLE_DEVICES means inside a bound process."""

import json
import warnings
from dataclasses import asdict, dataclass, field

from spark_gpu_bind.devices.masks import MASK, is_bare_uuid, is_id
from spark_gpu_bind.errors import AddressError


@dataclass(frozen=True)
class MaskRule:
    """The process may use `entries`, and nothing else. No entries means no GPU."""

    entries: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # ordinal, address or UUID -> entry
    why_empty: str = "this task was assigned no GPU"
    for_driver: bool = False
    indices: dict[str, int] = field(default_factory=dict)  # an entry that is a UUID -> NVML's index

    @property
    def mask(self) -> str:
        return ",".join(self.entries)

    @property
    def counts_by_index(self) -> bool:
        return bool(self.entries) and not is_id(self.entries[0])

    def translate(self, value: str | None, or_indices: bool = False) -> str:
        """The mask to use where code asked for `value`; None asks for no mask at all.

        `or_indices` is for code that has been told NVML's indices, and may write them back.
        """
        if value is None or value == self.mask:
            return self.mask
        words = [word for item in value.split(",") if (word := item.strip().removeprefix("+"))]
        if not words or not (words[0][0].isdigit() or is_id(words[0]) or is_bare_uuid(words[0])):
            return value  # "", "-1" and the like: the code wants no GPU
        if not self.entries:
            warnings.warn(
                f"{MASK} stays empty, and {value!r} is ignored: {self.why_empty}.", stacklevel=4
            )
            return ""
        indexed = {str(index): entry for entry, index in self.indices.items()}
        if not (or_indices and indexed.keys() >= set(words)):
            return ",".join(dict.fromkeys(self._entry(word, value) for word in words))
        by_index, by_alias = (
            [known.get(w, "") for w in words] for known in (indexed, self.aliases)
        )
        if all(by_alias) and by_alias != by_index:
            raise AddressError(
                f"{MASK}={value!r} is ambiguous. Among this task's GPUs it means "
                f"{','.join(by_alias)}, and as nvidia-smi's indices, which a library here has "
                f"used, it means {','.join(by_index)}. Write UUIDs, or give each task one GPU."
            )
        return ",".join(dict.fromkeys(by_index))

    def _entry(self, word: str, value: str) -> str:
        if is_id(word) or is_bare_uuid(word):
            typed = word.lower()
            starts = (typed,) if is_id(word) else (f"gpu-{typed}", f"mig-{typed}")
            matches = {e for a, e in self.aliases.items() if a.lower().startswith(starts)}
            if len(matches) == 1:
                return matches.pop()
        elif (alias := word.lstrip("0") or "0") in self.aliases:
            return self.aliases[alias]
        elif word in self.entries:
            return word
        numbers = ", ".join(alias for alias in self.aliases if not is_id(alias))
        raise AddressError(
            f"{MASK}={value!r} asks for a GPU that this process was not assigned. Use {numbers}, "
            "or leave the variable alone: it already names the right GPUs."
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "MaskRule":
        return cls(**json.loads(text))
