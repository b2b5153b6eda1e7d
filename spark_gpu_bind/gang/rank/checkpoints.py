"""A rank's part in its gang's checkpoints."""

import contextlib
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from pyarrow import fs

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import ModelFileError, SettingError
from spark_gpu_bind.executor.folder import scratch_folder
from spark_gpu_bind.gang.placement import Peer
from spark_gpu_bind.gang.rank.reporter import Reporter
from spark_gpu_bind.gang.rank.split import Split
from spark_gpu_bind.storage.claims import claimed
from spark_gpu_bind.storage.executor_files import ExecutorFiles
from spark_gpu_bind.storage.gang_checkpoints import GangCheckpoint, GangCheckpoints, Part
from spark_gpu_bind.storage.systems import Arrow, explaining

T = TypeVar("T")


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class CheckpointFolder:
    """`checkpoint_dir`, as the driver resolved it for the ranks of one run."""

    location: str
    path: str
    hadoop_settings: str | None  # None for a folder that the ranks have mounted
    program: str  # the fingerprint of the run's function
    run: str = field(default_factory=_new_id)  # the same after a restart

    def open(self) -> GangCheckpoints:
        if self.hadoop_settings is None:
            return GangCheckpoints(self.location, Arrow(fs.LocalFileSystem()), self.path)
        return GangCheckpoints(self.location, ExecutorFiles(self.hadoop_settings), self.path)

    def claim(self, held: contextlib.ExitStack) -> None:
        """Keep other runs out until `held` closes. Rank 0 does: a driver may have no way in."""
        with explaining("write", self.location):
            held.enter_context(claimed(self.open().files, self.path, self.refuse_second, self.run))

    def refuse_second(self) -> NoReturn:
        raise ModelFileError(
            f"Another run is using {self.location}. Give each job a checkpoint_dir of its own."
        )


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
        self._program, self._run = folder.program, folder.run
        self._loaded, self._warning = False, ""
        own = [_new_id(), self._choose_start()] if self._rank == 0 else None
        self._attempt, latest = self._gather(own)[0]
        self._latest = GangCheckpoint(*latest) if latest else None
        self._rows = training.settle(self._latest and self._latest.parts[0]["rows"]).digest()
        if self._latest:
            self._require_same_rows(self._latest.parts)
        self._gather(None)  # a run that is refused must not become the folder's owner
        self._take_folder()

    def load(self) -> object:
        latest = self._latest
        if latest is None:
            return None
        state = self._folder.read(latest, self._rank, self._device, scratch_folder())
        if not self._loaded:
            self._training.passes.restore(latest.parts[self._rank]["passes"])
            if self._rank == 0:
                where = f"checkpoint {latest.number} in {self._folder.location}"
                print(f"Resuming from {where}.", file=sys.stderr)
                if self._warning:
                    self._reporter.relay(f"Resuming from {where}, {self._warning}".encode())
        self._loaded = True
        return state

    def save(self, state: object) -> None:
        if self._latest and not self._loaded:
            raise SettingError(
                f"{self._folder.location} holds a checkpoint that this run has not loaded, and "
                "saving would replace it. Call ctx.load_checkpoint() first, or use another folder."
            )
        name = f"{self._latest.number + 1 if self._latest else 1:09d}-{self._attempt}"

        def write() -> Part:
            passes = self._training.passes.save()  # first, since it may refuse the save
            form, digest = self._folder.write(name, self._rank, state)
            return Part(form=form, sha256=digest, rows=self._rows, passes=passes)

        def complete() -> None:
            if self._rank == 0:
                self._require_still_ours()
                self._folder.complete(checkpoint)

        checkpoint = GangCheckpoint(name, self._step_of_save(name, write), self._program)
        self._step_of_save(name, complete)
        self._latest, self._loaded = checkpoint, True

    def finish(self) -> None:
        """Note that this rank's function has returned."""
        if self._latest and self._loaded:
            try:
                self._folder.mark_finished(self._latest.name, self._program, self._rank)
            except ModelFileError as error:  # no reason to lose the result
                print(f"The run is not marked as finished. {error}", file=sys.stderr)

    def _gather(self, value: Any, call: str = "the start of the run") -> list[Any]:
        return self._reporter.all_gather(value, len(self._peers), call)

    def _step_of_save(self, name: str, step: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all raise, once nothing of this save is left."""
        outcome: tuple[T | None, str]
        try:
            outcome = step(), ""
        except ModelFileError as error:
            outcome = None, f"Rank {self._rank} could not save. {error}"
        results, errors = zip(*self._gather(outcome, "save_checkpoint"), strict=True)
        if not any(errors):
            return list(results)
        if self._rank == 0:
            with contextlib.suppress(Exception):  # or else the next run does
                self._folder.folder(name).delete()
        self._gather(None, "save_checkpoint")
        raise ModelFileError(next(filter(None, errors)))

    def _choose_start(self) -> GangCheckpoint | None:
        """A run that did not finish may be continued by other code, such as a mended version."""
        self._require_still_ours()
        self._folder.prune()  # what a killed save left may fill the disk
        if (latest := self._folder.latest()) is None:
            return None
        finishers = self._folder.finished_by(latest)
        if finishers and self._program not in finishers:
            raise ModelFileError(
                f"{self._folder.location} holds a finished run of other code or parameters. To "
                "start afresh, use another checkpoint_dir or delete this one. To go on from that "
                f"run's state, delete {self._folder.path}/{latest.name}/finished."
            )
        if not finishers and latest.program != self._program:
            how = "was saved by other" if latest.program else "is too old to record its"
            self._warning = (
                f"which {how} code or parameters. To start afresh, use another checkpoint_dir."
            )
        return latest

    def _require_still_ours(self) -> None:
        """Nobody holds the claim between two attempts, and that of a frozen rank lapses."""
        if self._run in (runs := self._folder.runs()) and self._run != runs[-1]:
            raise ModelFileError(
                f"Another run has taken over {self._folder.location} while this one was "
                "restarting or not responding. Give each job a checkpoint_dir of its own."
            )

    def _take_folder(self) -> None:
        entry = self._gather(self._folder.add_run(self._run) if self._rank == 0 else None)[0]
        with explaining("read", self._folder.location):
            sees = self._gather(self._folder.files.read(entry) is not None)
        if not all(sees):
            there, here = self._peers[sees.index(False)].machine, self._peers[0].machine
            raise ModelFileError(
                f"{self._folder.location} is another folder on {there} than on {here}. Give a "
                "checkpoint_dir that all hosts share, such as one on HDFS, S3 or NFS."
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
                "same rows, with the same `balance`; write a table that is "
                f"sampled or random to storage first. {remedy}"
            )
