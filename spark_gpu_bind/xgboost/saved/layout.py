"""The saved form of a model or an estimator. docs/xgboost.md describes the format."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyspark.ml.util import MLReadable, MLReader, MLWriter
from pyspark.sql import SparkSession

from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.folder import Folder
from spark_gpu_bind.storage.locations import PathLike
from spark_gpu_bind.storage.whole import Files
from spark_gpu_bind.xgboost.saved.description import Description
from spark_gpu_bind.xgboost.saved.metadata import CLASS_PREFIX, Metadata

T = TypeVar("T", bound="MLReadable[Any]")
FORMAT_VERSION = 2  # format 1 has no checksum but the booster's
BOOSTER_FILE, DESCRIPTION_FILE = "model.ubj", "model.json"
METADATA_FILE = "metadata/part-00000"  # where Spark's Pipeline looks for a stage's class
_FILES = (METADATA_FILE, DESCRIPTION_FILE, BOOSTER_FILE)
_SEAL = "sha256"


def estimator_files(metadata: Metadata) -> Files:
    """An estimator's one file."""
    return {METADATA_FILE: json.dumps(_sealed(metadata.to_json())).encode() + b"\n"}


def model_files(booster: bytes, description: Description, metadata: Metadata) -> Files:
    """A model's files. The description holds the checksums of all three."""
    stage = estimator_files(metadata)
    record = {
        "format_version": FORMAT_VERSION,
        "booster_sha256": hashlib.sha256(booster).hexdigest(),
        "metadata_sha256": json.loads(stage[METADATA_FILE])[_SEAL],
        **description.to_json(),
    }
    described = json.dumps(_sealed(record), indent=1).encode()
    return {BOOSTER_FILE: booster, DESCRIPTION_FILE: described, **stage}


def read_metadata(location: str, files: Files) -> Metadata:
    """Raises ModelFileError if it is absent or damaged."""
    record = _read_json(location, files, METADATA_FILE)
    if (_SEAL in record or "leftOut" in record) and record != _sealed(record):
        raise _damaged(location, f"{METADATA_FILE} has been changed")
    try:
        return Metadata.from_json(record)
    except (KeyError, TypeError, ValueError):
        raise _damaged(location, f"{METADATA_FILE} is incomplete") from None


def read_model(location: str, files: Files) -> tuple[bytes, Description, Metadata]:
    """Raises ModelFileError if the model is absent, damaged or of a newer format."""
    record = _read_json(location, files, DESCRIPTION_FILE)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelFileError(
            f"The model in {location} has format {version}, and this spark-gpu-bind reads "
            f"up to format {FORMAT_VERSION}. Upgrade spark-gpu-bind."
        )
    if version != 1 and (record != _sealed(record) or not record.pop(_SEAL)):
        raise _damaged(location, f"{DESCRIPTION_FILE} has been changed")
    booster = files.get(BOOSTER_FILE, b"")
    if hashlib.sha256(booster).hexdigest() != record.pop("booster_sha256", None):
        raise _damaged(location, f"{BOOSTER_FILE} is missing, truncated or changed")
    metadata = read_metadata(location, files)
    if _read_json(location, files, METADATA_FILE).get(_SEAL) != record.pop("metadata_sha256", None):
        raise _damaged(location, f"{METADATA_FILE} is another model's")
    try:
        del record["format_version"]
        return booster, Description.from_json(record), metadata
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(location, f"{DESCRIPTION_FILE} is incomplete ({error})") from None


def _sealed(record: Mapping[str, object]) -> dict[str, object]:
    """With a checksum of its values, so that line ends and indentation do not matter."""
    values = {key: value for key, value in record.items() if key != _SEAL}
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    return values | {_SEAL: digest}


def _read_json(location: str, files: Files, name: str) -> dict[str, Any]:
    if name not in files:
        raise ModelFileError(
            f"{location} has no {name}, so it is not a saved model. Check the path; for a "
            "plain XGBoost file, use XGBModel.from_booster."
        )
    try:
        return dict(json.loads(files[name]))
    except (ValueError, TypeError):
        raise _damaged(location, f"{name} is truncated or not JSON") from None


def _damaged(location: str, cause: str) -> ModelFileError:
    return ModelFileError(f"The model in {location} is damaged: {cause}. Restore a copy.")


def _are_ours(files: Files) -> bool:
    """A model's files, even if one is damaged; or an estimator's, with no stranger's beside it."""
    records = {}
    for name in (METADATA_FILE, DESCRIPTION_FILE):
        with contextlib.suppress(ModelFileError):
            records[name] = _read_json("", files, name)
    class_name = str(records.get(METADATA_FILE, {}).get("class", ""))
    if DESCRIPTION_FILE in records:
        described = "booster_sha256" in records[DESCRIPTION_FILE]
        return described or class_name == f"{CLASS_PREFIX}XGBModel"
    alone = len(files) == 1 or class_name.endswith("XGBModel")
    return class_name.startswith(CLASS_PREFIX) and alone


def _folder(path: PathLike, given: SparkSession | None) -> Folder:
    with contextlib.suppress(Exception):  # no session is needed
        given = given or SparkSession.active()
    return Folder(path, given, _FILES)


class Writer(MLWriter):
    """Unlike Spark's own writers, it never loses the old model, and deletes no other file."""

    def __init__(self, files: Callable[[], Files]) -> None:
        super().__init__()
        self._files = files

    def save(self, path: PathLike) -> None:
        """Save to a folder, given as a path or a URI.

        Raises:
            ModelFileError: It cannot be written; or it is not empty, unless `overwrite` was
                called and this package saved what is there.
        """

        def approve(old: Files) -> None:
            if not self.shouldOverwrite:
                raise ModelFileError(f"{path} exists. To replace it, use write().overwrite().save.")
            if not _are_ours(old):
                raise ModelFileError(
                    f"{path} holds something other than a model of this package, and is left "
                    "alone. Choose another folder."
                )

        _folder(path, self._sparkSession).replace(self._files(), approve)


class Reader(MLReader[T]):
    """Loads with a Spark session or without one."""

    def __init__(self, restore: Callable[[str, Files], T]) -> None:
        super().__init__()
        self._restore = restore

    def load(self, path: PathLike) -> T:
        """What was saved at a path or a URI.

        Raises:
            ModelFileError: It is absent, damaged, of a newer format, or cannot be read.
        """
        folder = _folder(path, self._sparkSession)
        return folder.read(lambda files: self._restore(folder.location, files))
