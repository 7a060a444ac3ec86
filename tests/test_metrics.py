import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from oodlib import metrics

tied_scores = st.lists(st.integers(-4, 4), min_size=1, max_size=40).map(np.array)
ORACLES = {
    "auroc": lambda a, b: roc_auc_score(*stack_labelled(a, b)),
    "aupr_in": lambda a, b: average_precision_score(*stack_labelled(a, b)),
    "aupr_out": lambda a, b: average_precision_score(*stack_labelled(-b, -a)),
    "fpr95_id": lambda a, b: compute_fpr(a, b, 0.95),
    "fpr95_ood": lambda a, b: compute_fpr(-b, -a, 0.95),
}


def stack_labelled(positives, negatives):
    return np.r_[np.ones(len(positives)), np.zeros(len(negatives))], np.r_[positives, negatives]


def compute_fpr(positives, negatives, target):
    fpr, tpr, _ = roc_curve(*stack_labelled(positives, negatives), drop_intermediate=False)
    return fpr[np.argmax(tpr >= target)]


@given(tied_scores, tied_scores)
def test_metrics_match_scikit_learn_with_ties(a, b):
    actual = {
        "auroc": metrics.auroc(a, b),
        "aupr_in": metrics.aupr(a, b),
        "aupr_out": metrics.aupr(a, b, positive="ood"),
        "fpr95_id": metrics.fpr_at_tpr(a, b),
        "fpr95_ood": metrics.fpr_at_tpr(a, b, positive="ood"),
    }
    assert actual == pytest.approx({name: oracle(a, b) for name, oracle in ORACLES.items()})


@given(tied_scores, tied_scores)
def test_auroc_depends_only_on_order(a, b):
    assert metrics.auroc(a, b) == metrics.auroc(np.exp(a), np.exp(b))
    assert metrics.auroc(a, b) + metrics.auroc(b, a) == pytest.approx(1)


def test_fpr_depends_on_the_positive_class():
    id_scores, ood_scores = np.arange(100), np.r_[np.full(90, -1), np.full(10, 79.5)]
    assert metrics.fpr_at_tpr(id_scores, ood_scores, positive="id") == 0.1
    assert metrics.fpr_at_tpr(id_scores, ood_scores, positive="ood") == 0.8


def test_tpr_count_has_no_rounding_error():
    assert metrics.fpr_at_tpr(np.arange(100), np.arange(100), tpr=0.55) == 0.55
    assert metrics.threshold_at_tpr(np.arange(100), tpr=1) == 0


def test_infinite_scores_are_ordered():
    assert metrics.auroc([np.inf, 0], [-np.inf, np.inf]) == 0.625


@pytest.mark.parametrize("metric", ORACLES)
@pytest.mark.parametrize("ood_count", [31, 1])
def test_bootstrap_matches_explicit_poisson_resampling(metric, ood_count, monkeypatch):
    monkeypatch.setattr(metrics, "_MAX_BLOCK_ELEMENTS", 200)
    a, b = np.random.default_rng(0).integers(0, 12, (2, 50))
    b = b[:ood_count] - 3
    id_rng, ood_rng = np.random.default_rng(7).spawn(2)
    id_counts, ood_counts = id_rng.poisson(1, (15, 50)), ood_rng.poisson(1, (15, ood_count))
    assert ood_counts.any(axis=1).all() == (ood_count > 1)
    expected = [value := ORACLES[metric](a, b)]
    for i, j in zip(id_counts, ood_counts, strict=True):  # an empty replicate repeats the value
        expected.append(ORACLES[metric](a.repeat(i), b.repeat(j)) if j.any() else value)
    actual = metrics.bootstrap([a], [[b]], metric, resamples=15, seed=7)
    np.testing.assert_allclose(actual[0, 0], expected)


def test_intervals_cover_the_true_auroc():
    rng, true_auroc = np.random.default_rng(0), 0.76025  # unit normals, one apart
    intervals = [
        metrics.interval(rng.normal(1, 1, 80), rng.normal(0, 1, 80), resamples=200, seed=seed)
        for seed in range(200)
    ]
    assert 0.9 <= np.mean([low <= true_auroc <= high for _, low, high in intervals]) <= 0.99


def test_paired_interval_detects_a_small_difference():
    a, b = np.random.default_rng(0).normal(size=(2, 200))
    better, worse = (a + 1.05, b), (a + 1, b)
    assert metrics.interval(*better).low < metrics.interval(*worse).value
    assert metrics.compare(better, worse).low > 0
    assert metrics.compare(better, better) == (0, 0, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.auroc([], [1]), "ID scores are empty"),
        (lambda: metrics.aupr([1], [0, np.nan]), "OOD scores contain NaN"),
        (lambda: metrics.auroc([[1, 2]], [1]), "one-dimensional"),
        (lambda: metrics.fpr_at_tpr([1], [1], tpr=95), "tpr .* at most 1, got 95"),
        (lambda: metrics.fpr_at_tpr([1], [1], tpr=0), "tpr .* above 0 and at most 1, got 0"),
        (lambda: metrics.fpr_at_tpr([1], [1], positive="in"), "positive .*'id', 'ood'"),
        (lambda: metrics.interval([1], [1], "fpr95"), "metric must be one of .* got 'fpr95'"),
        (lambda: metrics.interval([1], [1], level=95), "level .* below 1, got 95"),
        (lambda: metrics.compare(([1, 2], [1]), ([1], [1])), "same ID images"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
