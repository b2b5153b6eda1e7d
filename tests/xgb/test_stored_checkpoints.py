"""What a fit makes of the files in its `checkpoint_dir`. No Spark is needed."""

import hashlib
import os
import shutil
from types import SimpleNamespace

import pytest

from spark_gpu_bind.storage import systems
from spark_gpu_bind.xgboost.fit import old_checkpoints
from spark_gpu_bind.xgboost.fit.checkpoints import FitCheckpoints


@pytest.fixture
def start_fit(tmp_path):
    unset = "n_estimators early_stopping_rounds missing obj custom_metric task sparse maximize"
    values = dict.fromkeys(unset.split()) | {"parameters": {}, "callbacks": []}
    inputs = SimpleNamespace(features=["x"], roles={})
    return lambda: FitCheckpoints(
        None, SimpleNamespace(checkpoint_dir=tmp_path, **values), inputs, None
    )


def test_a_checkpoint_that_was_cut_short_is_passed_over(tmp_path, start_fit):
    start_fit().save(b"older")
    (older,) = tmp_path.iterdir()
    newer = shutil.copytree(older, tmp_path / older.name.replace("1.checkpoint", "2.checkpoint"))
    (newer / "booster.ubj").write_bytes(b"old")
    assert [other.data for other in start_fit().others] == [b"older"]
    (older / "complete.json").unlink()
    assert not start_fit().others


def test_one_of_format_2_is_passed_over_too(tmp_path, start_fit, monkeypatch):
    monkeypatch.setattr(old_checkpoints, "format_2_key", lambda _: "key")
    for number, (booster, size) in enumerate([(b"older", 5), (b"newer", 3)]):
        digest = hashlib.sha256(booster).hexdigest()[:16]
        (tmp_path / f"key-job-{number:09d}-{digest}.checkpoint").write_bytes(booster[:size])
    assert [other.data for other in start_fit().others] == [b"older"]


def test_one_of_format_1_that_cannot_be_deleted_is_reported(tmp_path, start_fit, monkeypatch):
    def delete(system, path, folder=False):
        if os.path.exists(path):
            raise PermissionError("read-only")

    monkeypatch.setattr(old_checkpoints, "format_1_folder", lambda *_: "key")
    monkeypatch.setattr(systems.Arrow, "delete", delete)
    (tmp_path / "key").mkdir()
    (tmp_path / "key/checkpoint.ubj").write_bytes(b"booster")
    with pytest.warns(UserWarning, match="format 1"):
        fit = start_fit()
    with pytest.warns(UserWarning, match="checkpoint stays.*read-only"):
        fit.finish([other.job for other in fit.others])
