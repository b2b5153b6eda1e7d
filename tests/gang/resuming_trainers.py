"""Each trainer runs undisturbed, and then resumes by its own means in a new `run`.

The program prints every rank's batches as JSON. Its first argument is a folder.
"""

import json
import os
import sys
from pathlib import Path

import spark_gpu_bind as sgb

ROWS, HELD_OUT, SIZE = 41, 17, 4  # ranks hold 21 and 20 rows, in 6 steps
LOADERS = {
    "alone": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 1, "persistent_workers": True},
}


def wrapped(rows):
    """In a dataset of the user's own, which has no length."""
    import torch

    class Unsized(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(self.rows)

    (dataset := Unsized()).rows = rows
    return dataset


def lightning(ctx, folder, resuming):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return (self.weight - batch["id"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(loader, saved=None, callbacks=()):
        model = Model()
        lightning.Trainer(
            accelerator="gpu" if ctx.device.is_gpu else "cpu", devices=1, num_nodes=ctx.world_size, max_epochs=3,
            logger=False, enable_progress_bar=False, enable_model_summary=False,
            enable_checkpointing=bool(callbacks), callbacks=list(callbacks),
        ).fit(model, loader, ckpt_path=saved and folder / f"{saved}.ckpt")  # fmt: skip
        return {"seen": model.seen, "weight": model.weight.item()}

    def loader(name):
        if name == "unsized":
            return torch.utils.data.DataLoader(wrapped(ctx.dataset(SIZE, shuffle=True)), None)
        if name == "batches":
            return ctx.batches(SIZE, shuffle=True)
        return torch.utils.data.DataLoader(ctx.dataset(SIZE, shuffle=True), None, **LOADERS[name])

    if not resuming:
        savers = [
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
            ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2),
        ]
        fit(
            loader("unsized"),
            callbacks=[
                ModelCheckpoint(folder, "unsized-{step}", save_top_k=-1, every_n_train_steps=2)
            ],
        )
        return fit(loader("alone"), callbacks=savers)
    cases = [("alone", "step=12"), ("batches", "step=8"), ("persistent", "step=2")]
    cases += [("unsized", f"unsized-step={step}") for step in (6, 8)]
    cases += [(name, saved) for name in ("alone", "workers") for saved in ("epoch=0", "step=8")]
    return {f"{name} {saved}": fit(loader(name), saved) for name, saved in cases}


def transformers(ctx, folder, resuming):
    import torch
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, id, labels):
            self.seen.append(id.tolist())
            loss = (super().forward(id[:, None] / 9) - 1).square() if self.training else id.float()
            return {"loss": loss.mean(), "logits": id}

    def trainer(evaluated=SIZE, **options):
        torch.manual_seed(0)
        model, rows = Model(1, 1), ctx.dataset(shuffle=True)
        model.seen = []
        settings = transformers.TrainingArguments(
            str(folder), use_cpu=not ctx.device.is_gpu, num_train_epochs=3, save_steps=2,
            save_strategy="no" if resuming else "steps", report_to=[], disable_tqdm=True,
            per_device_train_batch_size=SIZE, per_device_eval_batch_size=evaluated, **options,
        )  # fmt: skip
        return transformers.Trainer(
            model, settings, rows.collate, rows, ctx.dataset(split="validation"),
            compute_metrics=lambda found: {"ids": sorted(found.predictions.tolist())},
        )  # fmt: skip

    def train(step=None, **options):
        (made := trainer(**options)).train(step and str(folder / f"checkpoint-{step}"))
        return {"seen": made.model.seen, "weight": made.model.weight.item()}

    if not resuming:
        return train()
    return {
        **{f"{n} {step}": train(step, dataloader_num_workers=n) for n in (0, 2) for step in (6, 8)},
        "drop_last": train(dataloader_drop_last=True),
        "evaluated": [
            trainer(size, dataloader_num_workers=n).evaluate()
            for size, n in [(SIZE, 0), (SIZE, 1), (1, 0)]
        ],
    }


def accelerate(ctx, folder, resuming):
    import accelerate
    import torch

    accelerator, rows = accelerate.Accelerator(cpu=not ctx.device.is_gpu), ctx.dataset(shuffle=True)
    plain = torch.utils.data.DataLoader(rows, SIZE, collate_fn=rows.collate, drop_last=True)
    loader, seen = accelerator.prepare(plain), []
    if resuming:
        accelerator.load_state(str(folder))
    next(iter(loader))
    for epoch in range(resuming, 3):
        skips = resuming and epoch == 1
        for batch in accelerate.skip_first_batches(loader, 2) if skips else loader:
            seen.append(batch["id"].tolist())
            if len(seen) == len(loader) + 2 and not resuming:
                accelerator.save_state(str(folder))
    held_out = torch.cat([batch["id"] for batch in ctx.batches(SIZE, split="validation")])
    assert sorted(accelerator.gather_for_metrics(held_out).tolist()) == list(range(HELD_OUT))
    return seen


def plain_loader(ctx, folder, resuming):
    """With a look, and the checkpoints of `run`."""
    import torch

    options = LOADERS["workers" if resuming else "alone"]
    loader = torch.utils.data.DataLoader(ctx.dataset(SIZE, shuffle=True, seed=1), None, **options)
    held_out = torch.utils.data.DataLoader(
        wrapped(ctx.dataset(SIZE, split="validation")), None, num_workers=1
    )
    first, seen = ctx.load_checkpoint() or 0, []
    next(iter(loader))
    for epoch in range(first, 3):
        seen += [batch["id"].tolist() for _, batch in zip(range(len(loader)), loader, strict=False)]
        if resuming:  # which must not use up an epoch of the training rows
            assert len(list(held_out)) == 3
        if epoch == 0:
            ctx.save_checkpoint(1)
    return seen


def train_all(ctx, folder):
    resuming = (folder / "accelerate").exists()
    os.environ.update(NCCL_HOSTID=f"host{ctx.rank}", NCCL_IB_DISABLE="1")  # to share one card
    ctx.init_torch()
    return {
        trainer.__name__: trainer(ctx, folder / trainer.__name__, resuming)
        for trainer in (accelerate, plain_loader, lightning, transformers)
    }


def both_runs(spark, folder, **where):
    def run(table):
        options = {"validation": table.where(f"id < {HELD_OUT}"), "checkpoint_dir": folder / "run"}
        return sgb.run(lambda ctx: train_all(ctx, folder), table, 2, **where, **options)

    table = spark.range(ROWS).selectExpr("id", "id labels")
    return run(table.coalesce(1)), run(table.repartition(3))


if __name__ == "__main__":
    from spark_gpu_bind.testing import simulated_cluster

    with simulated_cluster(2) as cluster:
        print(json.dumps(both_runs(cluster.spark, Path(sys.argv[1]), device="cpu")))
