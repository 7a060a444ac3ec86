"""Metrics of how well scores separate in-distribution (ID) from out-of-distribution (OOD) images.

Higher scores mean ID, results are fractions, and ties are handled exactly. A ``metric`` argument is
one of ``"auroc"``, ``"aupr_in"``, ``"aupr_out"``, ``"fpr95_id"``, ``"fpr95_ood"`` and
``"fpr80_id"``; the suffix names the positive class.

Confidence intervals use the Poisson bootstrap: in each replicate, every image occurs an independent
Poisson(1) number of times, so the sample size varies between replicates.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from oodlib._core.intervals import Sample, compute_metric_bounds
from oodlib._core.validation import check_choice, check_range

_MAX_BLOCK_ELEMENTS = 2**21


class Estimate(NamedTuple):
    """A point estimate with its confidence interval.

    Attributes:
        value: The estimate on the original sample.
        low: The lower confidence bound.
        high: The upper confidence bound.
    """

    value: float
    low: float
    high: float


class Boxes(NamedTuple):
    """One method's scored bounding boxes in a set of images.

    Attributes:
        scores: The score of each box, of shape (n_boxes,).
        images: The index of each box's image, of shape (n_boxes,).
        total: The number of images, including those without a box.
    """

    scores: np.ndarray
    images: np.ndarray
    total: int


def auroc(id_scores: ArrayLike, ood_scores: ArrayLike) -> float:
    """Compute the area under the ROC curve.

    Args:
        id_scores: Scores of ID images, of shape (n_id,).
        ood_scores: Scores of OOD images, of shape (n_ood,).

    Returns:
        The probability that an ID image scores higher than an OOD image. A tie counts half.

    Raises:
        ValueError: An array is empty, is not one-dimensional, or contains NaN.

    Example:
        >>> from oodlib import metrics
        >>> metrics.auroc([0.9, 0.8, 0.3, 0.6], [0.5, 0.1])
        0.875
    """
    return _evaluate_metric(_compute_auroc, "id", id_scores, ood_scores)


def aupr(id_scores: ArrayLike, ood_scores: ArrayLike, positive: str = "id") -> float:
    """Compute the area under the precision-recall curve, as uninterpolated average precision.

    Args:
        id_scores: Scores of ID images, of shape (n_id,).
        ood_scores: Scores of OOD images, of shape (n_ood,).
        positive: The positive class, ``"id"`` or ``"ood"``.

    Returns:
        The average precision. Chance level is the prevalence of the positive class.

    Raises:
        ValueError: ``positive`` is unknown, or :func:`auroc` would reject the scores.
    """
    return _evaluate_metric(_compute_aupr, positive, id_scores, ood_scores)


def fpr_at_tpr(
    id_scores: ArrayLike, ood_scores: ArrayLike, tpr: float = 0.95, positive: str = "id"
) -> float:
    """Compute the false positive rate at the first threshold that reaches a true positive rate.

    Args:
        id_scores: Scores of ID images, of shape (n_id,).
        ood_scores: Scores of OOD images, of shape (n_ood,).
        tpr: The target true positive rate, in (0, 1].
        positive: The positive class: ``"id"`` as in MCM, LoCoOp and VOS, or ``"ood"`` as in
            OpenOOD, pytorch-ood and OCO.

    Returns:
        With ``positive="id"``, the fraction of OOD images accepted when ``tpr`` of the ID images
        are accepted. With ``"ood"``, the fraction of ID images rejected when ``tpr`` of the OOD
        images are rejected.

    Raises:
        ValueError: ``tpr`` or ``positive`` is invalid, or :func:`auroc` would reject the scores.
    """
    return _evaluate_metric(partial(_compute_fpr, tpr=tpr), positive, id_scores, ood_scores)


def threshold_at_tpr(id_scores: ArrayLike, tpr: float = 0.95) -> float:
    """Compute the empirical threshold for a true positive rate.

    Args:
        id_scores: Scores of ID images, of shape (n_id,).
        tpr: The fraction of the images to accept, in (0, 1].

    Returns:
        The highest score that at least ``tpr`` of ``id_scores`` reach.

    Raises:
        ValueError: ``tpr`` is out of range, or :func:`auroc` would reject the scores.
    """
    scores = np.sort(_validate_scores("ID", id_scores))
    return float(scores[-_count_required(tpr, len(scores))])


def images_to_calibrate(tpr: float) -> int:
    """Compute the minimum size of the calibration set for a conformal threshold.

    Args:
        tpr: The target true positive rate, in (0, 1).

    Returns:
        The number of held-out ID images required for a coverage guarantee of ``tpr``.

    Raises:
        ValueError: ``tpr`` is out of range.
    """
    check_range("tpr (a fraction)", tpr, 0, 1, strict=True)
    return math.ceil(1 / (1 - Fraction(str(tpr)))) - 1


def compute_conformal_threshold(id_scores: ArrayLike, tpr: float = 0.95) -> float:
    """Return the threshold that an unseen ID score reaches with probability at least ``tpr``."""
    scores = np.sort(_validate_scores("ID", id_scores))
    if len(scores) < (min_count := images_to_calibrate(tpr)):
        raise ValueError(f"tpr={tpr} needs at least {min_count} held-out images, got {len(scores)}")
    rank = math.floor((len(scores) + 1) * (1 - Fraction(str(tpr))))
    return float(scores[rank - 1])


def interval(
    id_scores: ArrayLike,
    ood_scores: ArrayLike,
    metric: str = "auroc",
    *,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Estimate a metric with a confidence interval that resamples both ID and OOD images.

    The percentile interval of the Poisson bootstrap is widened to cover an analytic interval,
    because it has zero width when a small sample happens to be perfectly separated.

    Args:
        id_scores: Scores of ID images, of shape (n_id,).
        ood_scores: Scores of OOD images, of shape (n_ood,).
        metric: The name of the metric.
        level: The confidence level, in (0, 1).
        resamples: The number of bootstrap replicates.
        seed: The random seed of the bootstrap.

    Returns:
        The named tuple ``(value, low, high)``.

    Raises:
        ValueError: An option is invalid, or :func:`auroc` would reject the scores.

    Example:
        >>> from oodlib import metrics
        >>> value, low, high = metrics.interval(range(50, 150), range(100))
        >>> value, low < value < high
        (0.875, True)
    """
    replicates = bootstrap([id_scores], [[ood_scores]], metric, resamples=resamples, seed=seed)
    value, low, high = estimate(replicates[0, 0], level)
    id_sample, ood_sample = (
        Sample(np.asarray(scores, float)) for scores in (id_scores, ood_scores)
    )
    lower_bound, upper_bound = compute_metric_bounds(metric, value, id_sample, ood_sample, level)
    return Estimate(value, min(low, lower_bound), max(high, upper_bound))


