"""A host with simulated GPUs: two small C libraries and a folder of state."""

import atexit
import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

from spark_gpu_bind import settings
from spark_gpu_bind.devices import libcuda
from spark_gpu_bind.errors import GpuBindError, SettingError

MAX_GPUS, MAX_INSTANCES, MAX_CPU = 16, 7, 63
Event = Literal["start", "context", "refused"]
# In machine.h's order.
Fault = Literal[
    "fenced",
    "lost",
    "lost_after_opening",
    "lost_after_naming",
    "ecc",
    "remap_pending",
    "reset_required",
]
_DRIVER_NOT_LOADED, _GPU_IS_LOST = 9, 15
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
    """One thing that a process did to the simulated driver.

    Attributes:
        event: "start" for cuInit, "context" for a new context, or "refused" for a context that
            exclusive-process mode denied.
        pid: The process.
        uuid: The GPU, or None for "start".
    """

    event: Event
    pid: int
    uuid: str | None


class SimulatedMachine:
    """A host with simulated GPUs. Processes that are given `environment()` see these GPUs.

    Args:
        folder: Where the machine keeps its state. It is created if need be.
        gpus: The number of cards, at most 16. Each has 16 GiB, and a context takes 520 MiB.
        exclusive: Put every card in exclusive-process mode.
        speeds: A number for each card. Cards then differ, and CUDA counts the fastest first.
        mig: Maps a card's index to its number of MIG instances, at most 7.
        cpus: Each card's NUMA-local CPUs, numbered from 0 to 63.
        nvml: False for a host without NVML, as WSL2 can be. "lost" for an NVML that does not
            start because a card has failed.
        process_list: False for an NVML that cannot list processes.
        unified_memory: Cards share the host's memory, as a GB10 does, so NVML tells no card's size.
        faults: Maps a card's index to a fault. "fenced" is a device cgroup, and "lost" a failed
            card that NVML counts and cannot open; with "lost_after_opening" and
            "lost_after_naming", only later queries fail. These hide the card from CUDA. With
            "ecc", CUDA lists the card and its work fails. With "remap_pending" and
            "reset_required", only NVML says that anything is wrong.

    Attributes:
        uuids: The cards' UUIDs, in nvidia-smi's order.
        mig_uuids: The UUIDs of each MIG card's instances, by the card's index.

    Raises:
        SettingError: An argument is out of range.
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
        nvml: bool | Literal["lost"] = True,
        process_list: bool = True,
        unified_memory: bool = False,
        faults: Mapping[int, Fault] | None = None,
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
        (self.folder / "mps").mkdir(parents=True, exist_ok=True)
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(gpus)]
        self.mig_uuids = {
            card: [f"MIG-{uuid.uuid4()}" for _ in range(count)] for card, count in mig.items()
        }
        self._exclusive, self._speeds, self._cpus = exclusive, speeds, cpus
        self._nvml_error = _GPU_IS_LOST if nvml == "lost" else 0 if nvml else _DRIVER_NOT_LOADED
        self._process_list, self._mps_server = process_list, 0
        self._unified_memory = unified_memory
        self._fault_codes = [0] * gpus
        self._describe()
        for card, fault in (faults or {}).items():
            self.fail(card, fault)
        (self.folder / "ledger").write_text("")

    def _describe(self) -> None:
        """Write the file that native/machine.h reads."""

        def line(card: int, instance: int, name: str) -> str:
            parts = len(self.mig_uuids.get(card, ())) if instance < 0 else 0
            affinity, speed = sum(1 << cpu for cpu in set(self._cpus[card])), self._speeds[card]
            return (
                f"{card} {instance} {parts} {self._exclusive:d} {self._fault_codes[card]} {speed} "
                f"{affinity:x} {name} Simulated GPU {speed}00\n"
            )

        host = self._nvml_error, self._process_list, self._mps_server, self._unified_memory
        lines = [" ".join(f"{fact:d}" for fact in host) + "\n"]
        lines += [line(card, -1, name) for card, name in enumerate(self.uuids)]
        for card, names in self.mig_uuids.items():
            lines += [line(card, instance, name) for instance, name in enumerate(names)]
        (self.folder / "machine.draft").write_text("".join(lines))
        (self.folder / "machine.draft").rename(self.folder / "machine")

    def fail(self, card: int, fault: Fault = "lost") -> None:
        """Give a card a fault, which running processes notice too.

        Args:
            card: Its index, as nvidia-smi numbers it.
            fault: One of those that the constructor's `faults` describes.

        Raises:
            SettingError: There is no such card, or no such fault.
        """
        if card not in range(len(self.uuids)):
            raise SettingError(f"There is no card {card!r} among {len(self.uuids)}.")
        known = get_args(Fault)
        self._fault_codes[card] = known.index(settings.choice("fault", fault, known)) + 1
        self._describe()

    @contextlib.contextmanager
    def mps(self) -> Iterator[int]:
        """Run an MPS server for the length of a `with` block, which is given the server's pid.

        NVML then lists the server on every card, and lists the other processes as its clients.
        """
        control = self.folder / "mps" / "control"
        named = ["nvidia-cuda-mps-server", "-c", "read line"]
        with subprocess.Popen(named, executable="/bin/sh", stdin=subprocess.PIPE) as server:
            try:
                control.touch()
                self._mps_server = server.pid
                self._describe()
                yield server.pid
            finally:
                control.unlink()
                self._mps_server = 0
                self._describe()

    def environment(self) -> dict[str, str]:
        """The variables to add to a child process's environment, to put it on this machine.

        Raises:
            GpuBindError: The simulator cannot be compiled.
        """
        search = [str(library_folder()), os.environ.get("LD_LIBRARY_PATH")]
        return {
            "CUDA_MPS_PIPE_DIRECTORY": str(self.folder / "mps"),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search)),
            "SIMULATED_GPU_MACHINE": str(self.folder),
            "SPARK_GPU_BIND_LEASE_DIR": str(self.folder / "leases"),
        }

    def load_here(self) -> None:
        """Load the simulated driver in this process too. It stays loaded for life."""
        for library in _LIBRARIES.values():
            ctypes.CDLL(str(library_folder() / library))

    def ledger(self) -> list[LedgerEntry]:
        """Everything that processes have done to this machine's GPUs, oldest first."""
        rows = map(str.split, (self.folder / "ledger").read_text().splitlines())
        return [
            LedgerEntry(cast(Event, event), int(pid), None if on == "-" else on)
            for event, pid, on in rows
        ]

    def opened_by(self, pid: int) -> set[str]:
        """The UUIDs of the GPUs on which a process has ever had a context.

        Args:
            pid: The process's id. Earlier processes that had the same one count too.
        """
        return {e.uuid for e in self.ledger() if e.uuid and (e.event, e.pid) == ("context", pid)}
