"""The checkpoints of jobs that may share one folder, on any file system.

A checkpoint is one file, written once: KEY-JOB-NUMBER-DIGEST.checkpoint. The key says what is being
computed, and each job has its own id, so jobs never write the same file. A file whose bytes do not
have its digest was cut short, and is passed over.
"""

import contextlib
import hashlib
import re
import uuid
from typing import NamedTuple

from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.storage.locations import PathLike, locate
from spark_gpu_bind.storage.systems import explaining

log = logs.logger(__name__)


class BoosterCheckpoint(NamedTuple):
    """A job's newest state. `failed` is false if the job is running, or its driver was killed."""

    job: str
    data: bytes
    failed: bool


class Checkpoints:
    """One job's view of the folder.

    Args:
        location: The folder, as a path or a URI.
        spark: The session whose Hadoop settings reach it, if any.
        key: Letters and digits, equal for jobs that may continue each other's work.

    Raises:
        ModelFileError: Here and in each method, when the file system fails.
    """

    def __init__(self, location: PathLike, spark: SparkSession | None, key: str) -> None:
        self.place = locate(location, spark)
        self.job = uuid.uuid4().hex[:12]
        self._key, self._saved = key, 0
        self._known: dict[str, list[str]] = {self.job: []}  # each job's files

    def of_other_jobs(self) -> list[BoosterCheckpoint]:
        """The newest whole checkpoint of each other job with this key."""
        system, found = self.place.system, []
        pattern = re.compile(rf"{self._key}-(\w+)(-\d+-\w+\.checkpoint|\.failed)")
        with explaining("read", self.place.location):
            jobs: dict[str, list[str]] = {}
            for name in sorted(system.names(self.place.path), reverse=True):
                if (parts := pattern.fullmatch(name)) and parts[1] != self.job:
                    jobs.setdefault(parts[1], []).append(name)
            for job, names in jobs.items():
                for name in (name for name in names if name.endswith(".checkpoint")):
                    data = system.read(f"{self.place.path}/{name}")
                    if data is not None and name.endswith(f"-{_digest(data)}.checkpoint"):
                        found.append(
                            BoosterCheckpoint(job, data, f"{self._key}-{job}.failed" in names)
                        )
                        break
                    log.debug("Passing over %s, which is not whole", name)
        self._known |= jobs
        return found

    def save(self, data: bytes) -> None:
        """Write a checkpoint, and then delete this job's older one."""
        self._saved += 1
        name = f"{self._key}-{self.job}-{self._saved:09d}-{_digest(data)}.checkpoint"
        with explaining("write", self.place.location):
            self.place.system.write(f"{self.place.path}/{name}", data)
        self.discard(self.job)
        self._known[self.job] = [name]
        log.debug("Saved %s, of %d bytes", name, len(data))

    def mark_failed(self) -> None:
        """Note that this job has ended unfinished. Never raises: the job's error comes next."""
        if self._known.get(self.job):
            with contextlib.suppress(Exception):
                self.place.system.write(f"{self.place.path}/{self._key}-{self.job}.failed", b"")

    def discard(self, job: str) -> None:
        """Delete a job's files, except those that it wrote after `of_other_jobs` looked."""
        with explaining("delete", self.place.location):
            for name in self._known.pop(job, []):
                self.place.system.delete(f"{self.place.path}/{name}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
