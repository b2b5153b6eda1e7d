"""Shared by the tests: child programs, waiting, and changing what workers inherit."""

import contextlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import types
from pathlib import Path

import pytest

from spark_gpu_bind.binding.mask.writes import RULE
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import HIDDEN_MASK, MASK, is_guarded
from spark_gpu_bind.executor.sampling import client as sampler
from spark_gpu_bind.processes import start_time
from spark_gpu_bind.testing import embedded_cluster
from spark_gpu_bind.testing.faults import own_processes

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "spark_gpu_bind.cli.main"]
CONNECTED, LISTENING = "01", "0A"  # in /proc/net/tcp
PRINT_GPU = "from spark_gpu_bind.testing.touch import touch_gpu; print(touch_gpu())"
LOOPBACK_UP = """
import fcntl, socket, struct
SET_INTERFACE_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
socket.sethostname("localhost")
"""


def thorough(*values):
    """A further case of a parametrized test, which only `make test-thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def xgboost_before(*version):
    import xgboost

    return tuple(map(int, xgboost.__version__.split(".")[:2])) < version


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def environment(machine=None, **extra):
    kept = {k: v for k, v in os.environ.items() if k not in (MASK, HIDDEN_MASK)}
    return kept | (machine.environment() if machine else {}) | extra


def unguarded(command, variables):
    """While a cluster runs, the guard empties the mask of this process's children."""
    unset = ["env", "-u", MASK, "-u", RULE] if is_guarded() and MASK not in variables else []
    return [*unset, *map(str, command)]


def run(command, machine=None, check=True, **extra):
    done = subprocess.run(
        unguarded(command, extra), env=environment(machine, **extra), capture_output=True, text=True
    )
    if check and done.returncode:
        raise AssertionError(f"exit {done.returncode}\n{done.stdout[-3000:]}{done.stderr[-6000:]}")
    return done


def python(code, machine=None, check=True, **extra):
    return run([sys.executable, "-c", textwrap.dedent(code)], machine, check, **extra)


def in_own_network(code, machine=None):
    """Run Python where loopback is the only interface, for libraries that listen on all."""
    unshare = ["unshare", "--map-root-user", "--net", "--uts"]
    if run([*unshare, "true"], check=False).returncode:
        pytest.skip("needs a network namespace")
    return run([*unshare, sys.executable, "-c", LOOPBACK_UP + textwrap.dedent(code)], machine)


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def started(code, machine=None, **extra):
    """A Python program that runs until the block ends."""
    with subprocess.Popen(
        unguarded([sys.executable, "-u", "-c", textwrap.dedent(code)], extra),
        env=environment(machine, **extra),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def gone(*pids):
    return eventually(lambda: all(start_time(pid) is None for pid in pids))


def local_ports(pid, state):
    """The process's own ends of its TCP sockets over IPv4."""
    held = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    return [int(r[1][-4:], 16) for r in rows if r[3] == state and f"socket:[{r[9]}]" in held]


def each_task(spark, function, tasks=4):
    """The value of `function()` in each task of an RDD stage."""
    return (
        spark.sparkContext.parallelize([], tasks)
        .mapPartitions(lambda rows: [*rows, function()])
        .collect()
    )


def each_rank(spark, function, tasks=4):
    """As `each_task`, with all tasks at once, so that each GPU gets one."""
    ranks = spark.sparkContext.parallelize([], tasks).barrier()
    with tempfile.TemporaryDirectory() as arrivals:

        def rank(rows):
            # Spark only launches them together: on a busy host, one can end before another starts.
            Path(arrivals, str(os.getpid())).touch()
            assert eventually(lambda: len(os.listdir(arrivals)) == tasks)
            return [*rows, function()]

        return ranks.mapPartitions(rank).collect()


def executor_folder(spark):
    return Path(next(Path(spark.conf.get("spark.local.dir")).glob("**/blockmgr-*/spark-gpu-bind")))


@contextlib.contextmanager
def setting_of(spark, key, value):
    before = spark.conf.get(key)
    spark.conf.set(key, value)
    try:
        yield
    finally:
        spark.conf.set(key, before)


@contextlib.contextmanager
def workers_inherit(spark, **variables):
    """Spark starts a new daemon for a new environment, so one cluster serves many settings."""

    def forget_the_host():
        folders = list(Path(spark.conf.get("spark.local.dir")).glob("**/spark-gpu-bind"))
        for folder in folders:  # a sampler that is still starting has not taken its name yet
            sampler.memory(types.SimpleNamespace(path=folder), [])
        samplers = [pid for pid, role in own_processes().items() if role == "sampler"]
        for pid in samplers:
            os.kill(pid, signal.SIGTERM)
        assert gone(*samplers)
        for folder in folders:
            for fact in [folder / "inventory.pickle", *(folder / "addresses").iterdir()]:
                fact.unlink(missing_ok=True)

    given = spark.sparkContext.environment
    before = dict(given)
    forget_the_host()
    given.update(variables)
    try:
        yield
    finally:
        given.clear()
        given.update(before)
        forget_the_host()


def real_cluster(**options):
    """Spark on this host's first real GPU."""
    return embedded_cluster([str(read_inventory().cards[0].index)], **options)


def example(name):
    """An example's functions, defined as in a script, so that Spark sends them by value."""
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))
