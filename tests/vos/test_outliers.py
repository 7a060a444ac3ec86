"""The sampler against rejection sampling, and the queues against Python lists."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from oodlib import training, vos

DIM, TRIAL_COUNT = 6, 1500
ROOT = np.random.default_rng(0).normal(size=(DIM, DIM)) + 2 * np.eye(DIM)
MEAN = np.arange(DIM, dtype=float)


def sample_by_rejection(root, candidates, keep):
    rng = np.random.default_rng(1)
    samples = MEAN + rng.normal(size=(TRIAL_COUNT, candidates, root.shape[1])) @ root.T
    density = stats.multivariate_normal(MEAN, root @ root.T, allow_singular=True).logpdf(samples)
    order = density.reshape(TRIAL_COUNT, candidates).argsort(axis=1)[:, :keep]
    return np.take_along_axis(samples, order[..., None], axis=1)


def sample_directly(root, candidates, keep):
    with training.seeded(0):
        means = np.tile(MEAN, (TRIAL_COUNT, 1))
        return vos.sample_outliers(means, root @ root.T, candidates, keep).numpy()


@pytest.mark.parametrize(
    ("rank", "candidates", "keep"), [(6, 300, 1), (6, 300, 4), (6, 3, 3), (6, 1, 1), (3, 300, 2)]
)
def test_sampler_matches_rejection_sampling(rank, candidates, keep):
    root = ROOT[:, :rank]

    def compute_statistics(points):
        whitened = (points - MEAN) @ np.linalg.pinv(root).T
        np.testing.assert_allclose(whitened @ root.T + MEAN, points, atol=1e-6)  # in the support
        radii = np.linalg.norm(whitened, axis=2)
        # Radius differences and inner products test the joint distribution of the outliers.
        products = (whitened[:, 1:] * whitened[:, :-1]).sum(axis=2)
        return np.hstack([radii, np.diff(radii), products, points[:, 0], points[:, -1]]).T

    actual = compute_statistics(sample_directly(root, candidates, keep))
    expected = compute_statistics(sample_by_rejection(root, candidates, keep))
    assert min(stats.ks_2samp(a, b).pvalue for a, b in zip(actual, expected, strict=True)) > 1e-3


def test_ks_test_detects_halved_candidate_count():
    samples = sample_directly(ROOT, 150, 1), sample_by_rejection(ROOT, 300, 1)
    whitening = np.linalg.inv(ROOT).T
    radii = [np.linalg.norm((points[:, 0] - MEAN) @ whitening, axis=1) for points in samples]
    assert stats.ks_2samp(*radii).pvalue < 1e-6


@given(st.integers(1, 4), st.integers(1, 40), st.integers(0, 40), st.integers(1, 15))
def test_outliers_are_finite_and_sorted_for_any_rank(classes, dim, rank, digits):
    with training.seeded(dim, rank):
        root, means = torch.randn(dim, rank), torch.randn(classes, dim)
        outliers = vos.sample_outliers(means, root @ root.T, 10**digits, keep=3)
    assert outliers.shape == (classes, 3, dim) and outliers.dtype == torch.float32
    assert outliers.isfinite().all()
    if rank >= 2 * dim:
        radii = ((outliers - means[:, None]) @ torch.linalg.pinv(root).T).norm(dim=2)
        assert (radii.diff() <= 1e-3).all()


def test_ill_scaled_covariance_keeps_full_rank():
    scales = torch.tensor([1e-4, 1.0, 1e4])
    with training.seeded(0):
        outliers = vos.sample_outliers(torch.zeros(2000, 3), scales.square().diag(), 1)
    np.testing.assert_allclose(outliers[:, 0].std(dim=0) / scales, 1, atol=0.06)


@pytest.mark.parametrize(
    ("covariance", "options", "message"),
    [
        (np.eye(3), {}, r"\(dim, dim\)"),
        (np.eye(2), {"candidates": 2, "keep": 3}, r"keep \(candidates=2\) .* at most 2, got 3"),
        (np.eye(2), {"keep": 0}, "keep .* at least 1 .* got 0"),
        (np.eye(2), {"keep": 1.5}, "keep must be Integral, got 1.5"),
        (np.full((2, 2), np.nan), {}, "covariance must be finite"),
        (np.diag([1.0, -1.0]), {}, "negative eigenvalue"),
        (np.array([[1.0, 0.9], [0.0, 1.0]]), {}, "symmetric"),
    ],
)
def test_sampler_rejects_invalid_arguments(covariance, options, message):
    with pytest.raises(ValueError, match=message):
        vos.sample_outliers(np.zeros((1, 2)), covariance, **options)


@given(st.lists(st.lists(st.integers(0, 2), max_size=12), min_size=1, max_size=8))
def test_running_sums_match_gaussians_of_recent_features(batches):
    queues, history, rng = vos.Queues(3, 4, 5), [[], [], []], np.random.default_rng(0)
    for labels in [batches[0], [0, 1, 2] * 4, *batches]:
        features = (100 + rng.normal(size=(len(labels), 5))).astype(np.float32)
        queues.push(torch.tensor(features), torch.tensor(labels, dtype=torch.long))
        for row, label in zip(features, labels, strict=True):
            history[label].append(row)
        assert queues.full == (min(map(len, history)) >= 4)
        if queues.full:
            recent = np.array([rows[-4:] for rows in history], float)
            centred = (recent - recent.mean(axis=1, keepdims=True)).reshape(12, 5)
            means, covariance = queues.gaussians()
            np.testing.assert_allclose(means, recent.mean(axis=1))
            expected = centred.T @ centred / 12 + 1e-4 * np.eye(5)
            np.testing.assert_allclose(covariance, expected, atol=1e-9)


@given(st.integers(0, 1000), st.sampled_from([0, 16]))
def test_initial_log_odds_increase_with_logits(seed, hidden):
    with training.seeded(seed):
        log_odds = vos.Uncertainty(3, hidden)(torch.arange(20.0)[:, None].expand(20, 3))
    assert (log_odds.diff() >= 0).all() and log_odds[-1] > log_odds[0]


def test_loss_matches_paper_and_is_finite_with_negative_weights():
    with training.seeded(0):
        head, real, fake = vos.Uncertainty(3), 5 * torch.randn(7, 3), torch.randn(2, 3)
    head.weights.data[1] = -0.2
    energy = (head.weights.relu() * torch.cat([real, fake]).exp()).sum(dim=1, keepdim=True).log()
    targets = torch.tensor([1] * 7 + [0] * 2)
    expected = torch.nn.functional.cross_entropy(head.logistic(energy), targets)
    torch.testing.assert_close(head.loss(real, fake), expected)

    head.weights.data.fill_(-1)
    (loss := head.loss(1000 * real, fake)).backward()
    assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in head.parameters())
