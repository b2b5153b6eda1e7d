from harness import gone, started

from spark_gpu_bind import processes
from spark_gpu_bind.testing.faults import own_processes


def test_a_killed_process_is_not_listed_while_it_waits_to_be_reaped():
    with started("input()") as child:
        assert child.pid in own_processes()
        child.kill()
        assert gone(child.pid) and processes.name(child.pid)  # it is still in /proc
        assert child.pid not in own_processes()
