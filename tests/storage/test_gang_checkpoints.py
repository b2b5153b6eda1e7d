import json
import shutil

import numpy as np
import pytest
from pyarrow import fs

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage.gang_checkpoints import GangCheckpoint, GangCheckpoints
from spark_gpu_bind.storage.systems import Arrow


def save(folder, number, state, complete=True):
    checkpoints = GangCheckpoints(str(folder), Arrow(fs.LocalFileSystem()), str(folder))
    name = f"{number:09d}-{'a' * 12}"
    form, digest = checkpoints.write(name, 0, state)
    if complete:
        part = {"form": form, "sha256": digest, "rows": "", "passes": None}
        checkpoints.complete(GangCheckpoint(name, [part]))
    return folder / name


def test_arrays_of_any_layout_and_local_classes_come_back(tmp_path):
    class Best:
        loss = 0.5

    matrix = np.arange(200_000).reshape(400, 500)
    save(tmp_path, 1, [matrix, matrix.T, matrix[::2], Best()])
    *arrays, best = sgb.load_checkpoint(tmp_path)
    assert all(map(np.array_equal, arrays, [matrix, matrix.T, matrix[::2]])) and best.loss == 0.5


def test_a_save_that_stops_anywhere_leaves_the_one_before(tmp_path):
    assert sgb.load_checkpoint(tmp_path / "absent") is None
    save(tmp_path, 1, "old")
    record = save(tmp_path, 2, "new") / "complete.json"
    whole = record.read_bytes()
    for size in range(len(whole)):
        record.write_bytes(whole[:size])
        assert sgb.load_checkpoint(tmp_path) == "old"


def test_only_old_and_unfinished_checkpoints_are_pruned(tmp_path):
    (tmp_path / "notes").touch()
    kept = [save(tmp_path, n, n, complete=n != 3) for n in range(1, 5)]
    assert sorted(tmp_path.iterdir()) == [kept[1], kept[3], tmp_path / "notes"]


def test_damage_a_newer_format_and_an_absent_rank_are_refused(tmp_path):
    save(tmp_path, 1, "old")
    newest = save(tmp_path, 2, "new")
    with pytest.raises(ModelFileError, match="has ranks 0 to 0"):
        sgb.load_checkpoint(tmp_path, 1)
    (newest / "rank-0").write_bytes(b"damaged")
    with pytest.raises(ModelFileError, match=f"Delete {newest} to go back"):
        sgb.load_checkpoint(tmp_path)
    (newest / "complete.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ModelFileError, match="format 99"):
        sgb.load_checkpoint(tmp_path)
    shutil.rmtree(newest)
    assert sgb.load_checkpoint(tmp_path) == "old"
