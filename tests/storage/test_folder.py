"""Replacing a folder's files when the save fails, is killed, or meets another."""

import contextlib
import itertools
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import python, started

from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage import systems
from spark_gpu_bind.storage.folder import Folder
from spark_gpu_bind.storage.locations import locate
from spark_gpu_bind.storage.whole import WholeFolder

NAMES = ["metadata/a", "b", "c"]
SAVE = f"""
from spark_gpu_bind.storage.folder import Folder
def save(path, version):
    Folder(path, None, {NAMES}).replace(dict.fromkeys({NAMES}, version * 1000), lambda old: None)
"""


def save(path, version):
    Folder(path, None, NAMES).replace(dict.fromkeys(NAMES, version * 1000), lambda old: None)


def load(path):
    def whole(files):
        if len(files) < 3 or len(set(files.values())) > 1 or len(files["b"]) < 1000:
            raise ModelFileError(f"not whole: {files!r:.99}")
        return files["b"][:1]

    return Folder(path, None, NAMES).read(whole)


@contextlib.contextmanager
def failing(monkeypatch, first, count):
    """Changes to the disk fail from the `first` on, and a write that fails leaves half its bytes."""
    steps, write, delete = itertools.count(), systems.Arrow.write, systems.Arrow.delete

    def step(real, system, path, *data, **options):
        if not first <= (number := next(steps)) < first + count:
            return real(system, path, *data, **options)
        if data and number == first:
            real(system, path, data[0][: len(data[0]) // 2])
        raise OSError("No space left")

    with monkeypatch.context() as patch:
        patch.setattr(systems.Arrow, "write", lambda *given: step(write, *given))
        patch.setattr(systems.Arrow, "delete", lambda *given, **o: step(delete, *given, **o))
        yield


@pytest.mark.parametrize("count", [1, 1000], ids=["once", "for good"])
def test_a_save_that_fails_at_any_step_leaves_the_old_files(tmp_path, monkeypatch, count):
    saved = []
    for first in range(22):
        save(tmp_path, version := b"1")
        assert sorted(os.listdir(tmp_path)) == ["b", "c", "metadata"]
        with contextlib.suppress(ModelFileError), failing(monkeypatch, first, count):
            save(tmp_path, b"2")
            version = b"2"
        assert load(tmp_path) == version
        saved.append(version)
    assert saved.count(b"1") > 10 and saved[-1] == b"2"


def test_a_first_save_that_failed_does_not_occupy_the_folder(tmp_path, monkeypatch):
    for first, count in itertools.product(range(12), [1, 1000]):
        with pytest.raises(ModelFileError, match="No space"), failing(monkeypatch, first, count):
            save(path := tmp_path / f"{first}-{count}", b"1")
        Folder(path, None, NAMES).replace({"b": b""}, approve=lambda old: pytest.fail(str(old)))


def test_a_killed_save_leaves_the_old_files_and_blocks_nobody(tmp_path):
    save(tmp_path, b"1")
    kill = "from spark_gpu_bind.storage.systems import Arrow\nimport os\nreal = Arrow.write\n"
    kill += "Arrow.write = lambda s, p, d: os._exit(9) if p.endswith('/c') else real(s, p, d)\n"
    assert python(f"{SAVE}{kill}save({str(tmp_path)!r}, b'2')", check=False).returncode == 9
    assert load(tmp_path) == b"1"
    save(tmp_path, b"3")
    assert (load(tmp_path), sorted(os.listdir(tmp_path))) == (b"3", ["b", "c", "metadata"])


@pytest.mark.parametrize("frozen_after", [".zip", *NAMES])
def test_a_save_that_lost_its_claim_raises_and_leaves_the_newer_files(
    tmp_path, monkeypatch, frozen_after
):
    def write(system, path, data):
        real(system, path, data)
        if path.endswith(frozen_after) and "-saving-" not in path:
            monkeypatch.undo()
            next(tmp_path.glob(".*-saving-*")).unlink()
            save(tmp_path, b"3")

    save(tmp_path, b"1")
    real = systems.Arrow.write
    monkeypatch.setattr(systems.Arrow, "write", write)
    with pytest.raises(ModelFileError, match="took over"):
        save(tmp_path, b"2")
    assert load(tmp_path) == b"3"


def test_a_killed_save_does_not_hide_what_an_earlier_version_saves_next(tmp_path, monkeypatch):
    save(tmp_path, b"1")
    with pytest.raises(ModelFileError), failing(monkeypatch, 9, 1000):
        save(tmp_path, b"2")
    for name in NAMES:  # as that version does: it writes the files, and deletes its archive
        (tmp_path / name).write_bytes(b"3" * 1000)
    (tmp_path / ".spark-gpu-bind-previous.zip").unlink(missing_ok=True)
    assert load(tmp_path) == b"3"


def test_threads_and_processes_save_and_load_at_once(tmp_path):
    save(tmp_path, b"0")
    code = (
        f"{SAVE}print()\nwhile True: save({str(tmp_path)!r}, b'9'); __import__('time').sleep(0.01)"
    )

    def save_and_load(version):
        for _ in range(60):
            save(tmp_path, version)
            assert load(tmp_path) in b"1239"

    with started(code) as process, ThreadPoolExecutor() as pool:
        process.stdout.readline()
        list(pool.map(save_and_load, [b"1", b"2", b"3"]))
        assert process.poll() is None


def test_links_and_other_files_are_kept(tmp_path):
    save(tmp_path / "real", b"1")
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "real/notes.txt").write_text("precious")
    (tmp_path / "backup").hardlink_to(tmp_path / "real/b")
    save(tmp_path / "link", b"2")
    assert (tmp_path / "link").is_symlink() and load(tmp_path / "real") == b"2"
    assert (tmp_path / "real/notes.txt").read_text() == "precious"
    assert (tmp_path / "backup").read_bytes() == b"1" * 1000


def test_what_an_older_version_set_aside_before_it_was_killed_is_found(tmp_path):
    save(tmp_path / "m.spark-gpu-bind-previous", b"1")
    assert load(tmp_path / "m") == b"1"
    save(tmp_path / "m", b"2")
    assert (load(tmp_path / "m"), os.listdir(tmp_path)) == (b"2", ["m"])
    with zipfile.ZipFile(tmp_path / "m/.spark-gpu-bind-previous.zip", "w") as archive:
        for name in NAMES:
            archive.writestr(name, b"3" * 1000)
    assert load(tmp_path / "m") == b"3"
    save(tmp_path / "m", b"4")
    assert (load(tmp_path / "m"), len(os.listdir(tmp_path / "m"))) == (b"4", 3)


def test_every_spelling_of_a_local_path_names_one_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "a:b é#?"
    uri = folder.as_uri().removeprefix("file://")
    spellings = [folder, folder.name, f"./{folder.name}/", f"~/{folder.name}", f"file:{folder}"]
    spellings += [f"file://{uri}", f"FILE:{uri}/", f"file://localhost{uri}"]
    assert {locate(given, None).path for given in spellings} == {str(folder)}
    for given, message in {" ": "empty", "file://tmp/m": "write file:///tmp/m"}.items():
        with pytest.raises(ModelFileError, match=message):
            locate(given, None)


def test_a_folder_is_whole_or_absent(tmp_path, monkeypatch):
    folder, files = WholeFolder(*locate(tmp_path / "f", None)[1:]), {"a": b"12", "b": b"34"}
    for first in range(3):
        with pytest.raises(OSError, match="No space"), failing(monkeypatch, first, 1):
            folder.write(files)
        assert not os.listdir(tmp_path)
    folder.write(files)
    assert folder.read() == files
    (tmp_path / "f/b").write_bytes(b"3")
    assert folder.read() is None
