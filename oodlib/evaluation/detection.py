"""Replicates for an object detector's record, whose ``scores`` has a row for each box and method.

Its table ``images`` also lists the images without a box. An image is resampled with all its boxes.
"""

from collections.abc import Mapping

import pandas as pd

from oodlib import metrics
from oodlib.evaluation.bootstrap import bootstrap_mean, bootstrap_metric


def bootstrap_box_metric(
    scores: pd.DataFrame, images: pd.DataFrame, metric: str = "auroc", seed: int = 0
) -> pd.DataFrame:
    """Return a metric's replicates over boxes.

    Args:
        scores: The boxes to evaluate.
        images: All the images, with ``dataset`` and ``role``.
        metric: One of :mod:`oodlib.metrics`.
        seed: For the counts.

    Returns:
        Replicates, indexed by ``method`` and ``dataset``; NaN where either side has no box.
    """
    datasets = sorted(images.dataset[images.role == "ood"].unique())
    index = pd.MultiIndex.from_product(
        [_list_methods(scores), datasets], names=["method", "dataset"]
    )
    return bootstrap_metric(scores.assign(unit=scores.id), metric, seed).reindex(index)


def bootstrap_box_counts(scores: pd.DataFrame, images: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return the replicates of the mean number of boxes in an image.

    Args:
        scores: The boxes to count.
        images: All the images, with ``dataset`` and ``id``.
        seed: For the counts.

    Returns:
        Replicates, indexed by ``method`` and ``dataset``.
    """
    means = {}
    for name, listed in images.groupby("dataset"):
        boxes = scores[scores.dataset == name]
        counts = pd.crosstab(boxes.method.astype(object), boxes.id.astype(object))
        counts = counts.reindex(index=_list_methods(scores), columns=listed.id, fill_value=0)
        means[name] = bootstrap_mean(counts, seed)
    return pd.concat(means, names=["dataset", "method"]).swaplevel().sort_index()


def filter_by_confidence(scores: pd.DataFrame, thresholds: Mapping[str, float]) -> pd.DataFrame:
    """Return the boxes that a detector reports.

    Args:
        scores: Boxes, with ``confidence`` and ``variant``.
        thresholds: The lowest confidence of each variant.

    Returns:
        The rows that reach it.
    """
    return scores[scores.confidence >= scores.variant.map(thresholds).astype(float)]


def compute_thresholds(scores: pd.DataFrame, tpr: float = 0.95) -> "pd.Series[float]":
    """Return each method's :func:`~oodlib.metrics.threshold_at_tpr`.

    Args:
        scores: A record's table.
        tpr: The fraction of a method's ID rows to accept.

    Returns:
        The thresholds, indexed by ``method``.
    """
    id_scores = scores[scores.role == "id"].groupby("method", observed=True).score
    return id_scores.agg(lambda values: metrics.threshold_at_tpr(values, tpr))


def select_accepted(scores: pd.DataFrame, tpr: float = 0.95) -> pd.DataFrame:
    """Return the rows that their method accepts as ID.

    Args:
        scores: A record's table.
        tpr: The fraction of a method's ID rows to accept.

    Returns:
        The rows that reach the threshold. Those of OOD images are false positives.
    """
    return scores[scores.score >= scores.method.map(compute_thresholds(scores, tpr)).astype(float)]


def _list_methods(scores: pd.DataFrame) -> list[str]:
    # A record's column is categorical, so that a method without any box is still known.
    return list(scores.method.astype("category").cat.categories)
