"""Run a contender in a fresh process with only loopback, since some listen on every interface."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from pyspark import cloudpickle

# GPU images often lack `ip`, so Python brings the loopback interface up.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
SET_INTERFACE_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
socket.sethostname("localhost")
os.execvp(sys.argv[1], sys.argv[1:])
"""
ALONE = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c", LOOPBACK_UP]
VARIABLES = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "DO_NOT_TRACK": "1"}
VARIABLES |= {"RAY_USAGE_STATS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}
PROGRAM = """
import pathlib, pickle, sys
file = pathlib.Path(sys.argv[1])
file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes())()))
"""


def in_own_process(work, seconds, cores=None):
    """What `work()` returns. None if it fails or takes too long, so that the others still run."""
    isolated = [name for _, name in socket.if_nameindex()] == ["lo"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cloudpickle.dumps(work))
        command = [*([] if isolated else ALONE), sys.executable, "-c", PROGRAM, file.name]
        limited = ["timeout", "--verbose", "--signal=KILL", str(seconds), *command]
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        pinned = ["taskset", "--cpu-list", ",".join(map(str, allowed)), *limited]
        done = subprocess.run(pinned, env=os.environ | VARIABLES | {"PYTHONPATH": path})
        return None if done.returncode else pickle.loads(Path(file.name).read_bytes())