def compare(
    first: tuple[ArrayLike, ArrayLike],
    second: tuple[ArrayLike, ArrayLike],
    metric: str = "auroc",
    *,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Estimate the difference in a metric between two methods, with a paired bootstrap.

    Args:
        first: One method's ID and OOD scores, of shapes (n_id,) and (n_ood,).
        second: The other method's scores of the same images, in the same order.
        metric: The name of the metric.
        level: The confidence level, in (0, 1).
        resamples: The number of bootstrap replicates.
        seed: The random seed of the bootstrap.

    Returns:
        ``(value, low, high)`` of ``first`` minus ``second``. The difference is not significant
        if the interval contains zero.

    Raises:
        ValueError: The methods' scores differ in length, or an argument is invalid.
    """
    id_scores, ood_scores = zip(first, second, strict=True)
    replicates = bootstrap(id_scores, [ood_scores], metric, resamples=resamples, seed=seed)
    return estimate(replicates[0, 0] - replicates[1, 0], level)


def bootstrap(
    id_scores: Sequence[ArrayLike],
    ood_sets: Sequence[Sequence[ArrayLike]],
    metric: str = "auroc",
    *,
    resamples: int = 1000,
    seed: int = 0,
) -> np.ndarray:
    """Compute paired Poisson bootstrap replicates of a metric, for several methods and OOD sets.

    All methods share the resampling counts, and all OOD sets share those of the ID images, so
    means and differences along the first two axes stay paired.

    Args:
        id_scores: For each method, its ID scores of shape (n_id,).
        ood_sets: For each OOD set and then each method, its scores of shape (n_ood,).
        metric: The name of the metric.
        resamples: The number of bootstrap replicates.
        seed: The random seed.

    Returns:
        An array of shape (n_methods, n_sets, 1 + resamples): the point estimate, then its
        replicates. A replicate without ID or without OOD images repeats the point estimate.
        :func:`estimate` reduces one row to a confidence interval.

    Raises:
        ValueError: The methods' scores differ in length, or an argument is invalid.
    """
    groups = [
        _stack_paired("ID", id_scores),
        *(_stack_paired("OOD", scores) for scores in ood_sets),
    ]
    id_boxes, *ood_boxes = (
        [Boxes(scores, np.arange(len(scores)), len(scores)) for scores in group] for group in groups
    )
    return bootstrap_boxes(id_boxes, ood_boxes, metric, resamples=resamples, seed=seed)


def bootstrap_boxes(
    id_boxes: Sequence[Boxes],
    ood_sets: Sequence[Sequence[Boxes]],
    metric: str = "auroc",
    *,
    resamples: int = 1000,
    seed: int = 0,
) -> np.ndarray:
    """Compute replicates as :func:`bootstrap` does, for methods that detect different boxes.

    The resampling unit is the image: all its boxes share one count.

    Args:
        id_boxes: For each method, its boxes in the ID images.
        ood_sets: For each OOD set and then each method, its boxes.
        metric: The name of the metric.
        resamples: The number of bootstrap replicates.
        seed: The random seed.

    Returns:
        An array of shape (n_methods, n_sets, 1 + resamples). It is NaN for a method without ID or
        without OOD boxes. A replicate without either repeats the point estimate.

    Raises:
        ValueError: The numbers of methods or images disagree, a score is NaN, an image index is
            out of range, or an option is invalid.
    """
    measure, sign = _get_metric(metric)
    check_range("resamples", resamples, 1)
    groups = [id_boxes, *ood_sets]
    if len(set(lengths := [len(group) for group in groups])) > 1:
        raise ValueError(f"the ID set and ood_sets need the same number of methods, got {lengths}")
    for group in groups:
        if len(totals := {boxes.total for boxes in group}) != 1:
            raise ValueError(f"paired methods must score the same images, got totals {totals}")
    ranked = [[_sort_boxes(boxes, sign) for boxes in group] for group in groups]
    generators = np.random.default_rng(seed).spawn(len(groups))

    replicates = np.full((len(id_boxes), len(ood_sets), 1 + resamples), np.nan)
    max_length = max(max(boxes.total, len(boxes.scores)) for group in groups for boxes in group)
    block_size = max(1, _MAX_BLOCK_ELEMENTS // max_length)
    for start in [0, *range(1, 1 + resamples, block_size)]:
        columns = slice(start, min(start + block_size, 1 + resamples) if start else 1)
        counts = [
            _draw_counts(group[0].total, columns.stop - start, generator if start else None)
            for group, generator in zip(groups, generators, strict=True)
        ]
        for method in range(len(replicates)):
            id_tally, *ood_tallies = (
                _build_tally(group[method].scores, count[group[method].images])
                for group, count in zip(ranked, counts, strict=True)
            )
            for index, ood_tally in enumerate(ood_tallies):
                if len(id_tally.scores) and len(ood_tally.scores):
                    values = _evaluate_replicates(measure, sign, id_tally, ood_tally)
                    value = replicates[method, index, 0]
                    replicates[method, index, columns] = np.where(np.isnan(values), value, values)
    return replicates


def weighted(
    inside: tuple[ArrayLike, np.ndarray],
    ood_sets: Sequence[tuple[ArrayLike, np.ndarray]],
    metric: str = "auroc",
) -> np.ndarray:
    """Compute a metric under resampling counts that the caller provides.

    Args:
        inside: The ID scores, of shape (n_id,), and the integer count of each image in each
            replicate, of shape (n_id, n_replicates).
        ood_sets: Such a pair for each OOD set.
        metric: The name of the metric.

    Returns:
        An array of shape (n_sets, n_replicates). A replicate without ID or without OOD images
        repeats the first column.

    Raises:
        ValueError: The counts do not have one row per score, or an argument is invalid.
    """
    measure, sign = _get_metric(metric)
    tallies = []
    for role, (scores, counts) in [("ID", inside), *(("OOD", part) for part in ood_sets)]:
        signed = sign * _validate_scores(role, scores)
        if counts.ndim != 2 or len(counts) != len(signed):
            raise ValueError(
                f"{role} counts must have shape ({len(signed)}, n), got {counts.shape}"
            )
        order = np.argsort(-signed)
        tallies.append(_build_tally(signed[order], counts[order].astype(np.int32)))
    values = np.array([_evaluate_replicates(measure, sign, tallies[0], ood) for ood in tallies[1:]])
    return np.where(np.isnan(values), values[:, :1], values)


def draw_resample_counts(
    generator: np.random.Generator, shape: int | tuple[int, ...]
) -> np.ndarray:
    """Return independent Poisson(1) counts: how often each group occurs in a replicate."""
    return generator.poisson(1, shape)


def estimate(draws: np.ndarray, level: float = 0.95) -> Estimate:
    """Reduce bootstrap replicates to a point estimate with its percentile interval.

    Args:
        draws: One row of :func:`bootstrap`, of shape (1 + resamples,).
        level: The confidence level, in (0, 1).

    Returns:
        The named tuple ``(value, low, high)``.

    Raises:
        ValueError: ``level`` is out of range.
    """
    check_range("level (a fraction)", level, 0, 1, strict=True)
    low, high = np.quantile(draws[1:], [(1 - level) / 2, (1 + level) / 2])
    return Estimate(float(draws[0]), float(low), float(high))


class _Tally(NamedTuple):
    """Scores in descending order, with the count of each image in each replicate."""

    scores: np.ndarray  # (images,)
    counts: np.ndarray  # (images, resamples)
    cumulative: np.ndarray  # (1 + images, resamples): the sum of the counts before each index

    @property
    def total(self) -> np.ndarray:
        """The sample size of each replicate."""
        return self.cumulative[-1].astype(np.int64)

    def count_above(self, thresholds: np.ndarray, ties: bool = True) -> np.ndarray:
        """Return the number of scores above each threshold, or equal to it with ``ties``."""
        return np.searchsorted(-self.scores, -thresholds, "right" if ties else "left")


def _sort_boxes(boxes: Boxes, sign: int) -> Boxes:
    scores, images = np.asarray(boxes.scores, np.float64), np.asarray(boxes.images, np.int64)
    if np.isnan(scores).any():
        raise ValueError(f"boxes.scores contain NaN, first at index {np.isnan(scores).argmax()}")
    if scores.shape != images.shape or ((images < 0) | (images >= boxes.total)).any():
        raise ValueError(f"boxes.images needs an index in [0, {boxes.total}) per box, got {images}")
    order = np.argsort(-sign * scores)
    return Boxes(sign * scores[order], images[order], boxes.total)


def _build_tally(scores: np.ndarray, counts: np.ndarray) -> _Tally:
    cumulative = np.zeros((1 + len(counts), counts.shape[1]), counts.dtype)
    np.cumsum(counts, axis=0, dtype=counts.dtype, out=cumulative[1:])
    return _Tally(scores, counts, cumulative)


def _compute_auroc(positives: _Tally, negatives: _Tally) -> np.ndarray:
    above, above_or_tied = (positives.count_above(negatives.scores, ties) for ties in (False, True))
    doubled_wins = positives.cumulative[above] + positives.cumulative[above_or_tied]
    total = np.einsum("ir,ir->r", doubled_wins, negatives.counts, dtype=np.int64)
    return total / (2 * positives.total * negatives.total)


def _compute_aupr(positives: _Tally, negatives: _Tally) -> np.ndarray:
    tp, fp = (
        role.cumulative[role.count_above(positives.scores)] for role in (positives, negatives)
    )
    precision = tp / np.maximum(tp + fp, 1)
    total = np.einsum("ir,ir->r", precision, positives.counts)
    return total / positives.total


def _count_required(tpr: float, total: int) -> int:
    check_range("tpr (a fraction)", tpr, 0, 1, strict="low")
    return math.ceil(Fraction(str(tpr)) * total)  # in floating point, 0.55 * 100 > 55


def _compute_fpr(positives: _Tally, negatives: _Tally, tpr: float = 0.95) -> np.ndarray:
    totals, inverse = np.unique(positives.total, return_inverse=True)
    required = np.array([_count_required(tpr, total) for total in totals.tolist()], np.int32)[
        inverse
    ]
    thresholds = positives.scores[(positives.cumulative[1:] < required).sum(axis=0)]
    fp = negatives.cumulative[negatives.count_above(thresholds), np.arange(len(thresholds))]
    return fp / negatives.total


_Measure = Callable[[_Tally, _Tally], np.ndarray]
_METRICS: dict[str, tuple[_Measure, str]] = {
    "auroc": (_compute_auroc, "id"),
    "aupr_in": (_compute_aupr, "id"),
    "aupr_out": (_compute_aupr, "ood"),
    "fpr95_id": (_compute_fpr, "id"),
    "fpr95_ood": (_compute_fpr, "ood"),
    "fpr80_id": (partial(_compute_fpr, tpr=0.8), "id"),
}


def _get_metric(name: str) -> tuple[_Measure, int]:
    check_choice("metric", name, _METRICS)
    return _METRICS[name][0], _get_sign(_METRICS[name][1])


def _evaluate_replicates(measure: _Measure, sign: int, id_tally: _Tally, ood: _Tally) -> np.ndarray:
    """Return the metric of each replicate, or NaN for one without ID or without OOD scores."""
    with np.errstate(invalid="ignore"):
        values = measure(*(id_tally, ood)[::sign])
    return np.where((id_tally.total > 0) & (ood.total > 0), values, np.nan)


def _evaluate_metric(
    measure: _Measure, positive: str, id_scores: ArrayLike, ood_scores: ArrayLike
) -> float:
    sign = _get_sign(positive)
    tallies = [
        _build_tally(-np.sort(-sign * scores), _draw_counts(len(scores), 1, None))
        for scores in (_validate_scores("ID", id_scores), _validate_scores("OOD", ood_scores))
    ]
    return float(measure(*tallies[::sign])[0])


def _draw_counts(size: int, resamples: int, rng: np.random.Generator | None) -> np.ndarray:
    """Return counts of shape (size, resamples); without a generator, all ones."""
    if rng is None:
        return np.ones((size, resamples), np.int32)
    return draw_resample_counts(rng, (resamples, size)).T.astype(np.int32, order="C")


def _get_sign(positive: str) -> int:
    check_choice("positive", positive, ("id", "ood"))
    return 1 if positive == "id" else -1


def _stack_paired(role: str, by_method: Sequence[ArrayLike]) -> np.ndarray:
    rows = [_validate_scores(role, scores) for scores in by_method]
    if len(sizes := {len(row) for row in rows}) != 1:
        raise ValueError(f"paired methods must score the same {role} images, got sizes {sizes}")
    return np.stack(rows)


def _validate_scores(role: str, scores: ArrayLike) -> np.ndarray:
    array = np.asarray(scores, dtype=np.float64)
    if array.ndim != 1:
        raise ValueError(f"{role} scores must be one-dimensional, got shape {array.shape}")
    if not len(array):
        raise ValueError(f"{role} scores are empty")
    if np.isnan(array).any():
        raise ValueError(f"{role} scores contain NaN, first at index {np.isnan(array).argmax()}")
    return array
