"""Values that outlive a task: one for each key and GPU, least recently used out first."""

import gc
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import CPU, Device, assignment
from spark_gpu_bind.devices import libcuda

T = TypeVar("T")
_values: OrderedDict[Hashable, Any] = OrderedDict()
_loading: dict[Hashable, threading.RLock] = {}
_lock = threading.Lock()


def cached(key: Hashable, load: Callable[..., T]) -> T:
    """Return the value of `load()`, or of `load(device)`, computed once per worker and GPU."""
    devices = assignment().devices or (CPU,)
    chosen = libcuda.current_ordinal() if len(devices) > 1 else None
    device = next((device for device in devices if device.ordinal == chosen), devices[0])
    return cached_on(device, key, lambda: load(device) if _wants_device(load) else load())


def cached_on(device: Device, key: Hashable, load: Callable[[], T]) -> T:
    slot = (key, device.uuid)
    with _lock:
        turn = _loading.setdefault(slot, threading.RLock())
    with turn:
        with _lock:
            if slot in _values:
                _values.move_to_end(slot)
                return cast(T, _values[slot])
        size = settings.load().cache_size
        _shrink_to(size - 1)  # first, so that the old value's GPU memory is free for the new
        try:
            value = load()
        except BaseException:
            _loading.pop(slot, None)
            raise
        with _lock:
            _values[slot] = value
        _shrink_to(size)
        return value


def _shrink_to(size: int) -> None:
    with _lock:
        surplus = list(_values)[: max(len(_values) - size, 0)]
        for slot in surplus:
            del _values[slot]
            _loading.pop(slot, None)
    if surplus:
        gc.collect()


def _wants_device(load: Callable[..., object]) -> bool:
    try:
        inspect.signature(load).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        pass
    return False
