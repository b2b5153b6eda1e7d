"""Moving arrays between the host and a device, as NumPy, CuPy or PyTorch arrays."""

import abc
import contextlib
import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeGuard, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from spark_gpu_bind import settings
from spark_gpu_bind.binding import assignment
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import arrays
from spark_gpu_bind.data.protocols import Array, CupyArray, Event, HostArray, Tensor
from spark_gpu_bind.errors import DataError, DeviceMismatchError, NoGpuError, SettingError

Format = Literal["torch", "cupy", "numpy"]
FORMATS: tuple[Format, ...] = get_args(Format)


class Ragged(NamedTuple):
    """Rows of several lengths, end to end, so that one copy takes them to the device."""

    values: HostArray
    lengths: list[int | None]  # None for a null row

    def rows(self, values: Array | None = None) -> list[Array | None]:
        """An array for each row, as views of `values`, which may be a copy on a device."""
        values = self.values if values is None else values
        ends = zip(self.lengths, accumulate(n or 0 for n in self.lengths), strict=True)
        return [None if length is None else values[end - length : end] for length, end in ends]


class Arriving(abc.ABC):
    """An array that gets to the device beside the model's work."""

    @abc.abstractmethod
    def finished(self) -> Array: ...


@dataclass(frozen=True)
class Uploading(Arriving):
    """A copy to the device that runs beside the model, on a stream of its own."""

    array: Array
    host: HostArray
    arrival: Event

    def finished(self) -> Array:
        self.arrival.synchronize()
        return self.array

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # a failed GPU is reported by the next call
            self.finished()  # neither end's memory may be reused before that


Staged = HostArray | Ragged | Arriving | list[object]
_NESTING = (np.ndarray, list)


def fits_a_device(value: object) -> TypeGuard[HostArray]:
    """Numbers do. No device's library has masks, so a masked array stays on the host."""
    if not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
        return False
    names = value.dtype.names or ("",)
    return value.dtype.kind in "biufc" or names[0].startswith("torch.")


def _of_its_own_shape(elements: pa.Array | None, name: str) -> object:
    """A row of a nested array: one array if it is a rectangle, and else a list of its parts."""
    if elements is None:
        return None
    if not arrays.is_list(elements.type):
        return arrays.to_numpy(pa.chunked_array([elements]), name, None if len(elements) else ())
    parts: list[Any] = [_of_its_own_shape(part.values, name) for part in elements]
    shapes = {getattr(part, "shape", None) for part in parts}
    if None in shapes or len(shapes) > 1:
        return parts
    return np.array(parts, arrays.numeric_dtype(elements.type))


