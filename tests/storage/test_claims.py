import os
import threading
import time
from types import SimpleNamespace

import pytest
from harness import started

from spark_gpu_bind.errors import ModelFileError
from spark_gpu_bind.storage import claims
from spark_gpu_bind.storage.folder import Folder
from spark_gpu_bind.storage.locations import locate

pytestmark = pytest.mark.filterwarnings("ignore:Waiting for another")


def refuse():
    raise BlockingIOError


@pytest.fixture
def claimed(tmp_path):
    return lambda job="": claims.claimed(*locate(tmp_path, None)[1:], refuse, job)


@pytest.fixture
def clock(monkeypatch):
    """Each wait takes ten seconds of it."""

    class Clock:
        waited, time = 0, time.time

        def monotonic(self):
            return self.waited

        def sleep(self, _):
            self.waited += 10

    monkeypatch.setattr(claims, "time", clock := Clock())
    return clock


def test_a_live_holder_is_noticed_and_a_killed_one_blocks_nobody(tmp_path, claimed, monkeypatch):
    monkeypatch.setattr(claims, "LAPSE_SECONDS", threading.TIMEOUT_MAX)
    holder = f"""
from spark_gpu_bind.storage import claims, locations
claims.RENEWAL_SECONDS = 0.05
with claims.claimed(*locations.locate({str(tmp_path)!r}, None)[1:]):
    print(flush=True)
    claims.time.sleep(999)
"""
    with started(holder) as process:
        process.stdout.readline()
        with pytest.raises(BlockingIOError), claimed():
            pass
        assert len(list(tmp_path.iterdir())) == 1
        process.kill()
        process.wait()
    with claimed():
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("age", "job", "seconds"),
    [(None, "b", 40), (-5000, "b", 40), (60, "b", 40), (5000, "b", 40), (0, "a", 0)],
    ids=["empty", "a fast clock", "recent", "a slow clock", "this job's"],
)
def test_a_dead_claim_of_another_host_lapses(tmp_path, claimed, clock, age, job, seconds):
    claim = tmp_path / ".spark-gpu-bind-saving-elsewhere-1-1-a_1"
    claim.write_text("" if age is None else f"{time.time() - age:.3f}")
    with claimed(job):
        assert (clock.waited, claim.exists()) == (seconds, False)


def test_a_claim_that_is_renewed_never_lapses(tmp_path, clock):
    claim = tmp_path / ".spark-gpu-bind-saving-elsewhere-1-1-a_1"

    def sleep(_):
        clock.waited += 10
        if clock.waited <= 100:
            claim.write_text(f"{time.time() + clock.waited:.3f}")

    claim.touch()
    clock.sleep = sleep
    with (
        pytest.warns(UserWarning, match=f"Waiting for another.*{claim.name}") as warned,
        claims.claimed(*locate(tmp_path, None)[1:]),
    ):
        assert (clock.waited, len(warned)) == (140, 1)


def test_a_frozen_holder_on_this_host_keeps_its_claim(tmp_path, claimed, clock, monkeypatch):
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 9999)
    with claimed() as require_held:
        with pytest.raises(BlockingIOError), claimed():
            pass
        require_held()


@pytest.mark.parametrize(("age", "seconds"), [(0, 610), (500, 610), (700, 40)])
def test_a_save_gives_another_hosts_claim_ten_minutes(tmp_path, clock, age, seconds):
    (claim := tmp_path / ".spark-gpu-bind-saving-elsewhere-1-1-1").touch()
    os.utime(claim, (time.time() - age,) * 2)
    Folder(tmp_path, None, ["a"]).replace({"a": b""}, lambda old: None)
    assert clock.waited == seconds


def test_a_lost_claim_is_not_renewed(tmp_path, claimed, monkeypatch):
    class ThreeRenewals(threading.Event):
        turns = iter([False, False, False, True])

        def wait(self, _):
            lost.wait()
            return next(self.turns) and not renewed.set()

    lost, renewed = threading.Event(), threading.Event()
    fake = SimpleNamespace(Event=ThreeRenewals, Thread=threading.Thread)
    monkeypatch.setattr(claims, "threading", fake)
    with claimed() as require_held:
        next(tmp_path.iterdir()).unlink()
        lost.set()
        renewed.wait()
        with pytest.raises(ModelFileError, match="took over"):
            require_held()
