"""The simulator and a real driver must pass the same checks."""

import os

import pytest
from harness import last_json, python

from spark_gpu_bind.testing import SimulatedMachine

PRELUDE = """
import ctypes, json, os, threading
cuda, n, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
def count(): return cuda.cuDeviceGetCount(ctypes.byref(n))
def open_context():
    return cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context)
def in_child(work):
    if (pid := os.fork()) == 0: os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


@pytest.fixture(params=["simulator", pytest.param("real", marks=pytest.mark.hardware)])
def ask(request, tmp_path):
    machine = SimulatedMachine(tmp_path, 1) if request.param == "simulator" else None
    return lambda code, **extra: last_json(python(PRELUDE + code, machine, **extra))


@pytest.fixture
def cards(ask):
    return ask(
        "from spark_gpu_bind.devices.inventory import read_inventory\n"
        "print(json.dumps([card.uuid for card in read_inventory().cards]))"
    )


def test_masks_are_parsed_alike_by_the_driver_and_by_us(ask, cards):
    uuid, beyond = cards[0], len(cards)
    shows_one = ["0", " 0", "0 ", "00", "0x", f"0,{beyond}", "0,-1", "0,x", f"0,{uuid}"]
    shows_one += [uuid, "GPU-" + uuid[4:].upper(), uuid[:8], f"{uuid},0"]
    shows_none = ["", f"{beyond}", "-1", f"{beyond},0", "all", "NoDevFiles"]
    expected = dict.fromkeys(shows_one, 1) | dict.fromkeys(shows_none, 100)
    expected |= dict.fromkeys(["0,0", f"{uuid},{uuid}"], 101)
    by_driver, by_us = ask(f"""
from spark_gpu_bind.devices.inventory import read_inventory
from spark_gpu_bind.devices.masks import masked_gpus
def drivers(mask):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    return cuda.cuInit(0) or count() or n.value
def ours(mask, host=read_inventory()):
    try: return len(masked_gpus(mask, host)) or 100
    except RuntimeError: return 101
masks = {list(expected)!r}
print(json.dumps([{{m: in_child(lambda: drivers(m)) for m in masks}}, {{m: ours(m) for m in masks}}]))
""")
    assert by_driver == by_us == expected


@pytest.mark.parametrize(("start", "code"), [("0f0b9a34", 0), ("330a9a34", 100), ("fc3e9a34", 100)])
def test_the_driver_reads_a_uuid_without_its_prefix_as_a_number(ask, start, code):
    mask = f"{start}-21af-4f4e-b6ed-a9b9e9548210"
    assert ask("print(cuda.cuInit(0))", CUDA_VISIBLE_DEVICES=mask) == code


def test_starting_latches_the_mask_and_a_failed_start_can_be_retried(ask):
    assert ask(
        """
codes = [count(), cuda.cuInit(0), count()]
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
codes += [cuda.cuInit(0)]
os.environ["CUDA_VISIBLE_DEVICES"] = ""
print(json.dumps(codes + [cuda.cuInit(0), count(), n.value, cuda.cuDeviceGet(ctypes.byref(n), 1)]))
""",
        CUDA_VISIBLE_DEVICES="",
    ) == [3, 100, 3, 0, 0, 0, 1, 101]


def test_contexts_belong_to_threads_and_do_not_survive_a_fork(ask):
    assert ask("""
import pynvml; pynvml.nvmlInit()
codes = [in_child(lambda: cuda.cuInit(0)), cuda.cuInit(0), open_context()]
device = lambda: codes.append(cuda.cuCtxGetDevice(ctypes.byref(n)))
device(); thread = threading.Thread(target=device); thread.start(); thread.join()
print(json.dumps(codes + [in_child(count), in_child(lambda: cuda.cuInit(0))]))
""") == [0, 0, 0, 0, 201, 3, 3]


def test_nvml_lists_a_process_once_it_has_a_context(ask, cards):
    assert ask(
        f"""
from spark_gpu_bind.devices.inventory import context_holders
listed = lambda: os.getpid() in dict(context_holders()[{cards[0]!r}])
cuda.cuInit(0); before = listed(); open_context()
print(json.dumps([before, listed()]))
""",
        CUDA_VISIBLE_DEVICES=cards[0],
    ) == [False, True]


def test_an_exclusive_gpu_admits_one_process_and_the_ledger_says_who(tmp_path):
    machine = SimulatedMachine(tmp_path, 2, exclusive=True)
    code = f"""{PRELUDE}
import subprocess, sys
cuda.cuInit(0); open_context()
second = subprocess.run([sys.executable, "-c", {PRELUDE!r} + "cuda.cuInit(0); exit(open_context())"])
print(json.dumps([os.getpid(), second.returncode]))
"""
    pid, refusal = last_json(python(code, machine))
    assert refusal == 46
    assert [entry.event for entry in machine.ledger()] == ["start", "context", "start", "refused"]
    assert machine.opened_by(pid) == {machine.uuids[0]} and not machine.opened_by(os.getpid())