def import_library(name: str, remedy: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise  # installed, but broken: its own error says more
        raise NoGpuError(f"{name} is not installed here. {remedy}") from None


class NumpyFormat:
    """Arrays stay on the host; the other formats build on this one."""

    library: ModuleType = np

    def __init__(self, device: Device) -> None:
        self.device = device
        self._pin = device.is_gpu and settings.load().pinned_memory

    def staging(self, shape: arrays.Shape, dtype: DTypeLike) -> HostArray:
        """Host memory to gather a batch in: pinned and reused, where the host allows it."""
        if self._pin and all(shape):
            try:
                return self._pinned(shape, dtype)
            except (RuntimeError, MemoryError):
                self._pin = False  # only slower: WSL2 and some containers limit pinned memory
        return np.empty(shape, dtype)

    def _pinned(self, shape: arrays.Shape, dtype: DTypeLike) -> HostArray:
        return np.empty(shape, dtype)

    def stage(
        self,
        column: pa.ChunkedArray,
        name: str,
        shape: Sequence[int] | None = None,
        ragged: bool = False,
    ) -> Staged:
        """Numbers as a host array; text and other values as a list. `ragged` is for arrays."""
        if arrays.numeric_dtype(column.type) is None:
            return list(column.to_pylist())
        if ragged and arrays.is_list(column.type):
            try:
                return self._ragged(column, name)
            except DataError:
                if not arrays.is_list(column.type.value_type):
                    raise
            return [_of_its_own_shape(row.values, name) for row in column]
        known = None if shape is None else tuple(shape)
        return arrays.to_numpy(column, name, known, allocate=self.staging)

    def _ragged(self, column: pa.ChunkedArray, name: str) -> Ragged:
        elements = pc.list_flatten(column)
        values = arrays.to_numpy(elements, name, None if len(elements) else (), None, self.staging)
        return Ragged(values, pc.list_value_length(column).to_pylist())

    def upload(self, staged: Staged) -> Any:
        """The library's array on the device; for ragged rows, a list of them."""
        if isinstance(staged, Arriving):
            return staged.finished()
        if isinstance(staged, Ragged):
            return staged.rows(self._upload(staged.values))
        if isinstance(staged, list):
            return [self.upload(row) if isinstance(row, _NESTING) else row for row in staged]
        return self._upload(staged) if fits_a_device(staged) else staged

    def start_upload(self, staged: Staged) -> Staged:
        """Something for `upload`, whose copy to a GPU is under way if it is a plain array."""
        if self._pin and fits_a_device(staged) and staged.size and staged.flags.c_contiguous:
            return self._start_upload(staged)
        return staged

    def adopt(self, parts: Sequence[Array]) -> Array:
        """Complete CuPy arrays of this device, copied into one. Their memory is then free."""
        raise SettingError("format='numpy' takes no arrays from a GPU. Use 'torch' or 'cupy'.")

    def _upload(self, host: HostArray) -> Array:
        return host

    def _start_upload(self, host: HostArray) -> Staged:
        return host


class CupyFormat(NumpyFormat):
    def __init__(self, device: Device) -> None:
        if not device.is_gpu:
            raise SettingError("format='cupy' needs a GPU. On the CPU, use 'numpy' or 'torch'.")
        super().__init__(device)
        self.library = import_library(
            "cupy", "Install spark-gpu-bind's cu12 or cu13 extra, or pass device='cpu'."
        )

    def _pinned(self, shape: arrays.Shape, dtype: DTypeLike) -> HostArray:
        size = int(np.prod(shape))
        memory = self.library.cuda.alloc_pinned_memory(size * np.dtype(dtype).itemsize)
        return np.frombuffer(memory, dtype, size).reshape(shape)

    def _upload(self, host: HostArray) -> Array:
        with self.library.cuda.Device(self.device.ordinal):
            order = "C" if host.flags.c_contiguous else "F"
            array: CupyArray = self.library.empty(host.shape, host.dtype, order)
            if host.size:
                array.set(host)
            return array

    def adopt(self, parts: Sequence[Array]) -> Array:
        with self.library.cuda.Device(self.device.ordinal):
            whole: Array = self.library.concatenate(parts)
            self.library.cuda.get_current_stream().synchronize()
            return whole

    @functools.cached_property
    def _copies(self) -> Any:
        return self.library.cuda.Stream(non_blocking=True)

    def _start_upload(self, host: HostArray) -> Uploading:
        with self.library.cuda.Device(self.device.ordinal):
            array = self.library.empty(host.shape, host.dtype)
            # Work that is still queued may use the memory that the pool has just handed out.
            self._copies.wait_event(self.library.cuda.get_current_stream().record())
            array.set(host, self._copies)
            return Uploading(array, host, self._copies.record())


class TorchFormat(NumpyFormat):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.library = import_library("torch", "Install it on the executors.")
        if device.is_gpu and not self.library.cuda.is_available():
            raise NoGpuError(
                f"PyTorch {self.library.__version__} cannot use this task's GPU. Install a CUDA "
                "build that the driver supports, or pass device='cpu'."
            )

    def _pinned(self, shape: arrays.Shape, dtype: DTypeLike) -> HostArray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = self.library.empty(size, dtype=self.library.uint8, pin_memory=True)
        return np.asarray(memory.numpy().view(dtype).reshape(shape))

    def _upload(self, host: HostArray) -> Array:
        return self._tensor(host).to(str(self.device))

    def adopt(self, parts: Sequence[Array]) -> Array:
        whole: Array = self.library.cat(list(map(self.library.from_dlpack, parts)))
        self.library.cuda.current_stream(str(self.device)).synchronize()
        return whole

    def _tensor(self, host: HostArray) -> Tensor:
        """Undoes `as_bits`."""
        (name,) = host.dtype.names or ("",)
        tensor: Tensor = self.library.from_numpy(host.view(f"i{host.itemsize}") if name else host)
        return tensor.view(getattr(self.library, name.removeprefix("torch."))) if name else tensor

    @functools.cached_property
    def _copies(self) -> Any:
        return self.library.cuda.Stream(str(self.device))

    def _start_upload(self, host: HostArray) -> Uploading:
        source = self._tensor(host)
        array = self.library.empty_like(source, device=str(self.device))
        # Work that is still queued may use the memory that the pool has just handed out.
        self._copies.wait_stream(self.library.cuda.current_stream(array.device))
        with self.library.cuda.stream(self._copies):
            array.copy_(source, non_blocking=True)
        return Uploading(array, host, self._copies.record_event())


def format_named(name: object) -> Format:
    return FORMATS[FORMATS.index(settings.choice("format", name, FORMATS))]


def open_format(name: str, device: Device) -> NumpyFormat:
    kinds = {"numpy": NumpyFormat, "cupy": CupyFormat, "torch": TorchFormat}
    return kinds[format_named(name)](device)


def location(value: object) -> str | None:
    """Where a tensor or a CuPy array lives, as "cuda:0" or "cpu". None for plain host values."""
    if isinstance(value, type | np.ndarray):
        return None
    device = getattr(value, "device", None)
    if type(value).__module__.startswith("cupy") and device is not None and hasattr(device, "id"):
        return f"cuda:{device.id}"
    return str(device) if type(device).__module__ == "torch" else None


def require_on(device: Device, value: object, what: str, remedy: str) -> None:
    if (actual := location(value)) not in (None, str(device)):
        owner = f"{device} ({device.uuid})" if device.is_gpu else "cpu"
        raise DeviceMismatchError(
            f"{what} is on {actual}, but the task's data is on {owner}. {remedy}"
        )


def require_within_task(device: Device, value: object, what: str, remedy: str) -> None:
    """As `require_on`, for a model that may span all of the task's GPUs."""
    bound = assignment.current() if device.is_gpu else None
    if location(value) not in (bound.devices if bound else ()):
        require_on(device, value, what, remedy)


def as_bits(tensor: Tensor) -> HostArray:
    """A host tensor whose type NumPy lacks, as records whose one field has that type's name."""
    kind = np.dtype([(str(tensor.dtype), f"i{tensor.element_size()}")])
    raw = getattr(importlib.import_module("torch"), f"int{8 * kind.itemsize}")
    return np.asarray(tensor.detach().contiguous().view(raw).numpy().view(kind))


def download(value: Any) -> Any:
    if location(value) is None:
        return value
    if hasattr(value, "detach"):
        narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if narrow else value).detach().cpu().numpy()
    return value.get()
