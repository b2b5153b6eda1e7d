"""More real trainers are in clusters/test_two_hosts.py."""

import pytest
from harness import last_json, python


def test_an_unknown_version_of_a_trainer_is_imported_with_a_warning(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/__init__.py").touch()
    (tmp_path / "accelerate/state.py").write_text("VERSION = 99\n")
    printed = python(f"""
import sys, warnings
sys.path.insert(0, {str(tmp_path)!r})
from spark_gpu_bind.gang.rank import host_leader
host_leader.tell_trainers(1, "aa")
with warnings.catch_warnings(record=True) as caught:
    import accelerate.state
print(accelerate.state.VERSION, *(warning.message for warning in caught))
""").stdout
    assert printed.startswith("99 This version of accelerate.state")
    assert "ctx.local_rank == 0" in printed


# Four forks stand for the ranks, so that the libraries are imported once.
FOUR_RANKS = """
import json, multiprocessing, os, sys, torch, transformers.modeling_utils as loading
from torch.distributed import fsdp
from spark_gpu_bind.errors import PreflightError
from spark_gpu_bind.gang.rank import host_leader

def sharded():
    return fsdp.FullyShardedDataParallel(
        torch.nn.Linear(4, 4, bias=False), device_id=torch.device("cpu"),
        sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([]),
    )

def rank(n):
    host_leader.tell_trainers(n // 2, "abab")
    torch.distributed.init_process_group("gloo", os.environ["STORE"], rank=n, world_size=4)
    model = sharded()
    groups = map(torch.distributed.get_process_group_ranks, [model.process_group, model._inter_node_pg])
    seen = [*groups, next(model.parameters()).numel(), loading.is_local_dist_rank_0()]
    host_leader.tell_trainers(0, "aaab")
    try:
        sharded()
    except PreflightError as error:
        seen.append("these have [3, 1]" in str(error))
    torch.distributed.barrier()
    return seen

with multiprocessing.get_context("fork").Pool(4) as pool:
    print(json.dumps(pool.map(rank, range(4), 1)))
"""


@pytest.mark.torch
def test_fsdp_shards_within_a_host_and_one_rank_there_loads_the_weights(tmp_path):
    variables = {"STORE": f"file://{tmp_path}/store", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    assert last_json(python(FOUR_RANKS, **variables)) == [
        [[0, 2], [0, 1], 8, True, True],
        [[1, 3], [0, 1], 8, True, True],
        [[0, 2], [2, 3], 8, False, True],
        [[1, 3], [2, 3], 8, False, True],
    ]
