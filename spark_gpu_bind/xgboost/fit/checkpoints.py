"""Which checkpoints a fit may continue, as far as the driver can tell. The ranks check the rows."""

import hashlib
import warnings
from collections.abc import Sequence

from pyspark import cloudpickle
from pyspark.sql import SparkSession

from spark_gpu_bind import logs
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.checkpoints import BoosterCheckpoint, Checkpoints
from spark_gpu_bind.storage.systems import explaining
from spark_gpu_bind.xgboost.fit.fingerprint import fingerprint
from spark_gpu_bind.xgboost.fit.inputs import Inputs
from spark_gpu_bind.xgboost.fit.values import FitValues

log = logs.logger(__name__)
FORMAT_1 = "format 1"  # in place of a job's id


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
        self._store: Checkpoints | None = None
        if not values.checkpoint_dir:
            return
        schedule = [values.n_estimators, values.early_stopping_rounds, values.missing]
        code = [values.obj, values.custom_metric, values.callbacks]
        shape = [values.task, repr(inputs.features), inputs.roles, values.sparse, continued]
        key = fingerprint(
            [sorted(values.parameters.items()), schedule, values.maximize, code, shape]
        )
        self._store = Checkpoints(values.checkpoint_dir, spark, key[:16])
        self.others = self._store.of_other_jobs()
        location, system, path = self._store.place
        self._old_folder = f"{path}/{_format_1_key(values, inputs, schedule, continued)}"
        with explaining("read", location):
            old = system.read(f"{self._old_folder}/checkpoint.ubj") or system.read(
                f"{self._old_folder}.spark-gpu-bind-previous/checkpoint.ubj"
            )
        if old and _may_continue_format_1(values, self._old_folder):
            self.others.append(BoosterCheckpoint(FORMAT_1, old, failed=True))
        log.debug("Checkpoints of other fits with key %.16s: %d", key, len(self.others))

    def save(self, booster: bytes) -> None:
        """Keep what rank 0 sent."""
        assert self._store
        self._store.save(booster)
        self.latest = booster

    def leave(self) -> None:
        """The fit has failed, and its checkpoint waits for the next."""
        if self._store:
            self._store.mark_failed()

    def finish(self, superseded: Sequence[str]) -> None:
        """Delete this fit's checkpoint, and those of the jobs whose work it has completed."""
        if not self._store:
            return
        location, system, _ = self._store.place
        try:
            for job in (self._store.job, *superseded):
                self._store.discard(job)
            if FORMAT_1 in superseded:
                with explaining("delete", location):
                    system.delete(f"{self._old_folder}.spark-gpu-bind-previous", folder=True)
                    system.delete(self._old_folder, folder=True)
        except ModelFileError as error:  # no reason to lose the model
            warnings.warn(f"The fit has finished, but its checkpoint stays. {error}", stacklevel=2)


def _format_1_key(
    values: FitValues, inputs: Inputs, schedule: Sequence[object], continued: bytes | None
) -> str:
    """Exactly as format 1 named its folder: the reprs here must not change."""
    custom = cloudpickle.dumps([values.obj, values.custom_metric])  # type: ignore[no-untyped-call]
    parts = [sorted(values.parameters.items()), inputs.features, inputs.roles, custom, schedule]
    return hashlib.sha256(repr(parts).encode() + (continued or b"")).hexdigest()[:16]


def _may_continue_format_1(values: FitValues, folder: str) -> bool:
    kinds = {kind.__name__ for callback in values.callbacks for kind in type(callback).__mro__}
    shapes_trees = "LearningRateScheduler" in kinds
    outcome = (
        "This fit has a learning rate schedule, so it starts afresh."
        if shapes_trees
        else "It is used if the rows are the same. If that fit had other callbacks, delete it."
    )
    warnings.warn(
        f"The checkpoint in {folder} is of format 1, which does not record callbacks. {outcome}",
        stacklevel=2,
    )
    return not shapes_trees
