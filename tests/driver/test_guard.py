import shutil
import sysconfig

import pytest
from harness import PRINT_GPU, python, run

GUARD = "import spark_gpu_bind as sgb; sgb.guard_driver()\n"
TRY_EVERYTHING = f"""
import os, subprocess, sys
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
os.environ.pop("CUDA_VISIBLE_DEVICES")
os.environ.update(CUDA_VISIBLE_DEVICES="1")
os.putenv("CUDA_VISIBLE_DEVICES", "2")
print(repr(os.environ["CUDA_VISIBLE_DEVICES"]))
touch = [sys.executable, "-c", {PRINT_GPU!r}]
subprocess.run(touch)
subprocess.run(touch, env=dict(os.environ, CUDA_VISIBLE_DEVICES="3"))
subprocess.run([*touch[:2], "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; " + touch[2]])
{PRINT_GPU}
"""


def guarded_python():
    return shutil.which("spark-gpu-bind-python", path=sysconfig.get_path("scripts"))


@pytest.mark.parametrize("how", ["function", "command"])
def test_the_mask_stays_empty_for_the_driver_and_its_children(machine, how):
    if how == "function":
        done = python(GUARD + TRY_EVERYTHING, machine, check=False)
    else:
        done = run([guarded_python(), "-c", TRY_EVERYTHING], machine, check=False)
    assert done.stdout.split() == ["''"]
    assert done.stderr.count("no GPU is visible") == 4
    assert "stays empty, and '0' is ignored" in done.stderr
    assert machine.ledger() == []


def test_the_opt_out_leaves_the_gpus_visible(machine):
    off = {"SPARK_GPU_BIND_DRIVER_GUARD": "False"}
    assert python(GUARD + PRINT_GPU, machine, **off).stdout.strip() == machine.uuids[0]
    assert (
        run([guarded_python(), "-c", PRINT_GPU], machine, **off).stdout.strip() == machine.uuids[0]
    )
    builder = "import pyspark.sql as s, spark_gpu_bind as g; g.configure(s.SparkSession.builder, guard=False)\n"
    assert python(builder + PRINT_GPU, machine).stdout.strip() == machine.uuids[0]


def test_a_late_guard_says_what_to_move(machine):
    done = python(f"{PRINT_GPU}\n{GUARD}", machine, check=False)
    assert "already started in the driver" in done.stderr and "Move guard_driver()" in done.stderr
