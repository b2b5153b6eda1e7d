"""Scores of the whole table, where XGBoost would average the scores of the ranks' own rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from xgboost import Booster, DMatrix, collective

from spark_gpu_bind.data.formats import NumpyFormat, download
from spark_gpu_bind.xgboost.features.encoder import Floats
from spark_gpu_bind.xgboost.fit.objectives import metric_names
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.keywords import Metric
from spark_gpu_bind.xgboost.saved.description import RANKER

Weights = NDArray[np.float64]
AREAS = ("auc", "aucpr")
_MOST_THRESHOLDS = 1 << 16  # from each rank
_ROW_FIELDS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")


def on_all_rows(metric: Metric, matrices: Sequence[DMatrix]) -> Metric:
    """A custom metric that gets every rank's predictions, and a matrix of all but the features."""
    tables = {}
    for own in matrices:
        rows = int(collective.allreduce(np.array([own.num_row()]), collective.Op.SUM)[0])
        tables[id(own)] = table = DMatrix(csr_matrix((rows, 0), dtype=np.float32))
        if (queries := _gathered(np.diff(own.get_uint_info("group_ptr")))).size:
            table.set_group(queries)
        for name in _ROW_FIELDS:
            if (values := _gathered(own.get_float_info(name))).size:
                table.set_float_info(name, values)
    return lambda scores, own: metric(_gathered(scores), tables[id(own)])


def corrected(
    booster: Booster, values: FitValues, matrices: Sequence[tuple[DMatrix, str]], on: NumpyFormat
) -> Iterator[tuple[str, str, float]]:
    """The scores to put in place of XGBoost's, each after the names of its rows and its metric."""
    asked = set(AREAS).intersection(metric_names(values.parameters))
    # A ranker's areas are those of its queries, each of which lies on one rank.
    if asked and values.gang.workers > 1 and values.task != RANKER:
        for matrix, rows in matrices:
            areas = _areas(booster, matrix, on)
            yield from ((rows, name, areas[name]) for name in asked)


def _areas(booster: Booster, matrix: DMatrix, target: NumpyFormat) -> dict[str, float]:
    """Each of AREAS. Several classes or labels are averaged as XGBoost averages them."""
    rows, library = matrix.num_row(), target.library
    own = [booster.predict(matrix), matrix.get_label()]
    widths = np.array([values.size // max(rows, 1) for values in own])
    outputs, labelled = collective.allreduce(widths, collective.Op.MAX)
    scores = target.upload(own[0].reshape(rows, outputs))
    labels = target.upload(own[1].reshape(rows, labelled))
    weights = target.upload(given) if (given := matrix.get_weight()).size else library.ones(rows)
    curves = []
    for n in range(outputs):
        positive = (labels[:, n] if labelled == outputs else labels[:, 0] == n) * weights
        curves.append(_curve(scores[:, n], positive, weights - positive, target))
    with np.errstate(divide="ignore", invalid="ignore"):  # without both classes, there is no area
        roc, precision = zip(*(_areas_under(*curve) for curve in curves), strict=True)
    prevalence = None if labelled == outputs else [hits.sum() for hits, _ in curves]
    return {"auc": float(np.average(roc, weights=prevalence)), "aucpr": float(np.mean(precision))}


def _curve(scores: Floats, positive: Floats, negative: Floats, target: NumpyFormat) -> Weights:
    """The table's positive and negative weight at each threshold and between two, highest first.

    The thresholds are the scores of positive rows. With all of them, the areas are exact; with
    more than _MOST_THRESHOLDS on a rank, the few rows between two thresholds count as tied.
    """
    library = target.library
    own = library.sort(scores[positive > 0])
    own = download(own[:: len(own) // _MOST_THRESHOLDS + 1].copy())
    thresholds = target.upload(np.append(np.unique(_gathered(own)), np.float32("nan")))
    below = library.searchsorted(thresholds, scores)
    steps, count = 2 * below + (thresholds[below] == scores), 2 * len(thresholds)
    sums = np.zeros((2, count))
    if len(scores):  # CuPy counts no empty array
        sums[:] = [download(library.bincount(steps, w, count)) for w in (positive, negative)]
    return collective.allreduce(sums, collective.Op.SUM).reshape(2, count)[:, ::-1]


def _areas_under(hits: Weights, misses: Weights) -> tuple[float, float]:
    """The ROC curve and the precision-recall curve. Within a step, both kinds come evenly."""
    hits_before, rows_before = hits.cumsum() - hits, (hits + misses).cumsum() - hits - misses
    roc = (misses * (hits_before + hits / 2)).sum() / (hits.sum() * misses.sum())
    share = hits / (hits + misses)
    lead = (hits_before - share * rows_before) * np.log1p((hits + misses) / rows_before)
    integral = share * (hits + np.where(rows_before > 0, lead, 0))
    return float(roc), float(integral[hits > 0].sum() / hits.sum() if misses.any() else np.nan)


def _gathered(own: Floats) -> Floats:
    """Every rank's values, in their order. XGBoost's broadcast would unpickle from the network."""
    rank, facts = collective.get_rank(), np.zeros(collective.get_world_size() + 1, np.int64)
    facts[rank], facts[-1] = own.size, own.shape[1] if own.ndim > 1 and own.size else 0
    *sizes, width = collective.allreduce(facts, collective.Op.MAX)
    whole = np.zeros(sum(sizes), own.dtype)
    whole[sum(sizes[:rank]) :][: own.size] = own.ravel()
    whole = collective.allreduce(whole, collective.Op.SUM) if whole.size else whole
    return whole.reshape(-1, width) if width else whole
