"""A user's function, pickled once. So tasks get one version, whatever the driver does later."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from pyspark import Accumulator, Broadcast
from pyspark.cloudpickle import CloudPickler

from spark_gpu_bind.spark import worker_internals


class Sealed:
    """It is unpickled only where it is called, so a worker that passes it on imports nothing."""

    def __init__(self, function: Callable[..., object] | None, pickled: bytes = b"") -> None:
        self._function, self._pickled = function, pickled
        self._variables: list[object] = []  # Spark must see these each time that it sends the bytes

    @property
    def pickled(self) -> bytes:
        if not self._pickled:
            pickler = _Noting(file := io.BytesIO())  # type: ignore[no-untyped-call]
            pickler.variables = []
            pickler.dump(self._function)  # type: ignore[no-untyped-call]
            self._pickled, self._variables = file.getvalue(), pickler.variables
        return self._pickled

    def accumulators(self) -> bool:
        return bool(self.pickled) and any(isinstance(v, Accumulator) for v in self._variables)

    def __reduce__(self) -> tuple[object, ...]:
        return _received, (self.pickled, self._variables)

    def opened(self) -> Callable[..., object]:
        return pickle.loads(self._pickled) if self._function is None else self._function

    def __call__(self, *arguments: object) -> object:
        return self.opened()(*arguments)


def _received(pickled: bytes, variables: list[object]) -> Sealed:
    for variable in variables:
        if isinstance(variable, Accumulator):
            worker_internals.count_in_this_task(variable)
    return Sealed(None, pickled)


class _Noting(CloudPickler):
    variables: list[object]

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Accumulator | Broadcast):
            self.variables.append(value)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]
