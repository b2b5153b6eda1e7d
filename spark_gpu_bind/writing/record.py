"""What all rows of one output have in common. Which rows are done, the output itself tells."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from spark_gpu_bind.errors import OutputError

FORMAT = 1


@dataclass(frozen=True)
class Record:
    key: list[str]
    version: str | None
    columns: dict[str, str]  # each one's type, in order

    @classmethod
    def parse(cls, data: bytes, path: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format"] != FORMAT:
                raise OutputError(f"{path} is from a later release. Upgrade spark_gpu_bind.")
            return cls(list(fields["key"]), fields["version"], dict(fields["columns"]))
        except (ValueError, KeyError, TypeError) as error:
            raise OutputError(
                f"{path} is damaged ({error!r}). Restore it, or name a new output."
            ) from None

    def as_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @property
    def digest(self) -> str:
        terms = [sorted(self.key), self.version, sorted(self.columns.items())]
        return hashlib.sha256(json.dumps(terms).encode()).hexdigest()[:16]

    def conflict_with(self, stored: "Record") -> str:
        """The end of a sentence about the output, and a remedy; or nothing."""
        if self.version != stored.version:
            return (
                f"holds results of version={stored.version!r}, and this call has "
                f"version={self.version!r}. Name a new output for a new model"
            )
        if set(self.key) != set(stored.key):
            return f"has the key {stored.key}, and this call has {self.key}. Pass the same key"
        return column_conflict(self.columns, stored.columns)


def column_conflict(given: Mapping[str, str], stored: Mapping[str, str]) -> str:
    differences = [
        f"{name!r} is {stored.get(name, 'absent')} there and {given.get(name, 'absent')} here"
        for name in {**stored, **given}
        if stored.get(name) != given.get(name)
    ]
    if not differences:
        return ""
    return (
        f"has other columns than the function gives: {'; '.join(differences[:10])}. Select and "
        "cast the same columns in the function, or name a new output"
    )
