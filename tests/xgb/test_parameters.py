"""Keywords, accessors, and the checks that need no cluster."""

import inspect
import math
import pydoc

import numpy as np
import pytest
from harness import python

from spark_gpu_bind.errors import DataError, RankError, SettingError
from spark_gpu_bind.gang.driver.restarts import with_restarts
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel, XGBRanker, XGBRegressor
from spark_gpu_bind.xgboost.fit.labels import bounds
from spark_gpu_bind.xgboost.keywords import KEYWORDS
from spark_gpu_bind.xgboost.named_booster import allowed_names

from .test_saving import RELEASED


@pytest.mark.parametrize("kind", [XGBClassifier, XGBRegressor, XGBRanker])
def test_help_shows_every_keyword_with_its_type_and_meaning(kind):
    shown, parameters = pydoc.render_doc(kind), inspect.signature(kind).parameters
    estimator = kind()
    for name in KEYWORDS:
        assert parameters[name].annotation is not inspect.Parameter.empty
        assert estimator.getParam(name).doc and f" {name}: " in shown


def test_only_given_values_are_set_under_any_of_their_names():
    estimator = XGBClassifier(eta=0.1, workers=1, labelCol="y", **{"lambda": 2})
    assert estimator.chosen() == {"label": "y", "workers": 1, "learning_rate": 0.1, "reg_lambda": 2}
    assert estimator.setMaxDepth(3).setWeightCol("w") is estimator
    assert (estimator.getMaxDepth(), estimator.getWeightCol()) == (3, "w")
    assert (estimator.getFeaturesCol(), estimator.getRawPredictionCol()) == (
        "features",
        "rawPrediction",
    )
    assert estimator.copy({estimator.labelCol: "z"}).getLabel() == "z"
    assert [param.name for param in estimator.params] == sorted(KEYWORDS)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_dept": 1}, "Did you mean 'max_depth'"),
        ({"num_workers": 1}, "Use workers"),
        ({"eta": 1, "learning_rate": 1}, "given twice"),
    ],
)
def test_a_wrong_keyword_gets_advice(values, message):
    with pytest.raises(SettingError, match=message):
        XGBRegressor(**values)


def test_a_model_can_be_pointed_at_other_columns_but_not_retrained():
    model = XGBModel.load(next(RELEASED.glob("pipeline/stages/1_*")))
    twin = model.copy().setFeaturesCol("v").setLabelCol("y").setPredictionCol("p")
    assert (twin.feature_names, twin.description.label) == (["v[0]", "v[1]"], "y")
    assert (model.getFeaturesCol(), model.getNEstimators()) == ("assembled", None)
    with pytest.raises(SettingError, match="settled by training"):
        model.setMaxDepth(1)
    with pytest.raises(SettingError, match="only column"):
        XGBModel.load(RELEASED / "binary").setFeaturesCol("v")


def test_the_driver_needs_no_xgboost():
    code = "import sys; from spark_gpu_bind.xgboost import *; print('xgboost' in sys.modules)"
    assert python(code).stdout.strip() == "False"


def test_names_that_xgboost_refuses_stay_distinct():
    assert allowed_names(["a[0]", "a(0)", "a<"]) == ["a(0)", "a(0)_", "a_"]


@pytest.mark.parametrize("row", [[2, 1], [-1, 1], [1, math.nan], [math.inf] * 2, [1, 2, 3]])
def test_impossible_survival_times_are_refused(row):
    with pytest.raises(DataError, match=r"'t' has .* label=\[lower, upper\]"):
        bounds(np.array([row], np.float32), "t")


def test_nccl_is_found_in_a_wheel_that_has_no_init_file(tmp_path):
    (path := tmp_path / "nvidia/nccl/lib/libnccl.so.2").parent.mkdir(parents=True)
    path.touch()
    code = "from spark_gpu_bind.xgboost.library import nccl_wheel; print(nccl_wheel())"
    found = python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {code}")
    assert found.stdout.strip() == str(path)


@pytest.mark.parametrize(("kind", "attempts"), [("died", [0, 1, 2]), ("raised", [0])])
def test_only_a_death_is_forgiven_and_only_so_often(kind, attempts, recwarn):
    made = []

    def attempt(restarts):
        made.append(restarts)
        raise RankError(f"lost {restarts}", kind=kind)

    with pytest.raises(RankError, match="lost"):
        with_restarts(attempt, 2)
    assert (made, len(recwarn)) == (attempts, len(attempts) - 1)
