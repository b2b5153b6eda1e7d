"""A fit as the driver sees it: check, plan the rows, launch the ranks, and again if one is lost."""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame

from spark_gpu_bind import logs
from spark_gpu_bind.errors import GpuMemoryError
from spark_gpu_bind.gang.driver.launch import launch
from spark_gpu_bind.gang.driver.restarts import with_restarts
from spark_gpu_bind.xgboost.features.schema import with_zeros_known
from spark_gpu_bind.xgboost.fit import inputs, objectives
from spark_gpu_bind.xgboost.fit.checkpoints import FitCheckpoints
from spark_gpu_bind.xgboost.fit.sharing import PickledAlone
from spark_gpu_bind.xgboost.fit.training import Trained, Training
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.saved.description import Description

log = logs.logger(__name__)
MOST_MODEL_BYTES = 256 << 20  # from one launch, well within spark.driver.maxResultSize


def fit(
    dataset: DataFrame, sets: Sequence[FitValues], base: tuple[bytes, Description] | None
) -> list[tuple[bytes, Description]]:
    """A saved booster and its description for each set, until they take MOST_MODEL_BYTES.

    The sets have one `sharing.rows_key`. `base` is a model to continue.
    """
    continued, known = base or (None, None)
    values = sets[0]
    objective = objectives.objective_of(values.parameters, continued)

    def plan() -> inputs.Inputs:
        features = known.features if known else None
        return inputs.prepare(dataset, values, features, objective == objectives.CENSORED)

    first = plan()
    keyed = replace(first, features=with_zeros_known(first.features, False))  # as it will train
    checkpoints = FitCheckpoints(dataset.sparkSession, values, keyed, continued)
    unused = [first]  # a launch releases its rows

    def train(sparing: bool) -> list[Trained]:
        prepared = unused.pop() if unused else plan()
        log.debug("Fitting %d features on %d ranks", len(first.features), values.gang.workers)
        training = Training(
            features=prepared.features,
            roles=prepared.roles,
            censored=prepared.censored,
            # A validation DataFrame stays on the driver.
            sets=[PickledAlone(replace(each, validation=None)) for each in sets],
            continued=continued,
            known_classes=known.classes if known else None,
            own_checkpoint=checkpoints.latest,
            other_checkpoints=checkpoints.others,
            most_bytes=MOST_MODEL_BYTES,
            among_warm_workers=sparing,
        )
        rows, gang = prepared.rows, values.gang
        return launch(training, rows, gang, checkpoints.save, spare_small_workers=sparing)[0]

    def attempt(restarts: int) -> list[Trained]:
        # A tuner scores between its fits, and starting its workers again would cost more than both.
        if len(sets) > 1:
            try:
                return train(sparing=True)
            except GpuMemoryError:
                log.info("The fit starts again, now with nothing else of ours on its GPUs.")
        return train(sparing=False)

    try:
        trained = with_restarts(attempt, values.max_restarts if values.checkpoint_dir else 0)
    except BaseException:
        checkpoints.leave()
        raise
    checkpoints.finish(trained[0].superseded)
    return [(each.booster, each.description) for each in trained]
