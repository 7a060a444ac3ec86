"""Scores against naive reference implementations, for the variants that pytorch-ood lacks."""

import numpy as np
import pytest
import torch
from helpers import create_clusters
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit, softmax
from scipy.stats import weibull_min
from sklearn.covariance import oas
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler, normalize

from oodlib import Features, detectors
from oodlib.detectors import _batch, neighbours
from oodlib.detectors._statistics import compute_scatter

TRAIN, _, TEST = create_clusters(dtype=np.float64)
H, Y, Q = TRAIN.embeddings, TRAIN.labels, TEST.embeddings


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(_batch, "_BATCH_ELEMENTS", 1)
    monkeypatch.setattr(neighbours, "_BANK_BLOCK_ROWS", 37)


def check_scores(name, expected, **options):
    scores = detectors.create(name, **options).fit(TRAIN).score(TEST)
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-6)


def compute_distance(query, mean, covariance):
    return (query - mean) @ np.linalg.solve(covariance, query - mean)


@pytest.mark.parametrize("suffix", ["", "++"])
def test_mahalanobis_family(suffix):
    h, queries = (normalize(H), normalize(Q)) if suffix else (H, Q)
    means = np.array([h[Y == label].mean(axis=0) for label in range(5)])  # noqa: SIM300
    pooled, total = np.cov((h - means[Y]).T, bias=True), np.cov(h.T, bias=True)
    nearest = np.array([min(compute_distance(q, mean, pooled) for mean in means) for q in queries])
    background = np.array([compute_distance(q, h.mean(axis=0), total) for q in queries])
    check_scores("mahalanobis" + suffix, -nearest)
    check_scores("rmds" + suffix, background - nearest)


def test_default_shrinkage_matches_sklearn_oas():
    rows = H[:30]
    detector = detectors.create("mahalanobis").fit(Features(rows, labels=np.zeros(30)))
    covariance, shrinkage = oas(rows)
    assert detector.settings["shrinkage"] == pytest.approx(shrinkage, rel=0.05)
    detector = detectors.create("mahalanobis", shrinkage=shrinkage)
    scores = detector.fit(Features(rows, labels=np.zeros(30))).score(TEST)
    np.testing.assert_allclose(
        -scores, [compute_distance(q, rows.mean(0), covariance) for q in Q], 1e-6
    )


def test_gradnorm_is_the_norm_of_the_gradient():
    weight, bias = (torch.tensor(part, requires_grad=True) for part in TRAIN.head)
    losses = -((torch.tensor(Q) @ weight.T + bias) / 2).log_softmax(dim=1).mean(dim=1)
    norms = [torch.autograd.grad(loss, weight, retain_graph=True)[0].abs().sum() for loss in losses]
    check_scores("gradnorm", norms, temperature=2)


def test_gen_is_accurate_for_saturated_softmax():
    score = detectors.create("gen").score(Features([[0.0]], logits=[[50.0, 0.0]]))
    assert score[0] == pytest.approx(-2 * np.exp(-5))


def test_knn_searches_across_blocks():
    distances = np.linalg.norm(normalize(Q)[:, None] - normalize(H), axis=2)
    check_scores("knn", -np.sort(distances, axis=1)[:, 49], k=50)


def test_residual():
    origin = -np.linalg.pinv(TRAIN.head[0], rcond=1e-9) @ TRAIN.head[1]
    axes = np.linalg.svd(H - origin)[2]
    check_scores("residual", -np.linalg.norm((Q - origin) @ axes[12:].T, axis=1))


def test_neco():
    scaler = StandardScaler().fit(H)
    g, pca = scaler.transform(Q), PCA(4).fit(scaler.transform(H))
    fraction = np.linalg.norm(pca.transform(g), axis=1) / np.linalg.norm(g, axis=1)
    check_scores("neco", fraction * TEST.logits.max(axis=1), d=4)


def compute_pca_error(train, test, variance):
    pca = PCA(variance, svd_solver="full").fit(train)
    return np.linalg.norm(test - pca.inverse_transform(pca.transform(test)), axis=1)


def test_cop():
    check_scores("cop", -compute_pca_error(normalize(H), normalize(Q), 0.99))


@pytest.mark.parametrize("count", [100, 3000])  # fewer features than rows, and more
def test_corp(count):
    detector = detectors.create("corp", fourier_features=count).fit(TRAIN)
    omega, beta = detector.frequencies_.numpy(), detector.phases_.numpy()
    train, test = (np.sqrt(2 / count) * np.cos(normalize(x) @ omega.T + beta) for x in (H, Q))
    check_scores("corp", -compute_pca_error(train, test, 0.5), fourier_features=count)
    kernel = np.exp(-3 * np.square(normalize(H)[:, None] - normalize(H)).sum(axis=2))
    assert np.abs(train @ train.T - kernel).mean() < 1.5 / np.sqrt(count)


