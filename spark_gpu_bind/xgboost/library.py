"""The installed XGBoost: what it can do, and that it really uses the device that it was given."""

import contextlib
import ctypes
import importlib.util
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from packaging.version import Version

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import NumpyFormat, import_library, open_format
from spark_gpu_bind.errors import DeviceMismatchError, NoGpuError, PreflightError, SettingError
from spark_gpu_bind.gang.placement import MISSING_NCCL

if TYPE_CHECKING:
    from xgboost import Booster, DMatrix

_FALLBACKS = r"(?s).*(mismatched devices|No visible GPU|Device is changed|not compiled with CUDA)"


def xgboost() -> ModuleType:
    """The module, imported now. Raises SettingError if it is absent or too old."""
    library: ModuleType = import_library(
        "xgboost", "Install spark-gpu-bind's cu12, cu13 or cpu extra."
    )
    require_version(library, (2, 1), "spark_gpu_bind.xgboost")
    return library


def is_at_least(library: ModuleType, least: tuple[int, int]) -> bool:
    """A development build counts as its release."""
    return Version(library.__version__).release >= least


def require_version(library: ModuleType, least: tuple[int, int], feature: str) -> None:
    """Raises SettingError, naming `feature`, if XGBoost is older than `least`."""
    if not is_at_least(library, least):
        raise SettingError(
            f"{feature} needs XGBoost {least[0]}.{least[1]} or newer, and this is "
            f"{library.__version__}. Upgrade it on the driver and the executors."
        )


def load_booster(saved: bytes) -> "Booster":
    """A Booster on the CPU. Raises SettingError if this XGBoost would misread it."""
    library = xgboost()
    # Older versions read the list of base scores as 0.5, and predict other numbers without a word.
    if re.search(rb'(?s)base_score(SL.{8}|":\s*")\[', saved):
        require_version(library, (3, 1), "A model that XGBoost 3.1 or newer saved")
    booster: Booster = library.Booster(model_file=bytearray(saved))
    return booster


def array_format(device: Device) -> NumpyFormat:
    """CuPy or NumPy. Raises NoGpuError if XGBoost cannot use the device."""
    if device.is_gpu and not xgboost().build_info()["USE_CUDA"]:
        raise NoGpuError(
            "device is 'cuda', but this XGBoost was built without CUDA and would run on the CPU. "
            "Install spark-gpu-bind's cu12 or cu13 extra, or pass device='cpu'."
        )
    return open_format("cupy" if device.is_gpu else "numpy", device)


def nccl_wheel() -> str | None:
    """The library in the nvidia-nccl wheel, if that is installed."""
    try:
        package = importlib.util.find_spec("nvidia.nccl.lib")
    except ImportError:
        return None
    folders = (package and package.submodule_search_locations) or ()
    return next((str(f) for each in folders for f in sorted(Path(each).glob("libnccl.so*"))), None)


def require_nccl() -> None:
    """Raises PreflightError unless XGBoost has NCCL built in, or will find it."""
    build = xgboost().build_info()
    found = build["USE_NCCL"] and (not build.get("USE_DLOPEN_NCCL") or nccl_wheel())
    if build["USE_NCCL"]:
        with contextlib.suppress(OSError):
            found = found or ctypes.CDLL("libnccl.so.2")
    if not found:
        raise PreflightError(f"XGBoost needs NCCL for several GPUs, and finds none. {MISSING_NCCL}")


def require_on(device: Device, booster: "Booster") -> None:
    """Raises DeviceMismatchError if XGBoost has put the booster elsewhere."""
    actual = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if actual != str(device):
        raise DeviceMismatchError(
            f"XGBoost put the model on {actual}, but the task's data is on {device} "
            f"({device.uuid}). `spark-gpu-bind doctor` checks that the build fits the driver."
        )


@contextlib.contextmanager
def refusing_fallback(device: Device) -> Iterator[None]:
    """XGBoost only warns when it changes device, from a callback that cannot raise."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _FALLBACKS)
        yield
    for warning in caught:
        if re.match(_FALLBACKS, str(warning.message)):
            raise DeviceMismatchError(f"XGBoost did not stay on {device}: {warning.message}")
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


@contextlib.contextmanager
def explaining_hidden_gpus() -> Iterator[None]:
    """Turn a CUDA build's failure on the CPU into a NoGpuError that says what to change."""
    try:
        yield
    except ValueError as error:
        if "cudaErrorNoDevice" not in str(error):
            raise
        raise NoGpuError(
            "This CUDA build of XGBoost wants a GPU even on the CPU, as version 3.4 does for its "
            "multi-class metrics, and the task has none. Install xgboost-cpu, give tasks a GPU, "
            "or pass disable_default_eval_metric=True."
        ) from None


def stored_categories(source: "Booster | DMatrix") -> dict[int, list[object]]:
    """The pandas categories that it remembers, by column. XGBoost keeps them from version 3.1."""
    if not hasattr(source, "get_categories") or source.get_categories().empty():
        return {}
    columns = enumerate(source.get_categories(export_to_arrow=True).to_arrow() or ())
    return {slot: values.to_pylist() for slot, (_, values) in columns if values is not None}


def with_categories_of(donor: "Booster | None", booster: "Booster") -> "Booster":
    """A copy of `booster` that remembers the donor's categories, or none."""
    model = json.loads(booster.save_raw("json"))
    trees = model["learner"]["gradient_booster"]
    trees = trees.get("gbtree", trees)["model"]
    trees["cats"] = {key: [] for key in trees["cats"]}
    if donor is not None:
        given = json.loads(donor.save_raw("json"))
        trees["cats"] = given["learner"]["gradient_booster"]["model"]["cats"]
    return load_booster(json.dumps(model).encode())


def load_for_category_codes(saved: bytes) -> "Booster":
    """A booster that remembers pandas categories refuses to train on their codes."""
    booster = load_booster(saved)
    return with_categories_of(None, booster) if stored_categories(booster) else booster
