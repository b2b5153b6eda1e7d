"""Which checkpoints a fit may continue, as far as the driver can tell. The ranks check the rows.

    KEY-JOB-NUMBER.checkpoint/booster.ubj    in a whole folder (storage/whole.py)
    KEY-JOB.failed                           empty: that job has ended unfinished

The key says what is being computed, and each job has its own id, so fits may share a folder.
"""

import contextlib
import re
import uuid
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.fingerprint import fingerprint
from spark_gpu_bind.storage.locations import StoredFolder, locate
from spark_gpu_bind.storage.systems import explaining
from spark_gpu_bind.storage.whole import WholeFolder
from spark_gpu_bind.xgboost.fit import old_checkpoints
from spark_gpu_bind.xgboost.fit.inputs import Inputs
from spark_gpu_bind.xgboost.fit.values import FitValues

log = logs.logger(__name__)
_BOOSTER = "booster.ubj"
_FORMAT_1 = "format 1"  # in place of a job's id
_NAME = re.compile(r"(?P<key>\w+)-(?P<job>\w+)(-\d+(?P<digest>-\w+)?\.checkpoint|\.failed)")


class BoosterCheckpoint(NamedTuple):
    """A job's newest state. `failed` is false if the job is running, or its driver was killed."""

    job: str
    data: bytes
    failed: bool


class FitCheckpoints:
    """Does nothing without `checkpoint_dir`.

    Attributes:
        latest: This fit's own newest checkpoint, which no other job can take away.
        others: Those of other fits with the same parameters, whatever their rows.
    """

    def __init__(
        self, spark: SparkSession, values: FitValues, inputs: Inputs, continued: bytes | None
    ) -> None:
        self.latest: bytes | None = None
        self.others: list[BoosterCheckpoint] = []
        self._place: StoredFolder | None = None
        if not values.checkpoint_dir:
            return
        schedule = [values.n_estimators, values.early_stopping_rounds, values.missing]
        code = [values.obj, values.custom_metric, values.callbacks]
        shape = [values.task, repr(inputs.features), inputs.roles, values.sparse, continued]
        identity = [sorted(values.parameters.items()), schedule, values.maximize, code, shape]
        self._place = place = locate(values.checkpoint_dir, spark)
        self._key, self._job, self._saved = fingerprint(identity)[:16], uuid.uuid4().hex[:12], 0
        self._names: dict[str, list[str]] = {}  # each job's entries in the folder, newest first
        with explaining("read", place.location):
            self._find_others(place, identity)
            folder = old_checkpoints.format_1_folder(values, inputs, schedule, continued)
            if old := old_checkpoints.read_format_1(place, folder, values):
                self.others.append(BoosterCheckpoint(_FORMAT_1, old, failed=True))
                self._names[_FORMAT_1] = [folder + old_checkpoints.SET_ASIDE, folder]
        log.debug("Checkpoints of other fits with key %s: %d", self._key, len(self.others))

    def save(self, booster: bytes) -> None:
        """Keep what rank 0 sent, and then delete this job's older checkpoint."""
        assert self._place
        self._saved += 1
        location, system, path = self._place
        name = f"{self._key}-{self._job}-{self._saved:09d}.checkpoint"
        with explaining("write", location):
            WholeFolder(system, f"{path}/{name}").write({_BOOSTER: booster})
        self._discard(self._place, self._job)
        self._names[self._job], self.latest = [name], booster

    def leave(self) -> None:
        """The fit has failed, and its checkpoint waits for the next. The fit's error comes next."""
        if self._place and self.latest:
            with contextlib.suppress(Exception):
                self._place.system.write(f"{self._place.path}/{self._key}-{self._job}.failed", b"")

    def finish(self, superseded: Sequence[str]) -> None:
        """Delete this fit's checkpoint, and those of the jobs whose work it has completed."""
        if not self._place:
            return
        try:
            for job in (self._job, *superseded):
                self._discard(self._place, job)
        except ModelFileError as error:  # no reason to lose the model
            warnings.warn(f"The fit has finished, but its checkpoint stays. {error}", stacklevel=2)

    def _find_others(self, place: StoredFolder, identity: object) -> None:
        """The newest whole checkpoint of each other job with this key."""
        names = sorted(place.system.names(place.path), reverse=True)
        entries, keys = list(filter(None, map(_NAME.fullmatch, names))), {self._key}
        if any(entry["digest"] for entry in entries):
            keys.add(old_checkpoints.format_2_key(identity))
        for entry in entries:
            if entry["key"] in keys:
                self._names.setdefault(entry["job"], []).append(entry.string)
        for job, names in self._names.items():
            boosters = (_read(place, name) for name in names if name.endswith(".checkpoint"))
            if booster := next(filter(None, boosters), None):
                failed = any(name.endswith(".failed") for name in names)
                self.others.append(BoosterCheckpoint(job, booster, failed))

    def _discard(self, place: StoredFolder, job: str) -> None:
        """Delete a job's files, except those that another fit wrote after this one looked."""
        with explaining("delete", place.location):
            for name in self._names.pop(job, []):
                if job == _FORMAT_1:  # it has no record, so it counts for as long as it is there
                    place.system.delete(f"{place.path}/{name}", folder=True)
                elif name.endswith(".failed") or _is_format_2(name):
                    place.system.delete(f"{place.path}/{name}")
                else:
                    WholeFolder(place.system, f"{place.path}/{name}").delete()


def _is_format_2(name: str) -> bool:
    return bool((entry := _NAME.fullmatch(name)) and entry["digest"])


def _read(place: StoredFolder, name: str) -> bytes | None:
    if _is_format_2(name):
        return old_checkpoints.read_format_2(place, name)
    return (WholeFolder(place.system, f"{place.path}/{name}").read() or {}).get(_BOOSTER)
