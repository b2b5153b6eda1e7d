"""Libraries that call int() on the mask, or that fork unless PyTorch itself has started CUDA."""

import os
import pickle

import pytest
from clusters.downloads import python_packages
from harness import python

from spark_gpu_bind.testing import SimulatedMachine

GIB = 1 << 30
# `said_by` evaluates an expression in a module of the given name.
START = """
import os, subprocess, sys
from spark_gpu_bind.testing import hold_gpu_memory, touch_gpu
MASK = "CUDA_VISIBLE_DEVICES"
def said_by(module, expression): return eval(expression, globals() | {"__name__": module})
"""
BIND = START + "import spark_gpu_bind as sgb; sgb.bind_process()\n"
BIND_TWO = """
from spark_gpu_bind import settings
from spark_gpu_bind.binding.isolate import isolate
from spark_gpu_bind.devices.inventory import read_inventory
isolate(read_inventory().cards[{}:][:2], "ab", settings.load())
"""
NUMBERS = "[int(entry.strip()) for entry in os.getenv(MASK).split(',')]"


@pytest.fixture
def awkward(tmp_path):
    """Local rank 0 gets NVML's card 1, which CUDA counts as 0 by its bus and as 2 by its speed."""
    return SimulatedMachine(tmp_path, 4, speeds=[1, 1, 2, 3], faults={0: "fenced"})


def with_libraries(code, machine, *requirements, **variables):
    path = [str(python_packages(*requirements)), *filter(None, [os.getenv("PYTHONPATH")])]
    done = python(BIND + code, machine, LOCAL_RANK="0", PYTHONPATH=":".join(path), **variables)
    return done.stdout.splitlines()[-1].split()


def test_the_libraries_get_nvmls_index_here_and_in_a_child_while_cuda_gets_the_uuid(awkward):
    ask = f"""
modules = "deepspeed.accelerator", "sglang.srt.distributed", "vllm.envs"
print(*(said_by(module, {NUMBERS!r})[0] for module in modules), touch_gpu(), flush=True)
"""
    child = f"subprocess.run([sys.executable, '-c', {START + ask!r}], check=True)"
    said = python(BIND + ask + child, awkward, LOCAL_RANK="0").stdout.split()
    assert said == ["1", "1", "1", awkward.uuids[1]] * 2


def test_in_select_mode_the_other_cards_in_an_executors_mask_have_indices_too(machine):
    code = f"""
from spark_gpu_bind import settings
from spark_gpu_bind.binding.select import select
from spark_gpu_bind.devices.inventory import read_inventory
select(read_inventory().cards[1:2], ["1"], settings.load())
print(*said_by("deepspeed", {NUMBERS!r}), touch_gpu())
"""
    mask = ",".join(machine.uuids[card] for card in (3, 1))
    said = python(START + code, machine, CUDA_VISIBLE_DEVICES=mask).stdout.split()
    assert said == ["3", "1", machine.uuids[1]]


def test_other_code_and_pickles_get_plain_text(awkward):
    code = """
import pickle
assert type(os.environ[MASK]) is type(said_by("torch.cuda", "os.getenv(MASK).split(',')[0]")) is str
print(pickle.dumps(said_by("vllm", "os.environ[MASK]")).hex())
"""
    sent = pickle.loads(bytes.fromhex(python(BIND + code, awkward, LOCAL_RANK="0").stdout))
    assert (type(sent), sent) == (str, awkward.uuids[1])


def test_a_mig_instance_is_not_taken_for_its_card(tmp_path):
    machine = SimulatedMachine(tmp_path, 1, mig={0: 2})
    done = python(f"{BIND}said_by('deepspeed', {NUMBERS!r})", machine, check=False)
    assert "ValueError: MIG-" in done.stderr and "give the task a whole GPU" in done.stderr


@pytest.mark.parametrize(
    ("first", "written", "before", "after"),
    [
        (2, "3", "not assigned", 3),
        (2, "1", 3, 3),
        (1, "2,1", "not assigned", 2),
        (1, "1", 2, "ambiguous"),
    ],
)
def test_an_index_that_was_read_can_be_written_back(machine, first, written, before, after):
    write = f"""
try:
    os.environ[MASK] = {written!r}
    print(os.environ[MASK].split(",")[0])
except Exception as error:
    print(error)
del os.environ[MASK]
"""
    code = f"{START}{BIND_TWO.format(first)}{write}said_by('vllm', {NUMBERS!r}){write}"
    for line, meant in zip(python(code, machine).stdout.splitlines(), (before, after), strict=True):
        assert meant in line if isinstance(meant, str) else line == machine.uuids[meant]


def test_vllm_is_told_to_spawn_only_once_a_fork_would_fail(machine):
    """Until then, a script without a main guard can still fork its engine."""
    read = "os.environ.get('VLLM_WORKER_MULTIPROC_METHOD')"
    ask = f"print(said_by('vllm.envs', {read!r}), {read})\n"
    code = f"{START}{BIND_TWO.format(0)}{ask}touch_gpu()\n{ask}"
    assert python(code, machine).stdout.split() == ["None", "None", "spawn", "None"]


@pytest.mark.torch
def test_deepspeed_reads_the_memory_of_its_own_card(awkward):
    code = f"""
from deepspeed.accelerator import get_accelerator
before = get_accelerator().available_memory(0)
hold_gpu_memory({GIB})
print(before - get_accelerator().available_memory(0))
"""
    needs = "einops", "hjson", "msgpack", "psutil", "py-cpuinfo"
    said = with_libraries(code, awkward, "deepspeed==0.18.9", *needs, DS_ACCELERATOR="cuda")
    assert said == [str(GIB)]


@pytest.mark.torch
@pytest.mark.thorough
@pytest.mark.parametrize("step", ["finds its card", "starts its engine"])
def test_vllm(awkward, step):
    code, expected = {
        "finds its card": (
            "from vllm.platforms.interface import Platform\n"
            "class Cuda(Platform): device_control_env_var = MASK\n"
            "print(Cuda.device_id_to_physical_device_id(0))",
            "1",
        ),
        "starts its engine": (
            "from vllm import platforms\n"  # its CUDA kernels fit only the PyTorch that it pins
            "platforms.current_platform = platforms.interface.UnspecifiedPlatform()\n"
            "from vllm.utils.system_utils import get_mp_context\n"
            "with get_mp_context().Pool(1) as engine: print(engine.apply(touch_gpu))",
            awkward.uuids[1],
        ),
    }[step]
    said = with_libraries(code, awkward, "vllm==0.22.1", "psutil", VLLM_NO_USAGE_STATS="1")
    assert said == [expected]
