import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xgboost as xgb
from harness import eventually
from regression import plane, predicted

from spark_gpu_bind.errors import ModelFileError, RankError
from spark_gpu_bind.xgboost import XGBRegressor


class Interrupt(xgb.callback.TrainingCallback):
    """Logs each round, and stops the last rank once, in the sixth."""

    def __init__(self, folder, how):
        self.folder, self.how = Path(folder), how

    def after_iteration(self, model, epoch, evals_log):
        if xgb.collective.get_rank() == xgb.collective.get_world_size() - 1:
            with open(self.folder / "rounds", "a") as log:
                print(model.num_boosted_rounds(), file=log)
            if len((self.folder / "rounds").read_text().split()) == 6:
                if self.how == "raise":
                    raise ValueError("interrupted")
                os.kill(os.getpid(), signal.SIGKILL)
        return False


@pytest.mark.xgboost_versions
def test_training_resumes_from_its_checkpoint_after_a_rank_is_killed(engine, tmp_path):
    values = {"checkpoint_dir": tmp_path / "checkpoints", "checkpoint_interval": 4}
    estimator = engine.make(XGBRegressor, callbacks=[Interrupt(tmp_path, "kill")], **values)
    with pytest.warns(UserWarning, match="Resuming from the last checkpoint"):
        model = estimator.fit(engine.table(plane()))
    assert (tmp_path / "rounds").read_text().split() == list("1234565678")
    assert model.description.rounds == len(model.evals_result["train"]["rmse"]) == 8
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_later_fit_resumes_only_on_the_same_rows(engine, tmp_path):
    values = {"checkpoint_dir": str(tmp_path / "c"), "checkpoint_interval": 4, "workers": 1}
    estimator = engine.make(XGBRegressor, callbacks=[Interrupt(tmp_path, "raise")], **values)
    with pytest.raises(RankError, match="interrupted"):
        estimator.fit(engine.table(plane()))
    with pytest.raises(ModelFileError, match="made from other rows"):
        estimator.fit(engine.table(plane().assign(x=lambda f: f.x * 2)))
    estimator.fit(engine.table(plane()))
    assert (tmp_path / "rounds").read_text().split() == list("1234565678")


def test_a_resumed_fit_follows_its_learning_rate_schedule(engine, tmp_path):
    schedule = xgb.callback.LearningRateScheduler([0.5 / (n + 1) ** 2 for n in range(8)])
    table, values = engine.table(plane()), {"checkpoint_interval": 4, "workers": 1}
    straight = engine.make(XGBRegressor, callbacks=[schedule], **values).fit(table)
    values |= {
        "checkpoint_dir": tmp_path / "c",
        "callbacks": [schedule, Interrupt(tmp_path, "kill")],
    }
    with pytest.warns(UserWarning, match="Resuming"):
        resumed = engine.make(XGBRegressor, **values).fit(table)
    np.testing.assert_allclose(predicted(resumed, table), predicted(straight, table), atol=1e-4)


def test_another_objective_callback_or_direction_starts_afresh(engine, tmp_path):
    def shifted(by):
        return lambda scores, matrix: (scores - matrix.get_label() - by, np.ones_like(scores))

    table, interrupt = engine.table(plane()), Interrupt(tmp_path, "raise")
    values = {"checkpoint_dir": tmp_path / "c", "checkpoint_interval": 4, "workers": 1}
    estimator = engine.make(XGBRegressor, callbacks=[interrupt], obj=shifted(1), **values)
    with pytest.raises(RankError, match="interrupted"):
        estimator.fit(table)
    estimator.fit(table, obj=shifted(2))
    estimator.fit(table, callbacks=[interrupt, xgb.callback.LearningRateScheduler([0.1] * 8)])
    estimator.fit(table, maximize=True)
    estimator.fit(table, obj=shifted(1))
    assert (tmp_path / "rounds").read_text().split() == list("123456" + "12345678" * 3 + "5678")
    assert not list((tmp_path / "c").iterdir())


def test_a_fit_starts_and_ends_while_another_uses_its_checkpoint_dir(engine, tmp_path):
    if engine.device != "cpu":
        pytest.skip("two fits at once need two GPUs")

    class FirstWaits(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 5 and not (tmp_path / "waiting").exists():
                (tmp_path / "waiting").touch()
                assert eventually(lambda: not list(tmp_path.glob("hold")), 300)
            return False

    (tmp_path / "hold").touch()
    values = {"checkpoint_dir": tmp_path / "c", "checkpoint_interval": 4, "workers": 1}
    estimator = engine.make(XGBRegressor, callbacks=[FirstWaits()], **values)
    tables = [engine.table(plane(seed=seed)) for seed in (0, 1, 0)]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(estimator.fit, tables[0])
        try:
            assert eventually((tmp_path / "waiting").exists, 200)
            assert eventually(lambda: list(tmp_path.glob("c/*.checkpoint/complete.json")))
            other_rows, same_rows = map(estimator.fit, tables[1:])
        finally:
            (tmp_path / "hold").unlink()
    scores = [m.evals_result["train"]["rmse"] for m in (first.result(), same_rows, other_rows)]
    assert scores[0] == pytest.approx(scores[1]) and scores[0][0] != scores[2][0]
    assert not list((tmp_path / "c").iterdir())
