"""On a rank: which checkpoint to continue. Every rank comes to the same answer."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from xgboost import Booster

from spark_gpu_bind import logs
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.schema import Feature
from spark_gpu_bind.xgboost.fit.checkpoints import BoosterCheckpoint
from spark_gpu_bind.xgboost.fit.rounds import STATE_ATTRIBUTE, FitState, has_stopped
from spark_gpu_bind.xgboost.fit.statistics import Findings
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.saved.description import Label

log = logs.logger(__name__)


class Start(NamedTuple):
    """`superseded` are the other jobs that were doing this very fit."""

    booster: Booster | None
    state: FitState
    superseded: list[str]


def fresh_states(
    features: Sequence[Feature], classes: Sequence[Label] | None, findings: Sequence[Findings]
) -> list[FitState]:
    """The state before the first round, with each of the checksums that the rows may have."""
    identity = json.dumps([[asdict(feature) for feature in features], classes])
    schema, rows = hashlib.sha256(identity.encode()).hexdigest(), sum(f.rows for f in findings)
    checksums = map(sum, zip(*(found.checksums for found in findings), strict=True))
    return [FitState(schema, [rows, checksum]) for checksum in checksums]


def choose_start(
    values: FitValues,
    fresh: Sequence[FitState],
    continued: bytes | None,
    own: bytes | None,
    others: Sequence[BoosterCheckpoint],
) -> Start:
    """This fit's own checkpoint, or else the furthest of another fit on the same rows.

    Raises:
        ModelFileError: A fit that failed left a checkpoint of other rows, and none is of these.
    """
    usable, superseded, strangers = [], [], []
    for checkpoint in others:
        booster, state = _opened(checkpoint.data)
        if FitState(state.schema, state.rows) not in fresh:
            strangers.append(checkpoint)
        elif not has_stopped(state.history, values):  # format 1 does not record `maximize`
            usable.append((booster, state))
            superseded.append(checkpoint.job)
    if own is not None:
        usable = [_opened(own)]  # its rows may differ, as when the input is a random sample
        refused = usable[0][1].schema != fresh[0].schema
    else:
        refused = not usable and any(checkpoint.failed for checkpoint in strangers)
    if refused:
        raise ModelFileError(
            f"The checkpoint in {values.checkpoint_dir} was made from other rows. "
            "Delete it to start afresh, or use another checkpoint_dir."
        )
    if not usable:
        return Start(_opened(continued)[0] if continued else None, fresh[0], superseded)
    booster, state = max(usable, key=lambda pair: pair[1].done)
    log.debug("Resuming after round %d", state.done)
    return Start(booster, replace(state, rows=fresh[0].rows), superseded)


def _opened(saved: bytes) -> tuple[Booster, FitState]:
    booster = library.load_for_category_codes(saved)
    state = booster.attr(STATE_ATTRIBUTE)
    booster.set_attr(**{STATE_ATTRIBUTE: None}, best_iteration=None, best_score=None)
    booster.feature_names = None
    return booster, FitState(**json.loads(state)) if state else FitState("", [])
