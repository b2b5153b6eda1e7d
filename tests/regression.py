"""A small regression table for the estimators' tests, and a model's output as an array."""

import numpy as np
import pandas as pd

XY = ["x", "y"]


def plane(rows=600, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 2)).astype("f4"), columns=XY)
    return frame.assign(label=frame.x * 2 - frame.y + random.normal(size=rows) / 2)


def predicted(model, table, name="prediction"):
    values = [row[0] for row in model.transform(table).select(name).collect()]
    return np.array([v.toArray() if hasattr(v, "toArray") else v for v in values])
