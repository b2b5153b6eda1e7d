"""Ray Data, as an engine of models.py. Tasks prepare, and actors hold the model."""

import logging
import tempfile

import numpy as np
import peer_columns
import pyarrow as pa
import pyarrow.compute as pc


def on_ray(setup, gpu_decode=False, sort=False):
    import ray
    import ray.data

    work, copies = setup.work, min(setup.copies, setup.cores) if gpu_decode else 1

    class Model:
        def __init__(self):
            self.model = setup.load_for_files() if gpu_decode else setup.load_for_host_arrays()

        def __call__(self, batch):
            column = batch["x"]
            inputs = column.to_pylist() if gpu_decode else peer_columns.model_input(work, column)
            results = peer_columns.first_numbers(self.model(inputs))
            return batch.drop_columns("x").append_column("y", results)

    def prepare(batch):
        values, others = batch["x"].to_pylist(), batch.drop_columns("x")
        if work.kind != "recordings":
            return others.append_column("x", peer_columns.prepared(work, values))
        features, counts = peer_columns.prepared_windows(work, values)
        others = others.take(np.arange(len(counts)).repeat(counts))
        numbers = pa.array(np.concatenate([np.arange(count) for count in counts]))
        return others.append_column("window", numbers).append_column("x", features)

    def job(folder):
        arrow = {"batch_format": "pyarrow"}
        rows = ray.data.read_parquet(folder, include_paths=work.kind == "recordings")
        if sort:
            rows = rows.map_batches(_with_length, **arrow).sort("length")
        if not gpu_decode:
            # A batch larger than a block would gather blocks, and leave cores without a task.
            rows = rows.map_batches(prepare, batch_size=min(work.batch, work.group_rows), **arrow)
        if work.kind == "recordings":  # or each block would end in a short batch
            rows = rows.repartition(target_num_rows_per_block=work.batch, strict=True)
        scored = rows.map_batches(
            Model,
            batch_size=work.batch,
            compute=ray.data.ActorPoolStrategy(
                size=copies, max_tasks_in_flight_per_actor=8 // copies or 1
            ),
            num_gpus=0 if setup.device == "cpu" else 1 / copies,
            num_cpus=0,
            **arrow,
        )
        table = pa.concat_tables(scored.iter_batches(batch_size=None, **arrow))
        return peer_columns.regrouped(table) if work.kind == "recordings" else table

    quiet = {"include_dashboard": False, "logging_level": "ERROR"}
    with (
        tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as logs,
        ray.init(num_cpus=setup.cores, _node_ip_address="127.0.0.1", _temp_dir=logs, **quiet),
    ):
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.WARNING)
        yield job


def _with_length(batch):
    return batch.append_column("length", pc.binary_length(batch["x"]))
