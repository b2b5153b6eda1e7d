"""Values that outlive a task: one for each key and GPU, least recently used out first."""

import faulthandler
import functools
import gc
import inspect
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import CPU, Device, assignment
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory

T = TypeVar("T")


class Resource:
    """A value that is closed when it is dropped, and is not dropped while it has users."""

    def __init__(self) -> None:
        self.users: set[object] = set()

    def close(self) -> None:
        raise NotImplementedError


class Cache:
    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, object] = OrderedDict()
        self._loading: dict[Hashable, threading.RLock] = {}
        self._lock = threading.RLock()  # a signal's handler may drop values

    def get(self, device: Device, key: Hashable, load: Callable[[], T]) -> T:
        slot = (key, device.uuid)
        with self._lock:
            turn = self._loading.setdefault(slot, threading.RLock())
        with turn:
            with self._lock:
                if slot in self._values:
                    self._values.move_to_end(slot)
                    return cast(T, self._values[slot])
            size = settings.load().cache_size
            self.shrink_to(size - 1)  # first, so that the old value's memory is free for the new
            try:
                value = self._load_evicting_if_full(load)
            except BaseException:
                self._loading.pop(slot, None)
                raise
            self.shrink_to(size - 1)
            with self._lock:
                self._values[slot] = value
            return value

    def _load_evicting_if_full(self, load: Callable[[], T]) -> T:
        try:
            return load()
        except Exception as error:
            if not (is_out_of_memory(error) and (self._unused() or of_process._unused())):
                raise
        # Out here, since the traceback holds what was loaded so far.
        self.shrink_to(0)
        of_process.shrink_to(0)
        empty_pools()
        return load()

    def _unused(self) -> list[Hashable]:
        with self._lock:
            values = self._values.items()
            return [slot for slot, v in values if not (isinstance(v, Resource) and v.users)]

    def shrink_to(self, size: int) -> None:
        with self._lock:
            self._drop(self._unused()[: max(len(self._values) - size, 0)])

    def _drop(self, slots: list[Hashable]) -> None:
        for slot in slots:
            self._loading.pop(slot, None)
            if isinstance(value := self._values.pop(slot), Resource):
                value.close()
            del value
        if slots:
            gc.collect()

    def close_resources(self) -> None:
        """For a process that is about to end. If they take too long, it ends at once."""
        if slots := [slot for slot, v in list(self._values.items()) if isinstance(v, Resource)]:
            faulthandler.dump_traceback_later(settings.load().wait_seconds, exit=True, file=2)
            self._drop(slots[::-1])
            faulthandler.cancel_dump_traceback_later()


of_process = _latest = Cache()
_of_thread = threading.local()


def use(cache: Cache) -> None:
    """Have `cached` keep its values there, for this thread and for those that have not chosen."""
    global _latest
    _of_thread.cache = _latest = cache


def cached(key: Hashable, load: Callable[..., T]) -> T:
    """Load a value, such as a model, once for each worker and GPU, and keep it for later tasks.

    A worker keeps SPARK_GPU_BIND_CACHE_SIZE values, and drops the least recently used. If
    `load` runs out of GPU memory, the others are dropped too, and it is called once more.
    A scorer's `load`, model and `prepare` have values of their own, which end with that scorer.

    Args:
        key: Names the value. Calls with equal keys on one GPU get the same value.
        load: Makes the value. It is given the task's `Device` if it has a required parameter, one
            named `device`, or one whose default names a device, such as "cpu".

    Returns:
        What `load` returned, now or in an earlier task.

    Raises:
        NotBoundError: The caller is not in a bound task or process.
    """
    devices = assignment().devices or (CPU,)
    chosen = libcuda.current_ordinal() if len(devices) > 1 else None
    device = next((device for device in devices if device.ordinal == chosen), devices[0])
    cache: Cache = getattr(_of_thread, "cache", _latest)
    return cache.get(device, key, lambda: call_with_device(load, device))


def empty_pools() -> None:
    """No other library can draw on one's pool."""
    gc.collect()
    if libcuda.started():
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


def call_with_device(load: Callable[..., T], device: Device) -> T:
    """Call `load`, giving it the device if it has a parameter for one."""
    try:
        parameters = inspect.signature(load).parameters.values()
    except ValueError:  # a built-in without a signature
        return load()
    chosen_by_caller = load.keywords if isinstance(load, functools.partial) else {}
    free = [
        parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in chosen_by_caller
        and not isinstance(parameter.default, Device)
    ]
    # Any other default is left alone: `lambda path=path: ...` is how a loop binds its variable.
    wanting = (
        [parameter for parameter in free if parameter.default is parameter.empty]
        or [parameter for parameter in free if parameter.name == "device"]
        or [parameter for parameter in free if _names_a_device(parameter.default)]
    )
    if not wanting:
        return load()
    if wanting[0].kind is inspect.Parameter.POSITIONAL_ONLY:
        earlier = list(parameters)[: list(parameters).index(wanting[0])]
        return load(*(parameter.default for parameter in earlier), device)
    if wanting[0] is next(iter(parameters)) and wanting[0].kind is not wanting[0].KEYWORD_ONLY:
        return load(device)  # a wrapper may take no keywords
    return load(**{wanting[0].name: device})


def _names_a_device(value: object) -> bool:
    is_text = isinstance(value, str) or type(value).__name__ == "device"  # or a torch.device
    return is_text and re.fullmatch(r"cpu|cuda(:\d+)?", str(value)) is not None
