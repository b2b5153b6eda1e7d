"""Two ranks over real NCCL. They share one card, so each tells NCCL that it is a host of its own."""

import functools
import importlib.util
import json
import os
import signal

import pytest
from harness import ROOT, example, in_own_network, real_cluster

import spark_gpu_bind as sgb

pytestmark = pytest.mark.hardware
SHARING = {"share_gpus": True, "timeout": 120}
OWN_HOST = 'os.environ.update(NCCL_HOSTID="host" + os.environ["RANK"], NCCL_IB_DISABLE="1")'


@pytest.fixture(scope="module")
def spark():
    with real_cluster(task_gpus=0.25, memory_mb=4096) as spark:
        yield spark


def as_if_on_two_hosts(train):
    def on_its_own_host(ctx):
        exec(OWN_HOST, {"os": os})
        return train(ctx)

    return on_its_own_host


def test_ddp(spark):
    train = example("ddp_training").train

    @as_if_on_two_hosts
    def with_backend(ctx):
        import torch

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return train(ctx), torch.distributed.get_backend()

    table = spark.range(4096).selectExpr("array(float(randn(1)), float(randn(2))) x")
    table = table.selectExpr("x", "float(3 * x[0] - x[1]) y")
    first, second = sgb.run(with_backend, table, workers=2, **SHARING)
    assert first == second == (pytest.approx([3, -1], abs=0.01), "nccl")


@pytest.mark.parametrize("trainer", ["accelerate", "lightning", "fsdp"])
def test_the_trainers_examples(spark, trainer, tmp_path):
    main = example(f"{trainer}_training").main
    main.__globals__["train"] = as_if_on_two_hosts(main.__globals__["train"])
    folder = [tmp_path] if trainer == "fsdp" else []
    first, second = main(spark, *folder, **SHARING)
    assert first == second == pytest.approx([3, -1], abs=0.01)
    if folder:  # a second run loads the shards onto the GPU, and the driver onto the host
        assert main(spark, *folder, **SHARING)[0] == pytest.approx(first, abs=0.01)
        assert sgb.load_checkpoint(tmp_path)["model"]["0.weight"].to_local().is_cpu


def test_transformers_trainer_trains_every_row_once_an_epoch(spark, tmp_path):
    @as_if_on_two_hosts
    def train(ctx):
        import torch
        import transformers

        ctx.init_torch()
        seen = []

        class Model(torch.nn.Linear):
            def forward(self, id):
                assert id.device == self.weight.device == torch.device(ctx.device)
                seen.extend(id.tolist())
                return {"loss": super().forward(id[:, None].float()).square().mean()}

        settings = transformers.TrainingArguments(
            str(tmp_path), num_train_epochs=2, save_strategy="no", report_to=[], disable_tqdm=True
        )
        model, rows = Model(1, 1), ctx.dataset(shuffle=True)
        transformers.Trainer(model, settings, rows.collate, rows).train()
        return seen, model.weight.item(), torch.distributed.get_backend()

    (ours, *first), (theirs, *second) = sgb.run(train, spark.range(49), 2, **SHARING)
    assert sorted(ours + theirs) == sorted([*range(49)] * 2)
    assert first == second and first[1] == "nccl"


def test_a_killed_rank_resumes_with_the_weights_of_an_undisturbed_run(spark, tmp_path):
    def train(fatal_step, ctx):
        import torch

        ctx.init_torch()
        state = ctx.load_checkpoint() or {"weight": torch.zeros(1, device=ctx.device), "seen": []}
        for batch in ctx.batches(8, epochs=2, shuffle=True):
            torch.distributed.all_reduce(total := batch["id"].sum())
            state["weight"] = 0.9 * state["weight"] + total
            state["seen"].append(batch["id"].tolist())
            step, mark = len(state["seen"]), tmp_path / "killed"
            if (step, ctx.rank) == (fatal_step, 1) and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 3 == 0:
                ctx.save_checkpoint(state)
        return state["weight"].item(), state["seen"]

    def run(fatal_step):
        each = as_if_on_two_hosts(functools.partial(train, fatal_step))
        folder = tmp_path / str(fatal_step)
        return sgb.run(each, spark.range(96), 2, checkpoint_dir=folder, max_restarts=1, **SHARING)

    assert run(8) == run(None) and (tmp_path / "killed").exists()
    assert sgb.load_checkpoint(tmp_path / "8")["weight"].is_cpu


def test_hybrid_sharding_splits_a_model_among_the_hosts_ranks(spark):
    @as_if_on_two_hosts
    def train(ctx):
        import torch
        from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, wrap

        ctx.init_torch()
        whole = torch.nn.Linear(8, 8, bias=False, device=ctx.device)
        how = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        model = FullyShardedDataParallel(whole, auto_wrap_policy=wrap.ModuleWrapPolicy([]), **how)
        model(torch.ones(1, 8, device=ctx.device)).sum().backward()
        return [part.grad.tolist() for part in model.parameters()]

    assert sgb.run(train, workers=2, **SHARING) == [[[1.0] * 32]] * 2


@pytest.mark.parametrize("stage", [1, 2])
def test_deepspeeds_zero(spark, stage):
    """Some of its versions, such as 0.18.9, call int() on the mask while they shard."""
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")

    @as_if_on_two_hosts
    def train(ctx):
        os.environ["DS_IGNORE_CUDA_DETECTION"] = "1"  # or its import would need nvcc
        import deepspeed
        import torch

        ctx.init_torch()
        model = torch.nn.Linear(2, 1, bias=False)
        config = {"train_micro_batch_size_per_gpu": 64, "zero_optimization": {"stage": stage}}
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for _ in range(300):
            x = torch.randn(64, 2, device=ctx.device)
            engine.backward((engine(x)[:, 0] - 3 * x[:, 0] + x[:, 1]).square().mean())
            engine.step()
        return model.weight[0].tolist(), os.environ["CUDA_VISIBLE_DEVICES"] == ctx.device.uuid

    first, second = sgb.run(train, workers=2, **SHARING)
    assert first == second == (pytest.approx([3, -1], abs=0.1), True)


def test_a_torchrun_script(tmp_path):
    """It starts its own process group, whose store listens on every interface."""
    script, weights = tmp_path / "train.py", tmp_path / "weights.json"
    source = (ROOT / "examples/torchrun_script.py").read_text()
    script.write_text(source.replace("import torch\n", f"import torch; {OWN_HOST}\n"))
    in_own_network(f"""
        import spark_gpu_bind as sgb
        from spark_gpu_bind.devices.inventory import read_inventory
        from spark_gpu_bind.testing import embedded_cluster

        with embedded_cluster([str(read_inventory().cards[0].index)], task_gpus=0.25):
            sgb.run_script({str(script)!r}, {str(weights)!r}, workers=2, **{SHARING})
    """)
    assert json.loads(weights.read_text()) == pytest.approx([3, -1], abs=0.01)
