"""Analytic confidence intervals, which stay valid where a bootstrap of a few scores does not."""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtri

Bounds = tuple[float, float]

_SIMULATION_COUNT = 4000


class Sample(NamedTuple):
    """Scores with optional groups and weights; by default independent and equally weighted."""

    scores: np.ndarray
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None

    def count_independent(self) -> float:
        """Return Kish's effective sample size, taking a group's scores as fully correlated."""
        weights = np.ones(len(self.scores)) if self.weights is None else self.weights
        if self.groups is not None:
            weights = np.bincount(np.unique(self.groups, return_inverse=True)[1], weights)
        return float(weights.sum() ** 2 / np.square(weights).sum())

    def compute_fraction_below(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the weighted fraction of the scores under each threshold."""
        order = np.argsort(self.scores)
        weights = np.ones(len(order)) if self.weights is None else self.weights[order]
        totals = np.append(0, np.cumsum(weights))
        return totals[np.searchsorted(self.scores[order], thresholds)] / totals[-1]


def compute_proportion_bounds(fraction: float, count: float, level: float = 0.95) -> Bounds:
    """Return the Clopper-Pearson interval of a fraction of ``count`` independent trials."""
    successes, failures, tail = fraction * count, (1 - fraction) * count, (1 - level) / 2
    low = betaincinv(successes, failures + 1, tail) if fraction > 0 else 0
    high = betaincinv(successes + 1, failures, 1 - tail) if fraction < 1 else 1
    return float(low), float(high)


def compute_rejection_bounds(
    id_sample: Sample, ood_sample: Sample, tpr: float, level: float = 0.95
) -> Bounds:
    """Return an interval for the fraction of OOD images under the threshold of this ``tpr``.

    It covers the variance of the threshold, which lies between two order statistics of the ID
    scores whose rank is binomial, and that of the OOD images.
    """
    generator, id_count = np.random.default_rng(0), round(id_sample.count_independent())
    ranks = generator.binomial(id_count, 1 - tpr, _SIMULATION_COUNT)
    quantiles = np.quantile(id_sample.scores, np.linspace(0, 1, id_count))
    order_statistics = np.concatenate([[-np.inf], quantiles, [np.inf]])
    ood_count, tail = ood_sample.count_independent(), (1 - level) / 2
    low, high = (
        ood_count * ood_sample.compute_fraction_below(order_statistics[ranks + offset])
        for offset in (0, 1)
    )
    lows = generator.beta(np.maximum(low, 1e-9), ood_count - low + 1)
    highs = generator.beta(high + 1, np.maximum(ood_count - high, 1e-9))
    return float(np.quantile(lows, tail)), float(np.quantile(highs, 1 - tail))


def compute_auroc_bounds(
    auroc: float, id_count: float, ood_count: float, level: float = 0.95
) -> Bounds:
    """Return Newcombe's score interval, from the variance of Hanley and McNeil."""
    critical_value, mean_count = ndtri((1 + level) / 2), (id_count + ood_count) / 2

    def compute_margin(candidate: float) -> float:
        shape = (1 - candidate) / (2 - candidate) + candidate / (1 + candidate)
        variance = candidate * (1 - candidate) * (1 + (mean_count - 1) * shape)
        return critical_value**2 * variance / (id_count * ood_count) - (candidate - auroc) ** 2

    start = min(max(auroc, 1e-12), 1 - 1e-12)
    low = brentq(compute_margin, 0, start) if auroc > 0 else 0
    high = brentq(compute_margin, start, 1) if auroc < 1 else 1
    return float(low), float(high)


def compute_metric_bounds(
    metric: str, value: float, id_sample: Sample, ood_sample: Sample, level: float = 0.95
) -> Bounds:
    """Return an interval for one of :mod:`oodlib.metrics`, whose estimate is ``value``."""
    counts = id_sample.count_independent(), ood_sample.count_independent()
    if metric == "auroc":
        return compute_auroc_bounds(value, *counts, level)
    if metric.startswith("aupr"):
        return compute_proportion_bounds(value, counts[metric == "aupr_out"], level)
    if metric.endswith("_ood"):
        id_sample, ood_sample = (s._replace(scores=-s.scores) for s in (ood_sample, id_sample))
    low, high = compute_rejection_bounds(id_sample, ood_sample, int(metric[3:5]) / 100, level)
    return 1 - high, 1 - low