@pytest.mark.parametrize("tail", [5, 20])
def test_openmax(tail):
    is_correct = TRAIN.logits.argmax(axis=1) == Y
    members = [TRAIN.logits[is_correct & (label == Y)] for label in range(5)]
    centres = [logits.mean(axis=0) for logits in members]
    tails = [np.sort(np.linalg.norm(z - z.mean(axis=0), axis=1))[-tail:] for z in members]
    if tail == 20:  # classes of 60 are too small for it, and share the leave-one-out tail
        distances = [
            np.linalg.norm(row - np.delete(z, index, axis=0).mean(axis=0))
            for z in members
            for index, row in enumerate(z)
        ]
        tails = [np.sort(distances)[-round(0.02 * len(distances)) :]] * 5
    fits = [weibull_min.fit(values, floc=0) for values in tails]
    expected = []
    for z in TEST.logits:
        omega = np.zeros(5)
        for rank, c in enumerate(np.argsort(-z)[:3]):
            omega[c] = weibull_min.cdf(np.linalg.norm(z - centres[c]), *fits[c]) * (3 - rank) / 3
        expected.append(-softmax([*(z * (1 - omega)), z @ omega])[-1])
    check_scores("openmax", expected, tail=tail, log_odds=False)
    check_scores("openmax", -logit(-np.array(expected)), tail=tail)


def test_oodd_enqueues_batch_before_scoring():
    confidence = softmax(TRAIN.logits, axis=1).max(axis=1)
    bank = normalize(np.vstack([H[c == Y][np.argsort(-confidence[c == Y])[:30]] for c in range(5)]))
    u = normalize(Q)
    id_scores = np.sort(u @ bank.T, axis=1)[:, -4]
    expected = []
    for row in range(len(u)):
        stream_scores = id_scores[: (row // 16 + 1) * 16]
        expected.append(id_scores[row] - np.sort(u[np.argsort(stream_scores)[:10]] @ u[row])[-3])
    check_scores("oodd", expected, k=4, queue_k=3, queue_size=10, batch_size=16, shuffle=False)


def test_gram():
    def compute_statistics(maps):
        flat = maps.reshape(len(maps), maps.shape[1], -1)
        sums = [(flat**r @ (flat**r).transpose(0, 2, 1)).sum(axis=2) for r in range(1, 6)]
        return np.hstack([np.sign(s) * np.abs(s) ** (1 / r) for r, s in enumerate(sums, 1)])

    train, test = (compute_statistics(part.layers["map"]["inner"]) for part in (TRAIN, TEST))
    held_out = np.concatenate([np.flatnonzero(label == Y)[1::10] for label in range(5)])

    def compute_deviation(row, logits):
        class_rows = train[np.setdiff1d(np.flatnonzero(logits.argmax() == Y), held_out)]
        low, high = class_rows.min(axis=0), class_rows.max(axis=0)
        return (np.maximum(low - row, 0) / abs(low) + np.maximum(row - high, 0) / abs(high)).sum()

    mean_deviation = np.mean([compute_deviation(train[row], TRAIN.logits[row]) for row in held_out])
    check_scores(
        "gram",
        [
            -compute_deviation(*pair) / mean_deviation
            for pair in zip(test, TEST.logits, strict=True)
        ],
    )


def test_featurenorm_and_jigsaw_ratios():
    maps = np.random.default_rng(0).normal(size=(4, 3, 5, 5))
    intact = Features(np.ones((4, 2)), layers={"map": {"a": maps, "b": maps}})
    shuffled = Features(np.ones((4, 2)), layers={"map": {"a": maps, "b": maps / 2}})
    assert detectors.jigsaw_ratios(intact, shuffled) == pytest.approx({"a": 1, "b": 2})
    scores = detectors.create("featurenorm", layer="b").fit(intact).score(intact)
    np.testing.assert_allclose(scores, np.linalg.norm(maps.clip(0), axis=(2, 3)).mean(1), 1e-5)
    with pytest.raises(ValueError, match="jigsaw_ratios"):
        detectors.create("featurenorm").fit(intact)


@given(st.integers(1, 40), st.floats(1, 100) | st.integers(1, 100))
def test_react_ceiling_matches_numpy_percentile(rows, percentile):
    h = np.random.default_rng(rows).normal(size=(rows + 1, 5)).clip(0).round(1)
    train = Features(h, head=(np.eye(5), np.zeros(5)))
    actual = detectors.create("react", percentile=percentile).fit(train).ceiling_
    assert actual == pytest.approx(np.percentile(h, percentile))


@pytest.mark.parametrize(("classes", "rank"), [(5, 5), (5, 4), (40, 24), (40, 7)])
def test_residual_origin_matches_pseudo_inverse(classes, rank):
    normal = np.random.default_rng(0).normal
    weight, bias = normal(size=(classes, rank)) @ normal(size=(rank, 24)), normal(size=classes)
    actual = detectors.create("residual").fit(Features(H, head=(weight, bias))).origin_
    np.testing.assert_allclose(actual, -np.linalg.pinv(weight, 1e-6) @ bias, atol=1e-6)


@given(st.integers(1, 1100), st.integers(1, 9))
def test_scatter_matches_full_product(width, rows):
    x = torch.randn(2 * rows, width, dtype=torch.float64, generator=torch.manual_seed(width))
    torch.testing.assert_close(compute_scatter(x.split(rows), width), x.T @ x)
