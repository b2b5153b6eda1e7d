"""The doctor's checks of CuPy, XGBoost, PyTorch and NCCL, from metadata: nothing is imported."""

import re
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

from packaging.utils import canonicalize_name

from spark_gpu_bind.cli.doctor.findings import ERROR, OK, WARNING, Finding
from spark_gpu_bind.devices.gpu import Inventory

_FAMILIES = {
    "CuPy": (r"cupy(-cuda\d+x)?", "format='cupy' and XGBoost on a GPU need it"),
    "XGBoost": (r"xgboost(-cpu|-cu\d+)?", "the estimators need it"),
    "PyTorch": (r"torch", "format='torch' needs it"),
    "NCCL": (r"nvidia-nccl-cu\d+", "training on several GPUs needs it"),
}
_CUDA_MAJOR = re.compile(r"(?:cupy-cuda|-cu|\+cu)(1\d)")


class Package(NamedTuple):
    version: str
    requirements: tuple[str, ...] = ()


def installed() -> dict[str, Package]:
    """This interpreter's distributions, by normalised name."""
    return {
        canonicalize_name(found.name): Package(found.version, tuple(found.requires or ()))
        for found in metadata.distributions()
        if found.metadata["Name"]
    }


def _cuda_major(name: str, package: Package) -> int | None:
    """0 for a CPU build; None where the metadata does not say."""
    if name.endswith("-cpu") or "+cpu" in package.version:
        return 0
    needs = [need for need in package.requirements if need.startswith("nvidia-nccl")]
    found = _CUDA_MAJOR.search(" ".join([name, package.version, *needs]))
    return int(found[1]) if found else None


def examine(inventory: Inventory | None, packages: Mapping[str, Package]) -> Iterator[Finding]:
    """Findings about builds that are missing, doubled, or for another CUDA than the driver's."""
    driver = inventory.cuda_version // 1000 if inventory and inventory.gpus else 0
    extra = f"cu{min(driver, 13)}" if driver >= 12 else "cpu"
    majors = {}
    for family, (pattern, purpose) in _FAMILIES.items():
        names = sorted(name for name in packages if re.fullmatch(pattern, name))
        fitting = "a fitting build" if family == "PyTorch" else f"spark-gpu-bind's {extra} extra"
        if not names:
            remedy = f"Install {fitting}." if driver else ""
            yield Finding(WARNING if driver else OK, family, f"not installed; {purpose}.", remedy)
            continue
        if len(names) > 1:
            message = f"{' and '.join(names)} are both installed, and overwrite each other's files."
            yield Finding(ERROR, family, message, f"pip uninstall {' '.join(names)}; install one.")
            continue
        package = packages[names[0]]
        major, title = _cuda_major(names[0], package), f"{names[0]} {package.version}"
        if driver and major == 0:
            yield Finding(
                WARNING, family, f"{title} is a CPU build.", f"Replace it with {fitting}."
            )
        elif driver and major and major > driver:
            message = f"{title} is built for CUDA {major}, and the driver supports {driver}."
            yield Finding(ERROR, family, message, f"Update the driver, or install {fitting}.")
        else:
            yield Finding(OK, family, title + (f", for CUDA {major}" if major else ""))
        if major:
            majors[family] = major
    if len(set(majors.values())) > 1:
        listed = ", ".join(f"{family} for {major}" for family, major in majors.items())
        yield Finding(WARNING, "CUDA", f"CUDA versions are mixed: {listed}.", "Install one major.")
