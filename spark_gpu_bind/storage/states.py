"""A rank's state as bytes. Arrays that were on a GPU come back on the reader's own device."""

import contextvars
import pickle
import sys
import types
from typing import IO, Any, Literal, Protocol

from pyspark import cloudpickle

from spark_gpu_bind.binding.assignment import CPU, Device

Form = Literal["torch", "pickle"]
_PROTOCOL = 5
_ORDINALS = 128  # all that a torch.device can hold
_reader: contextvars.ContextVar[Device] = contextvars.ContextVar("reader", default=CPU)


class Sink(Protocol):
    def write(self, data: bytes, /) -> int: ...


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, file: Sink, protocol: int = _PROTOCOL) -> None:
        super().__init__(file, protocol)  # type: ignore[no-untyped-call]

    def reducer_override(self, value: object) -> Any:
        if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
            return restore_cupy, (value.get(),)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def dump(state: object, file: Sink) -> Form:
    """torch.save writes one tensor at a time, where a pickle would hold a copy of them all."""
    if torch := sys.modules.get("torch"):
        pickling = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler)
        torch.save(state, file, pickling, _PROTOCOL)
        return "torch"
    _Pickler(file).dump(state)  # type: ignore[no-untyped-call]
    return "pickle"


def load(file: IO[bytes], form: Form, device: Device) -> object:
    _reader.set(device)
    if form == "pickle":
        return pickle.load(file)
    import torch

    # A mapping, since one device would also move a generator's state off the host, and PyTorch
    # takes no function for tensor subclasses such as FSDP's. Those are looked up by torch.device.
    names = ["cuda", *(f"cuda:{ordinal}" for ordinal in range(_ORDINALS))]
    moves = dict.fromkeys([*names, *map(torch.device, names)], str(device))
    return torch.load(file, moves, weights_only=False)


def restore_cupy(host: object) -> object:
    """Saved states name this function, so it must stay here."""
    if not _reader.get().is_gpu:
        return host
    import cupy

    return cupy.asarray(host)
