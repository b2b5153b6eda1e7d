"""What the Python processes of one executor share, in a private folder that Spark removes."""

import contextlib
import fcntl
import functools
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

from spark_gpu_bind import logs
from spark_gpu_bind.devices.addresses import Resolver, same_gpu_error
from spark_gpu_bind.devices.gpu import Gpu, Inventory
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import JVM_MASK, mask_at_launch
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.settings import Settings

log = logs.logger(__name__)
Event = Literal["worker_starts", "refusals", "evictions"]


def scratch_folder() -> str:
    """The executor's local disk."""
    return os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or tempfile.gettempdir()


class ExecutorFolder:
    def __init__(self, mask: str | None) -> None:
        self.mask = mask
        self.path = Path(scratch_folder(), "spark-gpu-bind").absolute()
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise SettingError(
                f"{self.path} is not private to this user. Remove it, or set spark.local.dir to "
                "a file system that keeps owners and permissions."
            )
        for part in ("workers", "addresses"):
            (self.path / part).mkdir(exist_ok=True)
        self._resolved: dict[tuple[str, ...], list[tuple[Gpu, str]]] = {}

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        # Unlike flock, a forked worker does not inherit this kind of lock.
        with open(self.path / f"{name}.lock", "w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield

    @functools.cached_property
    def inventory(self) -> Inventory:
        saved = self.path / "inventory.pickle"
        with self.locked("inventory"):
            if not saved.exists():
                draft = saved.with_suffix(".draft")
                draft.write_bytes(pickle.dumps(read_inventory(self.mask)))
                draft.rename(saved)
        inventory: Inventory = pickle.loads(saved.read_bytes())
        return inventory

    def resolve(self, addresses: Sequence[str], settings: Settings) -> list[tuple[Gpu, str]]:
        """Each GPU with its address, in the host's order, so that one set has one mask."""
        if (key := tuple(addresses)) not in self._resolved:
            reading = "position" if JVM_MASK in os.environ else settings.addresses
            gpus = Resolver(self.inventory, self.mask, reading).resolve_all(key)
            pairs = sorted(zip(gpus, key, strict=True), key=lambda pair: pair[0].index)
            for gpu, address in pairs:
                self._claim(gpu, address)
                log.debug("Address %r means %s, under the mask %r.", address, gpu, self.mask)
            self._resolved[key] = pairs
        return self._resolved[key]

    def _claim(self, gpu: Gpu, address: str) -> None:
        """A task shows only its own addresses, so a clash shows only across tasks."""
        claim = self.path / "addresses" / gpu.uuid.replace("/", "_")
        try:
            os.symlink(address, claim)
        except FileExistsError:
            if (earlier := os.readlink(claim)) != address:
                raise same_gpu_error(earlier, address, gpu) from None

    def claimed_uuids(self) -> list[str]:
        return sorted(os.listdir(self.path / "addresses"))

    def note_own_stage(self, stage: int) -> None:
        """It is this package's, so an audit does not judge its use of the GPUs."""
        (self.path / f"own-stage-{stage}").touch()

    def own_stages(self) -> set[int]:
        return {int(path.name.rpartition("-")[2]) for path in self.path.glob("own-stage-*")}

    def count(self, event: Event) -> None:
        """A byte for each, since appending needs no lock."""
        with contextlib.suppress(OSError), open(self.path / event, "ab", buffering=0) as file:
            file.write(b".")

    def counts(self) -> dict[Event, int]:
        files = {event: self.path / event for event in get_args(Event)}
        return {event: file.stat().st_size if file.exists() else 0 for event, file in files.items()}


@functools.cache
def executor_folder() -> ExecutorFolder:
    return ExecutorFolder(mask_at_launch())
