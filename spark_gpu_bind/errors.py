"""One exception per cause. Every message names the cause and the remedy."""

import difflib
from collections.abc import Iterable
from typing import Literal

RankFailureKind = Literal["raised", "died", "stalled"]


class GpuBindError(RuntimeError):
    """Base class of every error that this package raises."""


class SettingError(GpuBindError, ValueError):
    """A setting or an argument is misspelt or out of range."""


class AddressError(GpuBindError):
    """A GPU address or mask names no GPU, or more than one."""


class GpuFailedError(AddressError):
    """The task's address names a card that is lost, awaits a reset or has bad memory."""


class NoGpuError(GpuBindError):
    """GPU work was asked for where there is no GPU, or no GPU build of a library."""


class GpuBusyError(GpuBindError):
    """An exclusive-process GPU is held by another process."""


class GpuMemoryError(GpuBindError):
    """The work does not fit in the GPU's memory."""


class NotBoundError(GpuBindError):
    """The calling code is not in a task that the hook or `on_gpu` has bound."""


class CudaError(GpuBindError):
    """A call to the CUDA driver failed.

    Args:
        message: Which call failed, and what that means.
        code: The driver's CUresult, such as 46 for a GPU that is busy. It is also an attribute.
    """

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class CudaAlreadyStartedError(GpuBindError):
    """CUDA started before the mask was set, so the mask can have no effect."""


class ProtocolError(GpuBindError):
    """Spark sent a task in a form that the hook cannot read."""


class DeviceMismatchError(GpuBindError):
    """A model, a batch or a thread is on another device than the task's."""


class PreflightError(GpuBindError):
    """The cluster cannot run the ranks that were asked for."""


class TrackerError(GpuBindError):
    """XGBoost's tracker did not start, or did not finish."""


class DataError(GpuBindError, ValueError):
    """A column is absent, or has a type or a value that cannot be used."""


class ScoringError(GpuBindError):
    """`prepare`, a shared model or a resumable job failed. The message holds the traceback."""


class EngineError(GpuBindError):
    """A model can answer no more calls. Its process ends, and Spark's retry loads it again."""


class ModelFileError(GpuBindError):
    """A model or a checkpoint cannot be written or read."""


class OutputError(GpuBindError):
    """`write_resumable` finds something else in its output, or another writer, or cannot write."""


class AuditError(GpuBindError):
    """An audit found a problem, or could not be run."""


class RankError(GpuBindError):
    """A rank of `run`, or of a fit, failed.

    Args:
        message: What happened, with the rank's traceback if it has one.

    Attributes:
        rank: The rank that failed first, or None if that is unknown.
        host: Its host, if known.
        gpu: Its GPU, if known.
        kind: "raised" for an exception, "died" for a crash or a kill, or "stalled".
    """

    def __init__(
        self,
        message: str,
        rank: int | None = None,
        host: str = "",
        gpu: str = "",
        kind: RankFailureKind = "raised",
    ) -> None:
        super().__init__(message)
        self.rank, self.host, self.gpu, self.kind = rank, host, gpu, kind


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    closest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[closest[0]]!r}?" if closest else ""
