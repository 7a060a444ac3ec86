"""From replicates to estimates, 95% confidence intervals, ranks and ties."""

import numpy as np
import pandas as pd

from oodlib import metrics
from oodlib._core.intervals import Sample, compute_metric_bounds
from oodlib.evaluation.bootstrap import iter_trials


def summarise_replicates(replicates: pd.DataFrame, metric: str | None = None) -> pd.DataFrame:
    """Return each row's estimate and percentile interval.

    Args:
        replicates: (results, 1 + replicates).
        metric: If given, the rows are ranked by it, and undefined ones are dropped.

    Returns:
        ``value``, ``low`` and ``high``. With ``metric``, sorted from the best and with ``rank`` and
        ``tied``: whether the paired interval of the difference from the best includes zero.
    """
    estimates = [metrics.estimate(row) for row in replicates.to_numpy()]
    summary = pd.DataFrame(estimates, replicates.index, list(metrics.Estimate._fields))
    if metric is None:
        return summary
    replicates, summary = replicates.dropna(), summary.dropna()
    if summary.empty:
        return summary
    signed = replicates * (-1 if metric.startswith("fpr") else 1)
    differences = summarise_replicates(signed - signed.iloc[signed[0].argmax()])
    summary["rank"] = signed[0].round(12).rank(method="min", ascending=False).astype(int)
    summary["tied"] = (differences.high >= 0) | (summary["rank"] == 1)
    return summary.sort_values("rank", kind="stable")


def compute_bounds_by_method(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return an analytic interval of the mean over OOD sets, which is valid for a few images too.

    Args:
        scores: As for :func:`bootstrap_metric`, with the column ``unit``.
        metric: One of :mod:`oodlib.metrics`.

    Returns:
        ``low`` and ``high``, indexed by ``method`` and averaged over its trials.
    """
    bounds = []
    for method, id_rows, ood_sets in iter_trials(scores):
        sides = [(r.score, np.ones((len(r), 1), int)) for r in (id_rows, *ood_sets.values())]
        value = float(metrics.weighted(sides[0], sides[1:], metric).mean())
        ood_rows = pd.concat(rows.assign(weight=1 / len(rows)) for rows in ood_sets.values())
        id_sample = Sample(id_rows.score.to_numpy(), id_rows.unit.to_numpy())
        ood_sample = Sample(*(ood_rows[name].to_numpy() for name in ("score", "unit", "weight")))
        bounds.append((method, *compute_metric_bounds(metric, value, id_sample, ood_sample)))
    return pd.DataFrame(bounds, columns=["method", "low", "high"]).groupby("method").mean()


def widen_intervals(summary: pd.DataFrame, bounds: pd.DataFrame) -> pd.DataFrame:
    """Return a summary whose intervals also cover other bounds.

    Args:
        summary: What :func:`summarise_replicates` returns.
        bounds: ``low`` and ``high`` for the same rows.

    Returns:
        A copy with the wider ``low`` and ``high``.
    """
    bounds = bounds.reindex(summary.index)
    return summary.assign(
        low=np.minimum(summary.low, bounds.low), high=np.maximum(summary.high, bounds.high)
    )
