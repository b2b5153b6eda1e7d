"""The SPARK_GPU_BIND_* environment variables, and checks for arguments that people type."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import index
from typing import Any, Literal, NewType, SupportsIndex, TypeVar, cast, get_args

from spark_gpu_bind.errors import SettingError, did_you_mean

PREFIX = "SPARK_GPU_BIND_"
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")

Mode = Literal["isolate", "select"]
AddressReading = Literal["auto", "index", "position"]
MaskStyle = Literal["uuid", "index"]
LogLevel = Literal["off", "debug", "info", "warning"]
DeviceKind = Literal["cuda", "cpu"]
Share = NewType("Share", float)
Word = TypeVar("Word", bound=str)


@dataclass(frozen=True)
class Settings:
    """Field `x` is read from SPARK_GPU_BIND_X. docs/settings.md describes each."""

    mode: Mode = "isolate"
    resource: str = "gpu"
    addresses: AddressReading = "auto"
    mask_style: MaskStyle = "uuid"
    hide_from_cpu_tasks: bool = True
    idle_seconds: float = 120.0
    idle_memory: Share = Share(0.1)
    memory_share: bool = False
    task_gpus: Share = Share(0)
    health_check: bool = True
    metrics_dir: str = ""
    wait_seconds: float = 30.0
    numa: bool = True
    lease: bool = False
    lease_dir: str = "/tmp/spark-gpu-bind-leases"
    cache_size: int = 4
    pinned_memory: bool = True
    nccl_check: bool = True
    preload: str = ""
    chain_daemon: str = ""
    chain_worker: str = ""
    driver_guard: bool = True
    planner_rules: bool = True
    head_start: bool = True
    log: LogLevel = "off"

    def resource_among(self, names: Iterable[str]) -> str:
        """Spark's spelling of the GPU resource. Spark minds letter case, and settings do not."""
        alike = {name for name in names if name.lower() == self.resource.lower()}
        if len(alike) > 1 and self.resource not in alike:
            raise SettingError(
                f"{PREFIX}RESOURCE is {self.resource!r}, which fits Spark's resources "
                f"{sorted(alike)}. Spell it as one of them."
            )
        return alike.pop() if len(alike) == 1 else self.resource

    def resource_in_conf(self, keys: Iterable[str]) -> str:
        """As `resource_among`, for the resources that these Spark settings give amounts of."""
        amounts = (re.fullmatch(r"spark\.\w+\.resource\.(.+)\.amount", key) for key in keys)
        return self.resource_among(found[1] for found in amounts if found)


def load(environ: Mapping[str, str] | None = None) -> Settings:
    """Read the settings, refusing unknown names and bad values."""
    environ = os.environ if environ is None else environ
    known = {PREFIX + field.name.upper(): field for field in fields(Settings)}
    values: dict[str, Any] = {}
    for name in environ:
        if not name.upper().startswith(PREFIX):
            continue
        if name.upper() not in known:
            hint = did_you_mean(name, known)
            raise SettingError(f"{name} is not a setting.{hint} Correct it or remove it.")
        field = known[name.upper()]
        if text := environ[name].strip():
            value = _parse(name, text, field.type)
            if values.setdefault(field.name, value) != value:
                raise SettingError(
                    f"{name.upper()} is set twice, in two letter cases, to different values. "
                    "Remove one."
                )
    return Settings(**values)


def _parse(name: str, text: str, kind: object) -> object:
    if allowed := get_args(kind):
        return choice(name, text, allowed)
    if kind is bool:
        return flag(name, text)
    if kind is str:
        return text
    try:
        number: object = int(text) if kind is int else float(text)
    except ValueError:
        number = text
    if kind is Share:
        return share(name, number)
    return count(name, number) if kind is int else seconds(name, number)


def choice(name: str, value: object, allowed: Sequence[Word]) -> Word:
    word = str(value).strip().lower()
    if word not in allowed:
        hint = did_you_mean(word, allowed)
        raise SettingError(f"{name} is {value!r}; use one of: {', '.join(allowed)}.{hint}")
    return cast(Word, word)


def flag(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise SettingError(f"{name} is {value!r}; use true or false.")
    return word in _TRUE


def count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or index(value) < least:
        raise SettingError(f"{name} is {value!r}; use a whole number of at least {least}.")
    return index(value)


def seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise SettingError(f"{name} is {value!r}; use a number of seconds above 0.")
    return float(value)


def share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise SettingError(f"{name} is {value!r}; use a number from 0 to 1, such as 0.05 for 5%.")
    return float(value)


def device_kind(value: object) -> DeviceKind:
    """Normalise a `device` argument to "cuda" or "cpu"."""
    word = str(value).strip().lower()
    if word.startswith(("cuda:", "gpu:")):
        raise SettingError(
            f"device is {value!r}, but Spark chooses each task's GPU. Use device='cuda'."
        )
    kinds: tuple[DeviceKind, ...] = get_args(DeviceKind)
    return choice("device", "cuda" if word == "gpu" else value, kinds)
