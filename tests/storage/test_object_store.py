"""Saving without Hadoop, as over Spark Connect, to a store that cannot rename a folder."""

import threading

import pytest
from harness import ROOT
from pyarrow import fs

from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.locations import locate
from spark_gpu_bind.xgboost import XGBModel


@pytest.fixture
def location(monkeypatch):
    """Its user has the rights to one prefix, and none to the bucket."""
    # Imported here, since the hardware tests do not need them.
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    backend, prefix = DomainDispatcherApplication(create_backend_app), [""]

    def guarded(environ, respond):
        request = Request(environ, shallow=True)
        key = request.args.get("prefix") or request.path.removeprefix("/models").lstrip("/")
        allowed = f"{key}/".startswith(prefix[0]) or "delete" in request.args  # S3 asks of each key
        return (backend if allowed else Response(status=403))(environ, respond)

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = make_server("127.0.0.1", 0, guarded, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    options = f"endpoint_override=127.0.0.1:{server.port}&scheme=http&region=us-east-1"
    store, _ = fs.FileSystem.from_uri(f"s3://a:b@models?{options}&allow_bucket_creation=true")
    store.create_dir("models")
    prefix[0] = "run 08:00%20/"
    yield f"s3a://a:b@models/run 08:00%20?{options}"
    prefix[0] = ""
    store.delete_dir_contents("models")
    server.shutdown()


@pytest.mark.lowest
def test_a_model_is_saved_replaced_and_loaded_with_rights_to_its_prefix_alone(location):
    model = XGBModel.load(ROOT / "tests/xgb/saved_format_1")
    model.setParams(prediction_col="old").save(location)
    with pytest.raises(ModelFileError, match="exists"):
        model.save(location)
    model.setParams(prediction_col="new").write().overwrite().save(location)
    loaded = XGBModel.load(location)
    assert (loaded.getPredictionCol(), loaded.saved_booster) == ("new", model.saved_booster)
    place = locate(location, None)
    assert place.path == "models/run 08:00%20"  # to the letter, as Hadoop reads it
    assert sorted(place.system.names(place.path)) == ["metadata", "model.json", "model.ubj"]
