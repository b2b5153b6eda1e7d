import socket
import sys
from pathlib import Path

import pytest
from harness import gone, has_ipv6, started, xgboost_before

from spark_gpu_bind.errors import SettingError, TrackerError
from spark_gpu_bind.gang.network import free_port
from spark_gpu_bind.xgboost import tracker

SUM_RANKS = """
import sys; sys.modules["sklearn"] = None  # which would take most of the time
import numpy, xgboost.collective as c
with c.CommunicatorContext(**{arguments!r}):
    print(c.allreduce(numpy.array([c.get_rank() + 1]), c.Op.SUM)[0])
"""


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")),
    ],
)
@pytest.mark.xgboost_versions
def test_workers_meet_through_a_tracker_that_sees_no_gpu(host, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    port = free_port(host, "24000-24500")
    if xgboost_before(3, 0):
        with pytest.raises(TrackerError, match="ignores the port"):
            tracker(2, host=host, ports=port).__enter__()
        port = None
    with tracker(2, host=host, ports=port) as running:
        assert (
            b"\0CUDA_VISIBLE_DEVICES=\0"
            in b"\0" + Path(f"/proc/{running.pid}/environ").read_bytes()
        )
        assert port in (None, running.worker_args()["dmlc_tracker_port"])
        code = SUM_RANKS.format(arguments=running.worker_args())
        with started(code) as first, started(code) as second:
            assert [worker.stdout.read().split()[-1] for worker in (first, second)] == ["3", "3"]
        running.wait(60)
    assert gone(running.pid)


def test_the_tracker_ends_on_error_and_advertises_another_host():
    with pytest.raises(KeyError), tracker(2, "127.0.0.2", bind_host="127.0.0.1") as running:
        assert running.worker_args()["dmlc_tracker_uri"] == "127.0.0.2"
        raise KeyError
    assert gone(running.pid)
    assert free_port("127.0.0.1", running.worker_args()["dmlc_tracker_port"])


def test_the_tracker_ends_when_the_driver_is_killed():
    code = "from spark_gpu_bind.xgboost import tracker\nwith tracker(2) as t: print(t.pid); input()"
    with started(code) as driver:
        pid = int(driver.stdout.readline())
        assert sys.executable in Path(f"/proc/{pid}/cmdline").read_text()
    assert gone(pid)


def test_the_timeout_is_applied_and_a_taken_port_is_named():
    with (
        pytest.raises(TrackerError, match="within the timeout of 1 s"),
        tracker(2, timeout=1) as running,
    ):
        running.wait(120)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SettingError, match="in use"),
    ):
        tracker(2, ports=taken.getsockname()[1]).__enter__()
