"""Interrupted jobs, whose checkpoints of format 1 lie beside this file.

Commit fc57db8 wrote them, with: PYTHONPATH=that_tree python tests/gang/released/make.py
"""

import contextlib
import json
import tempfile
from pathlib import Path

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import RankError
from spark_gpu_bind.testing import simulated_cluster


def one_loop(ctx, stop):
    seen = ctx.load_checkpoint() or []
    for batch in ctx.batches(8, "numpy", epochs=3, shuffle=True, seed=5):
        seen.append(batch["id"].tolist())
        if len(seen) == stop:
            ctx.save_checkpoint(seen)
            raise InterruptedError
    return seen


def a_loop_for_each_epoch(ctx, stop):
    epoch, seen = ctx.load_checkpoint() or (0, [])
    while epoch < 3:
        seen += [batch["id"].tolist() for batch in ctx.batches(8, "numpy", shuffle=True)]
        epoch += 1
        if stop:
            ctx.save_checkpoint((epoch, seen))
            raise InterruptedError
    return seen


JOBS = {
    "mapped": (one_loop, {"validation": True}),
    "arrow": (a_loop_for_each_epoch, {"direct_read": False}),
    "unbalanced": (one_loop, {"balance": False}),
}


def run(spark, name, folder, stop=None):
    loop, options = JOBS[name]
    table = spark.range(0, 101, 1, 4).selectExpr("id", "array(double(id), 1d) x", "string(id) s")
    if "validation" in options:
        options = {"validation": table.where("id < 9")}
    return sgb.run(
        lambda ctx: loop(ctx, stop), table, 2, device="cpu", checkpoint_dir=folder, **options
    )


if __name__ == "__main__":
    here, undisturbed = Path(__file__).parent, {}
    with simulated_cluster(2) as cluster, tempfile.TemporaryDirectory() as unused:
        for name in JOBS:
            undisturbed[name] = run(cluster.spark, name, Path(unused, name))
            with contextlib.suppress(RankError):
                run(cluster.spark, name, here / name, stop=10)
    (here / "undisturbed.json").write_text(json.dumps(undisturbed) + "\n")
