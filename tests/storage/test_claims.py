import threading
import time

import pytest
from harness import started

from spark_gpu_bind.storage import claims
from spark_gpu_bind.storage.locations import locate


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
    [(None, "b", 40), (-5000, "b", 40), (60, "b", 40), (5000, "b", 0), (0, "a", 0)],
    ids=["empty", "a fast clock", "recent", "old", "this job's"],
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
    with claims.claimed(*locate(tmp_path, None)[1:]):
        assert clock.waited == 140
