"""The Booster of `get_booster` gives the model's prediction for pandas categories, or an error."""

import contextlib
import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost as xgb
from harness import xgboost_before

from spark_gpu_bind.errors import DataError
from spark_gpu_bind.xgboost import XGBModel
from spark_gpu_bind.xgboost.features.schema import Feature
from spark_gpu_bind.xgboost.saved.description import Description

from .test_saving import RELEASED

pytestmark = pytest.mark.xgboost_versions
PLANS = ("basic", "free", "pro", "team")
ROWS = pd.DataFrame({"x": [5, 7], "plan": ["team", "free"]})
EXPECTED = pytest.approx([3, 1], abs=0.01)


def predicting_the_code(kind="category", categories=PLANS):
    codes = np.arange(400) % 4
    types = {"feature_types": ["q", "c"], "enable_categorical": True}
    matrix = xgb.DMatrix(np.column_stack([codes * 0, codes]), codes, **types)
    saved = bytes(xgb.train({"nthread": 1, "eta": 1}, matrix, 3).save_raw("ubj"))
    features = (Feature("x", "number"), Feature("plan", kind, categories=categories))
    return XGBModel(saved, Description("regressor", features, 2, 1, 3)).get_booster()


def refusal_allowed():
    """Older versions keep no categories, or lose them in a slice, or cut their text."""
    return contextlib.suppress(DataError) if xgboost_before(3, 4) else contextlib.nullcontext()


def in_place(booster, rows):
    return booster.inplace_predict(rows).tolist()


def through_a_matrix(booster, rows):
    return booster.predict(xgb.DMatrix(rows, enable_categorical=True)).tolist()


@pytest.mark.parametrize("predict", [in_place, through_a_matrix])
@pytest.mark.parametrize(
    "twin", [lambda b: b, lambda b: b[:3], copy.copy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_categories_that_pandas_numbered_are_recoded_or_refused(predict, twin):
    booster, rows = twin(predicting_the_code()), ROWS.astype({"plan": "category"})
    with refusal_allowed():
        assert predict(booster, rows) == EXPECTED
    assert in_place(booster, ROWS.assign(plan=pd.Categorical(ROWS.plan, PLANS))) == EXPECTED
    assert predict(booster, np.array([[0, 3], [0, 1]])) == EXPECTED


@pytest.mark.parametrize("predict", [in_place, through_a_matrix])
@pytest.mark.parametrize(
    ("model", "rows"),
    [
        ({}, ROWS.assign(plan=pd.Categorical(["team", "unseen"]))),
        ({}, ROWS.assign(x=pd.Categorical(ROWS.x), plan=pd.Categorical(ROWS.plan, PLANS))),
        ({"kind": "indexed"}, ROWS.astype({"plan": "category"})),
        ({"kind": "indexed"}, pa.Table.from_pandas(ROWS.astype({"plan": "category"}))),
        ({"kind": "indexed"}, ROWS.assign(plan=pd.Categorical([3, 1]))),
        ({"kind": "unknown", "categories": None}, ROWS.astype({"plan": "category"})),
    ],
)
def test_categories_that_cannot_be_recoded_are_refused(predict, model, rows):
    with pytest.raises((ValueError, NotImplementedError), match=r"(?i)categor"):
        predict(predicting_the_code(**model), rows)


@pytest.mark.parametrize("predict", [in_place, through_a_matrix])
def test_text_that_some_versions_cut_is_recoded_or_refused(predict):
    plans = ("bäsic", "frëe", "prö", "日本")
    booster, rows = predicting_the_code(categories=plans), ROWS.assign(plan=["日本", "frëe"])
    assert in_place(booster, rows.assign(plan=pd.Categorical(rows.plan, plans))) == EXPECTED
    with refusal_allowed():
        assert predict(booster, rows.astype({"plan": "category"})) == EXPECTED


@pytest.mark.parametrize("predict", [in_place, through_a_matrix])
def test_an_indexers_codes_are_taken_as_numbers(predict):
    assert predict(predicting_the_code("indexed"), ROWS.assign(plan=[3.0, 1.0])) == EXPECTED


@pytest.mark.skipif(xgboost_before(3, 4), reason="it was saved by XGBoost 3.4")
def test_a_released_models_booster_takes_its_vocabulary_into_a_file(tmp_path):
    model = XGBModel.load(RELEASED / "binary")
    model.get_booster().save_model(tmp_path / "alone.ubj")
    rows = pd.DataFrame({"x": [1.5, 1.5], "plan": ["team", "prö"]})
    got = in_place(
        xgb.Booster(model_file=tmp_path / "alone.ubj"), rows.astype({"plan": "category"})
    )
    assert got == [chances[1] for chances in model.predict(rows).probability]
