import os
import signal
import warnings

import pytest

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import NoGpuError, PreflightError, RankError

pytestmark = pytest.mark.torch


@pytest.mark.lowest
def test_ddp_keeps_ranks_in_step_when_one_has_no_rows(spark):
    def train(ctx):
        import torch

        ctx.init_torch()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for batch in ctx.batches(50, epochs=20):
            optimizer.zero_grad()
            ((model(batch["x"][:, None])[:, 0] - 3 * batch["x"]) ** 2).mean().backward()
            optimizer.step()
        return ctx.rows, model.module.weight.item()

    table = spark.range(0, 200, 1, 1).selectExpr("float(randn(1)) x")
    first, second = sgb.run(train, table, workers=2, device="cpu", balance=False)
    assert (first[0], second[0]) == (200, 0)
    assert first[1] == second[1] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(("how", "kind"), [("kill", "died"), ("raise", "raised")])
def test_a_collective_that_lost_its_peer_is_not_taken_for_the_cause(spark, tmp_path, how, kind):
    def train(ctx):
        import time

        import torch

        ctx.init_torch("gloo")
        ctx.all_gather(None)
        if ctx.rank == 0:
            torch.distributed.all_reduce(torch.ones(1))
        torch.distributed.destroy_process_group()
        time.sleep(0.1)  # so that rank 0 fails first
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("no nccl socket for barrier_price")

    with pytest.raises(RankError) as caught:
        sgb.run(train, workers=2)
    assert (caught.value.rank, caught.value.kind) == (1, kind)


@pytest.mark.lowest
def test_a_module_and_ragged_tensors_come_back_without_a_warning(spark):
    def train(ctx):
        import torch

        result = torch.nn.Linear(2, 1), next(ctx.batches(9, ragged=True))["ids"]
        warnings.filterwarnings("error", category=UserWarning)
        return result

    table = spark.range(0, 2, 1, 1).selectExpr("sequence(0, id) ids")
    ((module, ids),) = sgb.run(train, table, device="cpu", balance=False)
    assert module.weight.shape == (1, 2)
    assert [(type(row).__name__, row.tolist()) for row in ids] == [
        ("Tensor", [0]),
        ("Tensor", [0, 1]),
    ]


def test_a_gpu_that_pytorch_cannot_use_is_an_error_not_a_cpu_run(spark):
    with pytest.raises(PreflightError, match="NCCL is missing"):
        sgb.run(lambda ctx: ctx.init_torch("nccl"), device="cpu")
    # No build of PyTorch can use a simulated GPU.
    with pytest.raises((PreflightError, NoGpuError), match=r"PyTorch \S+ (on cuda:0 )?cannot use"):
        sgb.run(lambda ctx: ctx.init_torch())
