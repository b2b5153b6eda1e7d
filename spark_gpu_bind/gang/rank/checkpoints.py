"""A rank's part in its gang's checkpoints."""

import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyarrow import fs

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import ModelFileError, SettingError
from spark_gpu_bind.executor.folder import scratch_folder
from spark_gpu_bind.gang.placement import Peer
from spark_gpu_bind.gang.rank.reporter import Reporter
from spark_gpu_bind.gang.rank.split import Split
from spark_gpu_bind.storage.executor_files import ExecutorFiles
from spark_gpu_bind.storage.gang_checkpoints import GangCheckpoint, GangCheckpoints, Part
from spark_gpu_bind.storage.systems import Arrow, explaining


@dataclass(frozen=True)
class CheckpointFolder:
    """`checkpoint_dir`, as the driver resolved it for the ranks."""

    location: str
    path: str
    hadoop_settings: str | None  # None for a folder that the ranks have mounted

    def open(self) -> GangCheckpoints:
        if self.hadoop_settings is None:
            return GangCheckpoints(self.location, Arrow(fs.LocalFileSystem()), self.path)
        return GangCheckpoints(self.location, ExecutorFiles(self.hadoop_settings), self.path)


class RankCheckpoints:
    """Every rank makes one before the user's function runs, so a bad folder is refused at once."""

    def __init__(
        self,
        folder: CheckpointFolder,
        peers: Sequence[Peer],
        device: Device,
        reporter: Reporter,
        training: Split,
    ) -> None:
        self._folder, self._peers, self._device = folder.open(), peers, device
        self._rank, self._reporter, self._training = training.rank, reporter, training
        self._rows, self._loaded = training.store.digest(), False
        own = [uuid.uuid4().hex[:12], self._folder.latest()] if self._rank == 0 else None
        self._attempt, latest = self._gather(own)[0]
        self._latest = GangCheckpoint(*latest) if latest else None
        self._require_one_folder()
        if self._latest:
            self._require_same_rows(self._latest.parts)

    def load(self) -> Any:
        latest = self._latest
        if latest is None:
            return None
        state = self._folder.read(latest, self._rank, self._device, scratch_folder())
        if not self._loaded:
            self._training.passes.restore(latest.parts[self._rank]["passes"])
            if self._rank == 0:
                where = f"checkpoint {latest.number} in {self._folder.location}"
                print(f"Resuming from {where}.", file=sys.stderr)
        self._loaded = True
        return state

    def save(self, state: object) -> None:
        if self._latest and not self._loaded:
            raise SettingError(
                f"{self._folder.location} holds a checkpoint that this run has not loaded, and "
                "saving would replace it. Call ctx.load_checkpoint() first, or use another folder."
            )
        name = f"{self._latest.number + 1 if self._latest else 1:09d}-{self._attempt}"
        form, digest = self._folder.write(name, self._rank, state)
        own = Part(form=form, sha256=digest, rows=self._rows, passes=self._training.passes.save())
        checkpoint = GangCheckpoint(name, self._gather(own))
        if self._rank == 0:
            self._folder.complete(checkpoint)
        self._gather(None)  # so that it exists when any rank goes on
        self._latest, self._loaded = checkpoint, True

    def _gather(self, value: Any) -> list[Any]:
        return self._reporter.all_gather(value, len(self._peers))

    def _require_one_folder(self) -> None:
        location, files, path = self._folder
        probe = f"{path}/probe-{self._attempt}"
        with explaining("write", location):
            if self._rank == 0:
                with files.writing(probe) as file:
                    file.write(b"1")
            self._gather(None)
            sees = self._gather(files.read(probe) is not None)
            if self._rank == 0:
                files.delete(probe)
        if not all(sees):
            raise ModelFileError(
                f"{location} is another folder on {self._peers[sees.index(False)].machine} than "
                f"on {self._peers[0].machine}. Give a checkpoint_dir that all hosts share, such "
                "as one on HDFS, S3 or NFS."
            )

    def _require_same_rows(self, parts: list[Part]) -> None:
        remedy = "Or use another checkpoint_dir, to start afresh."
        if len(parts) != len(self._peers):
            raise ModelFileError(
                f"The checkpoint in {self._folder.location} is of {len(parts)} ranks. Pass "
                f"workers={len(parts)}. {remedy}"
            )
        if parts[self._rank]["rows"] != self._rows:
            raise ModelFileError(
                f"The checkpoint in {self._folder.location} was made from other rows. Give the "
                "same rows, with the same `balance` and `direct_read`; write a table that is "
                f"sampled or random to storage first. {remedy}"
            )
