"""What this package needs of CuPy's arrays and PyTorch's tensors, without importing either."""

from typing import Protocol, Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[np.generic]


class Array(Protocol):
    """A NumPy array, a CuPy array or a tensor, on any device."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> "Array": ...


class CupyArray(Array, Protocol):
    def get(self) -> HostArray: ...
    def set(self, host: HostArray, /) -> None: ...


class Tensor(Array, Protocol):
    @property
    def dtype(self) -> object: ...
    def element_size(self) -> int: ...
    def is_floating_point(self) -> bool: ...
    def contiguous(self) -> Self: ...
    def detach(self) -> Self: ...
    def float(self) -> Self: ...
    def to(self, device: str, /) -> Self: ...
    def cpu(self) -> Self: ...
    def view(self, dtype: object, /) -> Self: ...
    def numpy(self) -> HostArray: ...


class Event(Protocol):
    """A point in a CUDA stream."""

    def synchronize(self) -> None: ...


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return _derives_from(value, "torch", "Tensor")


def is_cupy_array(value: object) -> TypeGuard[CupyArray]:
    return _derives_from(value, "cupy", "ndarray")


def _derives_from(value: object, module: str, name: str) -> bool:
    return any((kind.__module__, kind.__name__) == (module, name) for kind in type(value).__mro__)
