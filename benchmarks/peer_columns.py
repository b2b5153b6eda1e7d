"""Prepared batches as Arrow columns, which is how the peers pass them between their stages."""

import numpy as np
import pyarrow as pa

LAYOUTS = {"photos": (np.uint8, (224, 224, 3)), "recordings": (np.float16, (80, 3000))}


def prepared(work, values):
    rows = work.code.prepare(values)
    if work.kind == "texts":  # a later stage may cut other batches, so padding waits until then
        return lists(pa.array(rows[rows > 0]), (rows > 0).sum(1))
    return pa.FixedSizeListArray.from_arrays(rows.view(np.uint8).ravel(), rows[0].nbytes)


def model_input(work, column):
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    flat = column.flatten().to_numpy()
    if work.kind == "texts":
        lengths = column.value_lengths().to_numpy()
        tokens = np.zeros((len(lengths), lengths.max()), np.int32)
        tokens[np.arange(lengths.max()) < lengths[:, None]] = flat
        return tokens
    kind, shape = LAYOUTS[work.kind]
    return flat.view(kind).reshape(-1, *shape)


def prepared_windows(work, files):
    """The features of all windows of these recordings, and how many each has."""
    windows = [list(work.code.windows(data)) for data in files]
    return prepared(work, [each for row in windows for each in row]), list(map(len, windows))


def lists(values, lengths):
    return pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), values)


def first_numbers(results):
    return pa.array(results.reshape(len(results), -1)[:, 0])


def regrouped(windows):
    """A row for each recording. The driver does this, which spares the peers a shuffle."""
    in_order = windows.sort_by("window")
    rows = in_order.group_by(["path", "id"], use_threads=False).aggregate([("y", "list")])
    return pa.table({"id": rows["id"], "y": rows["y_list"]})
