"""Daft, as an engine of models.py."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peer_columns

_model_thread, _models = ThreadPoolExecutor(1), []


def on_daft(setup, processes=False, gpu_decode=False, sort=False):
    import daft

    work, windowed = setup.work, setup.work.kind == "recordings"
    daft.set_execution_config(maintain_order=False)
    native = work.kind == "photos" and not processes
    prepare = _decoded_by_daft if native else _preparer(work, processes)
    score = _decoding_model(setup) if gpu_decode else _lasting_model(setup)

    def job(folder):
        rows = daft.read_parquet(folder, file_path_column="path" if windowed else None)
        if sort:
            rows = rows.sort(daft.col("x").length())
        if not gpu_decode:
            rows = rows.into_batches(min(work.batch, work.group_rows))
            rows = rows.with_column("x", prepare(daft.col("x")))
        if windowed:
            rows = rows.explode("x", index_column="window")
        rows = rows.into_batches(work.batch).with_column("y", score(daft.col("x")))
        table = rows.exclude("x").to_arrow()
        return peer_columns.regrouped(table) if windowed else table

    yield job


def _decoded_by_daft(files):
    """Its `resize` takes only a fixed size, so the part that the crop would keep is cut first."""
    import daft
    from daft import functions
    from photo_work import CROP, RESIZE

    image, whole = functions.decode_image(files), daft.DataType.int64()
    width = functions.image_width(image).cast(whole)
    height = functions.image_height(image).cast(whole)
    side = functions.when(width < height, width).otherwise(height) * CROP // RESIZE
    box = functions.to_list((width - side) // 2, (height - side) // 2, side, side)
    square = functions.resize(functions.crop(image, box), CROP, CROP)
    return square.cast(daft.DataType.image("RGB", CROP, CROP))


def _preparer(work, processes):
    import daft

    kinds = daft.DataType
    returns = kinds.list(kinds.int32())
    if work.kind != "texts":
        kind, shape = peer_columns.LAYOUTS[work.kind]
        returns = kinds.fixed_size_list(kinds.uint8(), math.prod(shape) * np.dtype(kind).itemsize)

    @daft.func.batch(
        return_dtype=kinds.list(returns) if work.kind == "recordings" else returns,
        batch_size=min(work.batch, work.group_rows),
        use_process=processes,
    )
    def prepare(values):
        if work.kind == "recordings":
            return peer_columns.lists(*peer_columns.prepared_windows(work, values.to_pylist()))
        return peer_columns.prepared(work, values.to_pylist())

    return prepare


def _lasting_model(setup):
    """In this process, so that it is not loaded again for each job."""
    import daft

    returns = daft.DataType.float32()

    @daft.func.batch(return_dtype=returns, batch_size=setup.work.batch, use_process=False)
    def score(rows):
        column = rows.to_arrow()
        inputs = peer_columns.model_input(setup.work, getattr(column, "storage", column))
        return peer_columns.first_numbers(_on_one_thread(setup, inputs))

    return score


def _on_one_thread(setup, inputs):
    """Daft calls from a thread for each core, and hangs on a GPU if they all run the model."""
    return _model_thread.submit(_call_model, setup, inputs).result()


def _call_model(setup, inputs):
    if not _models:
        _models.append(setup.load_for_host_arrays())
    return _models[0](inputs)


def _decoding_model(setup):
    """Several processes, so that some decode while others score."""
    import daft

    @daft.cls(max_concurrency=min(setup.copies, setup.cores), use_process=True)
    class Model:
        def __init__(self):
            self.model = setup.load_for_files()

        @daft.method.batch(return_dtype=daft.DataType.float32(), batch_size=setup.work.batch)
        def score(self, files):
            return peer_columns.first_numbers(self.model(files.to_pylist()))

    return Model().score
