"""Lightning tells an IterableDataset nothing of its epoch, and resumes one from its first batch."""

import functools
from types import ModuleType
from typing import Any

from spark_gpu_bind import patches
from spark_gpu_bind.gang.rank.batches import Batches
from spark_gpu_bind.gang.rank.passes import Passes


def adapt(passes: Passes, home: ModuleType) -> None:
    if not hasattr(home, "_FitLoop"):  # before Lightning 2
        return
    fit_loop, epoch_loop = home._FitLoop, home._TrainingEpochLoop
    begin_epoch, begin_batches = fit_loop.setup_data, epoch_loop.on_run_start

    @functools.wraps(begin_epoch)
    def setup_data(loop: Any) -> None:
        """Called before each epoch, and before a loader without a length is read ahead."""
        passes.set_all_epochs(loop.epoch_progress.current.processed)
        begin_epoch(loop)

    @functools.wraps(begin_batches)
    def on_run_start(loop: Any, fetcher: Any) -> None:
        loaders = fetcher.combined_loader.flattened
        resumed = loop.restarting or getattr(loop.trainer.fit_loop, "is_resuming", False)
        keeps_its_place = any(hasattr(loader, "load_state_dict") for loader in loaders)
        skips = resumed and passes.in_use and not keeps_its_place and any(map(_is_stream, loaders))
        saved_at_step = getattr(loop, "restarted_on_train_batch_end", False)
        if skips and saved_at_step and loop.batch_progress.is_last_batch:
            loop.batch_progress.reset_on_run()  # or an epoch without a length inherits the count
        begin_batches(loop, fetcher)
        if skips:
            iter(fetcher)  # it may have read ahead before the epoch was known
            batches = getattr(fetcher, "iterator_wrapper", fetcher)
            for _ in range(loop.batch_progress.current.ready):
                next(batches, None)

    patches.install("lightning._FitLoop.setup_data", fit_loop, setup_data)
    patches.install("lightning._TrainingEpochLoop.on_run_start", epoch_loop, on_run_start)


def _is_stream(loader: object) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(getattr(loader, "dataset", loader), Batches | IterableDataset)
