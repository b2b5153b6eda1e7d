import os

from spark_gpu_bind.executor import resident
from spark_gpu_bind.executor.folder import ExecutorFolder
from spark_gpu_bind.executor.pool.registry import Family, Pool, State, WorkerEntry


def test_a_resident_that_has_closed_its_socket_is_not_offered_again(tmp_path, monkeypatch):
    """A killed process closes its files before it is seen to be dead."""
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    pool = Pool(ExecutorFolder(None))
    monkeypatch.setattr(resident, "executor_folder", lambda: pool.folder)
    dying = WorkerEntry.of_this_process(Family(0, os.getpgrp()), State.RESIDENT)
    pool.listen(dying).close()
    assert resident.Resident([], [], "").connect() == (dying, None)
    assert pool.living() == []
