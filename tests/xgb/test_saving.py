"""Saved models and estimators, with no Spark job."""

import json
import shutil
from pathlib import Path

import pytest

from spark_gpu_bind import Network
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.xgboost import XGBModel, XGBRegressor

RELEASED = Path(__file__).parent / "released"
METADATA = "metadata/part-00000"


@pytest.fixture
def model():
    return XGBModel.load(RELEASED / "binary")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "files",
    [
        {"data.csv": "precious"},
        {"main.py": "precious", "model.json": '{"format_version": 1}'},
        {"model.json": "not JSON", "model.ubj": "plain XGBoost's"},
        {METADATA: '{"class": "xgboost.spark.SparkXGBClassifierModel"}'},
        {"metadata/labels.txt": "precious"},
        {METADATA: '{"class": "spark_gpu_bind.xgboost.XGBRanker"}', "model.json": "{}"},
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(model, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ModelFileError, match="overwrite"):
        model.save(tmp_path)
    with pytest.raises(ModelFileError, match="something other than a model"):
        model.write().overwrite().save(tmp_path)
    with pytest.raises(ModelFileError, match="it is a file"):
        model.write().overwrite().save(tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("path", ["binary/model.ubj", "absent", "estimator"])
def test_loading_what_is_no_model_says_so(path):
    with pytest.raises(ModelFileError, match=r"not a saved model.*from_booster"):
        XGBModel.load(RELEASED / path)


def test_a_model_replaces_one_of_format_1_a_damaged_one_and_an_estimator(model, tmp_path):
    shutil.copytree(RELEASED / "ranker", path := tmp_path / "m")
    model.write().overwrite().save(path)
    (path / "model.json").write_text("{")
    XGBRegressor().write().overwrite().save(path)
    assert list(contents(path)) == [path / METADATA]
    model.write().overwrite().save(path)
    loaded = XGBModel.load(path)
    assert (loaded.saved_booster, loaded.uid) == (model.saved_booster, model.uid)
    assert loaded.description.to_json() == model.description.to_json()


def test_no_changed_byte_changes_the_model(model, tmp_path):
    model.setParams(base_margin="prior").save(tmp_path)
    for path in (tmp_path / "model.json", tmp_path / METADATA):
        whole = path.read_bytes()
        for n in range(0, len(whole), 7):
            path.write_bytes(whole[:n] + bytes([whole[n] ^ 3]) + whole[n + 1 :])
            try:
                loaded = XGBModel.load(tmp_path)
            except ModelFileError:
                continue
            assert loaded.description.to_json() == model.description.to_json()  # a 17th digit
            assert loaded.chosen() == model.chosen()
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["features"].reverse(), "model.json has been changed"),
        (lambda record: record.pop("sha256"), "model.json has been changed"),
        (lambda record: record.update(format_version=1), "damaged"),
        (lambda record: record.update(format_version=3), "Upgrade"),
    ],
)
def test_an_edited_or_newer_model_is_refused(model, tmp_path, change, message):
    model.save(tmp_path)
    record = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(record, indent=4).replace("\n", "\r\n"))
    assert XGBModel.load(tmp_path).categories == {"plan": ["basic", "prö", "team"]}
    change(record)
    (tmp_path / "model.json").write_text(json.dumps(record))
    with pytest.raises(ModelFileError, match=message):
        XGBModel.load(tmp_path)


@pytest.mark.parametrize("name", ["model.ubj", "model.json", METADATA])
def test_a_cut_file_or_another_models_is_refused(model, tmp_path, name):
    shutil.copytree(RELEASED / "binary", tmp_path / "1")
    (tmp_path / "1" / name).write_bytes((tmp_path / "1" / name).read_bytes()[:-9])
    model.save(tmp_path / "2")
    shutil.copy(RELEASED / "ranker" / name, tmp_path / "2" / name)
    for folder in "12":
        with pytest.raises(ModelFileError, match="damaged"):
            XGBModel.load(tmp_path / folder)


def test_an_estimator_keeps_paths_and_remembers_what_it_left_out(tmp_path):
    network = Network(ports="5000-5001")
    estimator = XGBRegressor(checkpoint_dir=tmp_path, network=network, obj=print)
    for _ in range(2):
        with pytest.warns(UserWarning, match="saved without its obj"):
            estimator.write().overwrite().save(tmp_path)
        estimator = XGBRegressor.load(tmp_path)
    assert estimator.chosen() == {"checkpoint_dir": str(tmp_path), "network": network}
