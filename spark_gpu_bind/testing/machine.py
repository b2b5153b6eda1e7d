"""A host with simulated GPUs: two small C libraries and a folder of state."""

import atexit
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spark_gpu_bind import settings
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.errors import GpuBindError, SettingError

MAX_GPUS, MAX_INSTANCES, MAX_CPU = 16, 7, 63
_LIBRARIES = {"cuda.c": libcuda.LIBRARY, "nvml.c": "libnvidia-ml.so.1"}


@functools.cache
def library_folder() -> Path:
    """Compile the libraries, once for each process."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise GpuBindError(
            f"The simulator needs a C compiler, and {compiler[0]!r} was not found. Install one "
            "(sudo apt-get install gcc libc6-dev), or name it in CC."
        )
    folder = Path(tempfile.mkdtemp(prefix="simulated-driver-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for source, library in _LIBRARIES.items():
        flags = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", f"-Wl,-soname,{library}"]
        paths = [str(Path(__file__).parent / "native" / source), "-o", str(folder / library)]
        built = subprocess.run([*compiler, *flags, *paths], capture_output=True, text=True)
        if built.returncode:
            raise GpuBindError(f"The simulator did not compile:\n{built.stderr}")
    return folder


@dataclass(frozen=True)
class LedgerEntry:
    event: str  # "start" (cuInit), "context", or "refused" (by exclusive mode)
    pid: int
    uuid: str | None


class SimulatedMachine:
    """Processes that are given `environment()` load the simulated driver in place of NVIDIA's.

    `speeds` makes mixed cards, which CUDA counts fastest first. `mig` maps a card to its number
    of instances. `cpus` gives each card's NUMA-local CPUs. `nvml` and `process_list` can fail,
    as they do on WSL2.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        gpus: int = 4,
        *,
        exclusive: bool = False,
        speeds: Sequence[int] | None = None,
        mig: Mapping[int, int] | None = None,
        cpus: Sequence[Sequence[int]] | None = None,
        nvml: bool = True,
        process_list: bool = True,
    ) -> None:
        mig = mig or {}
        speeds = speeds or [1] * settings.count("gpus", gpus, least=0)
        cpus = cpus or [()] * gpus
        if gpus > MAX_GPUS or len(speeds) != gpus or len(cpus) != gpus:
            raise SettingError(f"Give at most {MAX_GPUS} GPUs, and speeds and cpus for each.")
        if any(card not in range(gpus) or count > MAX_INSTANCES for card, count in mig.items()):
            raise SettingError(f"mig maps a card's index to at most {MAX_INSTANCES} instances.")
        if any(not 0 <= cpu <= MAX_CPU for local in cpus for cpu in local):
            raise SettingError(f"The simulator numbers CPUs from 0 to {MAX_CPU}.")
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(gpus)]
        self.mig_uuids = {
            card: [f"MIG-{uuid.uuid4()}" for _ in range(count)] for card, count in mig.items()
        }

        def line(card: int, instance: int, name: str) -> str:
            parts = mig.get(card, 0) if instance < 0 else 0
            affinity = sum(1 << cpu for cpu in set(cpus[card]))
            return (
                f"{card} {instance} {parts} {exclusive:d} {speeds[card]} {affinity:x} {name} "
                f"Simulated GPU {speeds[card]}00\n"
            )

        lines = [line(card, -1, name) for card, name in enumerate(self.uuids)]
        for card, names in self.mig_uuids.items():
            lines += [line(card, instance, name) for instance, name in enumerate(names)]
        (self.folder / "machine").write_text(f"{nvml:d} {process_list:d}\n" + "".join(lines))
        (self.folder / "ledger").write_text("")

    def environment(self) -> dict[str, str]:
        search = [str(library_folder()), os.environ.get("LD_LIBRARY_PATH")]
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search)),
            "SIMULATED_GPU_MACHINE": str(self.folder),
            "SPARK_GPU_BIND_LEASE_DIR": str(self.folder / "leases"),
        }

    def load_here(self) -> None:
        """Load the simulated driver in this process too. It stays loaded for life."""
        for library in _LIBRARIES.values():
            ctypes.CDLL(str(library_folder() / library))

    def ledger(self) -> list[LedgerEntry]:
        rows = map(str.split, (self.folder / "ledger").read_text().splitlines())
        return [LedgerEntry(event, int(pid), None if on == "-" else on) for event, pid, on in rows]

    def opened_by(self, pid: int) -> set[str]:
        """The GPUs on which the process has ever had a context."""
        return {e.uuid for e in self.ledger() if e.uuid and (e.event, e.pid) == ("context", pid)}
