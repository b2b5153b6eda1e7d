"""Accelerate, and so Transformers' Trainer, expects every rank to hold the whole dataset."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from spark_gpu_bind import patches
from spark_gpu_bind.gang.rank.passes import Passes
from spark_gpu_bind.gang.rank.split import caller

_FILE = "spark_gpu_bind_epochs_{}.json"
_UNSHARDED = {
    "num_processes": 1,
    "process_index": 0,
    "dispatch_batches": False,
    "split_batches": False,
    "torch_device_mesh": None,
}


def adapt(rank: int, passes: Passes, home: ModuleType) -> None:
    _prepare_without_sharding(home)
    _gather_each_row_once(passes, home)
    _keep_the_epoch(rank, passes, home)


def _prepare_without_sharding(home: ModuleType) -> None:
    from spark_gpu_bind.gang.rank.dataset import RankDataset

    stock = home.prepare_data_loader

    @functools.wraps(stock)
    def prepare(loader: Any, *arguments: object, **options: object) -> object:
        # With a device mesh, several ranks may need the same rows, so that is left to be refused.
        if isinstance(loader.dataset, RankDataset) and not _shares_rows(options):
            drop_last = loader.drop_last
            if frame := caller("Trainer."):  # which keeps it from an IterableDataset's loader
                drop_last |= frame.f_locals["self"].args.dataloader_drop_last
            evaluates = bool(caller("Trainer.get_eval_dataloader", "Trainer.get_test_dataloader"))
            loader = loader.dataset.in_equal_steps(loader, drop_last, fills=evaluates)
            options |= _UNSHARDED
        return stock(loader, *arguments, **options)

    patches.install("accelerate.accelerator.prepare_data_loader", home, prepare)


def _shares_rows(options: Mapping[str, Any]) -> bool:
    if not (mesh := options.get("torch_device_mesh")):
        return False
    return any(not axis.startswith("dp") and mesh[axis].size() > 1 for axis in mesh.mesh_dim_names)


def _gather_each_row_once(passes: Passes, home: ModuleType) -> None:
    """Accelerate's own loaders give all ranks batches of one size, by repeating rows."""
    import torch

    from spark_gpu_bind.gang.rank.dataset import RankDataset

    stock = home.Accelerator.gather_for_metrics

    @functools.wraps(stock)
    def gather_for_metrics(
        self: Any, input_data: object, use_gather_object: bool = False
    ) -> object:
        loader = self.gradient_state.active_dataloader
        rows: list[int] = []  # each rank's in this step, if a loop is running
        if isinstance(dataset := getattr(loader, "dataset", None), RankDataset):
            step = dataset.loop.taken - (1 if loader.end_of_dataloader else 2)  # it reads one ahead
            rows = [dataset.source.sizes(rank)[step] for rank in range(self.num_processes)]
            full = dataset.source.size
        elif loader is not None or not passes.in_use:
            return stock(self, input_data, use_gather_object)

        def gather(tensor: torch.Tensor) -> object:
            if not tensor.ndim:
                return self.gather(tensor)
            lengths = self.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
            filling = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
            parts = self.gather(torch.cat([tensor, filling])).tensor_split(len(lengths))
            if rows and set(lengths) == {full}:
                lengths = rows  # Trainer repeats a loss as for a full batch
            elif rows:  # a rank without rows was given a filling
                lengths = [real and length for real, length in zip(rows, lengths, strict=True)]
            return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

        try:
            home.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return stock(self, input_data if not rows or rows[self.process_index] else [], True)
        return home.recursively_apply(gather, input_data)

    patches.install(
        "accelerate.Accelerator.gather_for_metrics", home.Accelerator, gather_for_metrics
    )


def _keep_the_epoch(rank: int, passes: Passes, home: ModuleType) -> None:
    save, load = home.save_accelerator_state, home.load_accelerator_state

    @functools.wraps(save)
    def save_state(folder: str, *arguments: object, **options: object) -> object:
        if passes.in_use:
            Path(folder, _FILE.format(rank)).write_text(json.dumps(passes.save(with_places=False)))
        return save(folder, *arguments, **options)

    @functools.wraps(load)
    def load_state(folder: str, *arguments: object, **options: object) -> object:
        files = (Path(folder, _FILE.format(each)) for each in (rank, 0))  # if only rank 0 saved
        if (file := next(filter(Path.exists, files), None)) and not passes.restored:
            passes.note_load()
            passes.restore(json.loads(file.read_text()))
        return load(folder, *arguments, **options)

    patches.install("accelerate.accelerator.save_accelerator_state", home, save_state)
    patches.install("accelerate.accelerator.load_accelerator_state", home, load_state)
