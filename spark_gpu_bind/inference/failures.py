"""Tell a row's fault from the GPU's, count the first kind, and put each in words."""

import re
import reprlib
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_gpu_bind import errors
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.devices import contexts, libcuda
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.errors import CudaError, DataError, GpuBindError, GpuMemoryError, ScoringError

MESSAGE_CHARACTERS = 500
OF_PIECES = b"spark_gpu_bind.pieces"  # in the metadata of a table of them: see pieces.py
_COLUMNS_SHOWN = 5
_FEW_ERRORS = 10  # by default, so that a partition of three rows cannot end a long job
_ENOUGH_TO_JUDGE = 1000  # errors, before a partition's end
_FROM_CUDA = re.compile(r"CUDA (error:|failure)|cudaError[A-Z]|CUDA_ERROR_")


@dataclass(frozen=True)
class BadRows:
    """What to do with them. `report` puts each result in a struct, beside its row's error."""

    skip_nulls: bool = False
    max_share: float | None = None
    report: bool = False

    def to_try(self, table: pa.Table) -> NDArray[np.bool_]:
        chosen = np.ones(table.num_rows, bool)
        for column in table.columns if self.skip_nulls and table.num_rows else ():
            chosen &= column.is_valid().to_numpy()
        return chosen


class Fault(NamedTuple):
    """An error that fewer rows, or other rows, may not meet."""

    error: Exception
    message: str
    out_of_memory: bool
    row: int | None = None  # where the model is called for each

    def portable(self, who: str) -> "Fault":
        return self._replace(error=portable(self.error, who))


@dataclass
class Tally:
    max_share: float | None
    rows: int = 0
    errors: int = 0
    first: str = ""

    def add(self, scored: int, errors: dict[int, str], shown: dict[int, str]) -> None:
        self.rows, self.errors = self.rows + scored, self.errors + len(errors)
        if errors and not self.first:
            self.first = f"{shown[min(errors)]}: {errors[min(errors)]}"
        if self.errors >= _ENOUGH_TO_JUDGE:
            self.require_few_errors()

    def require_few_errors(self) -> None:
        share = self.max_share
        if self.errors > (max(_FEW_ERRORS, self.rows / 2) if share is None else share * self.rows):
            raise DataError(
                f"{self.errors} of a partition's {self.rows} rows failed. Correct the model "
                f"or the rows, or raise `max_error_share`. The first was {self.first}"
            )


def fault(error: Exception, device: Device) -> Fault:
    """Raises `error` if other rows would fail too, and CudaError if the GPU has failed."""
    if out_of_memory := device.is_gpu and is_out_of_memory(error):
        if libcuda.started() and not contexts.is_open(device.ordinal):
            raise too_full(device, "a CUDA context", error) from error  # so no batch would fit
    else:
        require_working(device, error)
        own = isinstance(error, GpuBindError) and not isinstance(error, DataError)
        if own or (device.is_gpu and _FROM_CUDA.search(str(error))):
            raise error
    link: BaseException | None = error
    while link:  # their frames hold the failed call's tensors
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return Fault(error, message(error), out_of_memory)


def too_full(device: Device, what: str, error: Exception) -> GpuMemoryError:
    return GpuMemoryError(
        f"{device.name} has too little free memory for {what}. Free the card, run fewer tasks on "
        f"each GPU, or pass shared=True. {message(error)}"
    )


def require_working(device: Device, error: BaseException) -> None:
    try:
        if device.is_gpu:
            libcuda.synchronize()
    except CudaError as broken:
        raise CudaError(
            f"{device.name} ({device.uuid}) can do no more work for this task. {broken} The model "
            f"raised {message(error)}\nCheck the card. After a device-side assert, check the rows "
            "for an index that is out of range.",
            broken.code,
        ) from error


def portable(error: BaseException, who: str) -> Exception:
    """For a process that may lack the error's class. It keeps the traceback, as text."""
    if isinstance(error, GpuBindError) and type(error).__module__ == errors.__name__:
        return error
    return ScoringError(f"{who} failed.\n{''.join(traceback.format_exception(error))}")


def with_row(error: Exception, shown: str) -> Exception:
    error.add_note(
        f"Scoring raises this for the row {shown}. predict_udf can go on past such rows: "
        "pass error_col to with_column, or skip_nulls=True for nulls."
    )
    return error


def message(error: BaseException) -> str:
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    text = "; ".join([f"{type(error).__name__}: {error}", *map(message, causes)])
    text = text[:MESSAGE_CHARACTERS]
    return text.encode(errors="replace").decode()  # Arrow takes no lone surrogates


def of_piece(text: str, number: int) -> str:
    ending = f" (piece {number})"
    return text[: MESSAGE_CHARACTERS - len(ending)] + ending


def are_pieces(table: pa.Table) -> bool:
    return OF_PIECES in (table.schema.metadata or ())


def shortened(row: pa.Table) -> str:
    if are_pieces(row):
        return of_piece(row["row"][0].as_py(), row["number"][0].as_py())
    try:
        return in_words(row.column_names, (values[0].as_py() for values in row.columns))
    except (ValueError, OverflowError):  # as for a text that is not UTF-8
        return "whose values Python cannot hold"


def in_words(names: Sequence[str], values: Iterable[object]) -> str:
    shown = zip(names[:_COLUMNS_SHOWN], values, strict=False)
    text = ", ".join(f"{name} = {_SHORT.repr(value)}" for name, value in shown)
    return text + (", ..." if len(names) > _COLUMNS_SHOWN else "")


class _Short(reprlib.Repr):
    """Python's own would first spell out the whole of a file, and is slow for an array."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 120
        self.maxlevel = 2

    repr_bytes = reprlib.Repr.repr_str

    def repr_ndarray(self, array: NDArray[np.generic], level: int) -> str:
        return self.repr1(array.flat[: self.maxlist + 1].tolist(), level)


_SHORT = _Short()
