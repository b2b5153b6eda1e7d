"""Where the tensors of a saved state come back."""

import io

import pytest
from harness import last_json, python

from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.storage import states

pytestmark = pytest.mark.torch

# With no GPU here, PyTorch is told to record one storage as a GPU's. That cannot be undone.
PROGRAM = """
import io, json, torch
from torch.distributed.tensor import Shard, distribute_tensor
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.storage import states

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
shard = distribute_tensor(torch.arange(3), torch.distributed.init_device_mesh("cpu", (1,)), [Shard(0)])
state = {"weights": torch.arange(5), "shard": shard, "random": torch.get_rng_state()}
address = state["weights"].data_ptr()
torch.serialization.register_package(0, lambda s: "cuda:3" if s.data_ptr() == address else None, lambda *_: None)

file = io.BytesIO()
form = states.dump(state, file)
loaded = states.load(io.BytesIO(file.getvalue()), form, CPU)
torch.set_rng_state(loaded["random"])
print(json.dumps([b"cuda:3" in file.getvalue(), loaded["weights"].tolist(), loaded["shard"].to_local().tolist()]))
"""


def test_a_host_reads_a_gpus_tensors_and_fsdps_shards():
    seen = last_json(python(PROGRAM, GLOO_SOCKET_IFNAME="lo"))
    assert seen == [True, [0, 1, 2, 3, 4], [0, 1, 2]]


@pytest.mark.lowest
def test_a_module_and_a_closure_come_back():
    import torch

    model, file = torch.nn.Linear(2, 1), io.BytesIO()
    form = states.dump({"model": model, "rate": lambda step: step / 2}, file)
    loaded = states.load(io.BytesIO(file.getvalue()), form, CPU)
    assert loaded["model"].weight.equal(model.weight) and loaded["rate"](3) == 1.5
