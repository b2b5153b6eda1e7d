import pytest
from harness import in_own_network, last_json

WORKER = """
import sys; sys.modules["sklearn"] = None  # which would take most of the time
import json, numpy, xgboost, xgboost.collective as c
from spark_gpu_bind.xgboost.fit.listeners import Listeners
listeners, communicator = Listeners(xgboost.core._LIB), c.CommunicatorContext(**json.loads(sys.argv[1]))
with listeners.confined():
    communicator.__enter__()
assert c.allreduce(numpy.array([1]), c.Op.SUM)[0] == 2
with listeners.confined():
    communicator.__exit__(None, None, None)
"""
# The first worker has both its ports open while it waits for the second.
MEETING = """
import json, subprocess, sys, time
from spark_gpu_bind.xgboost import tracker
subprocess.run(["ip", "address", "add", {host!r}, "dev", "lo"], check=True)
subprocess.run("ip route add default dev lo".split(), check=True)  # or XGBoost 2.1 will not start
with tracker(2, {host!r}) as running:
    command = [sys.executable, "-c", {worker!r}, json.dumps(running.worker_args())]
    first = subprocess.Popen(command)
    while len(rows := subprocess.check_output(["ss", "-ltnH"], text=True).splitlines()) < 3:
        assert first.poll() is None
        time.sleep(0.05)
    assert subprocess.run(command).returncode == first.wait() == 0
    running.wait(60)
print(json.dumps([row.split()[3].rpartition(":")[0].strip("[]") for row in rows]))
"""


@pytest.mark.xgboost_versions
@pytest.mark.parametrize("host", ["10.77.0.1", pytest.param("fd77::1", marks=pytest.mark.thorough)])
def test_a_rank_listens_only_on_its_address_from_the_start_and_can_leave(host):
    assert last_json(in_own_network(MEETING.format(host=host, worker=WORKER))) == [host] * 3
