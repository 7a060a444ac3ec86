"""Detectors that read any layer, and the projection, against naive reference implementations."""

import numpy as np
import pytest
import timm
import torch
from helpers import create_clusters
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity, LocalOutlierFactor
from sklearn.preprocessing import PowerTransformer

import oodlib
from oodlib import Features, detectors

TRAIN, ID_TEST, OOD_TEST = create_clusters(dtype=np.float64)
H, TEST, LABELS = TRAIN.embeddings, OOD_TEST.embeddings, TRAIN.labels
LAYER_DETECTORS = ["mahalanobis", "rmds++", "knn", "cop", "corp", "kde", "lof", "tapuud", "nmd"]


def compute_scores(name, train=TRAIN, test=OOD_TEST, **options):
    return detectors.create(name, **options).fit(train).score(test)


def get_maps(features):
    return features.layers["map"]["inner"]


def score_per_class(train, test):
    distances = []
    for label in np.unique(LABELS):
        class_rows = train[label == LABELS]
        offsets = test - class_rows.mean(axis=0)
        precision = np.linalg.pinv(np.cov(class_rows.T, bias=True), 1e-10, hermitian=True)
        distances.append(np.einsum("ij,jk,ik->i", offsets, precision, offsets))
    return -np.min(distances, axis=0)


@pytest.mark.parametrize("repeats", [1, 2])
def test_per_class_mahalanobis_uses_the_pseudo_inverse(repeats):
    train, test = np.tile(H, repeats), np.tile(TEST, repeats)
    actual = compute_scores(
        "mahalanobis", Features(train, labels=LABELS), Features(test), per_class=True
    )
    np.testing.assert_allclose(actual, score_per_class(train, test), 1e-6)


def test_knn_can_average_raw_distances():
    expected = -np.sort(cdist(TEST, H), axis=1)[:, :20].mean(axis=1)
    np.testing.assert_allclose(
        compute_scores("knn", k=20, average=True, unit=False), expected, 1e-4
    )


def test_kde_matches_sklearn_up_to_normalisation():
    exact = KernelDensity(bandwidth=2.0, leaf_size=len(H)).fit(H).score_samples(TEST)
    constant = H.shape[1] / 2 * np.log(2 * np.pi * 2.0**2)
    np.testing.assert_allclose(compute_scores("kde", bandwidth=2.0), exact + constant, 1e-6)
    nearest = np.median(np.sort(cdist(H, H), axis=1)[:, 1])
    assert detectors.create("kde").fit(TRAIN).settings["bandwidth"] == pytest.approx(nearest)


def test_lof_pooled_and_by_class():
    def compute_lof(rows):
        return LocalOutlierFactor(20, novelty=True).fit(rows).score_samples(TEST)

    np.testing.assert_allclose(compute_scores("lof"), compute_lof(H), 1e-6)
    minimum = np.min([compute_lof(H[label == LABELS]) for label in range(5)], axis=0)
    np.testing.assert_allclose(compute_scores("lof", per_class=True), minimum, 1e-6)


def test_tapuud_is_the_distance_to_the_nearest_component():
    ridge = 1e-3 * H.var(axis=0).mean()
    mixture = GaussianMixture(5, reg_covar=ridge, random_state=0).fit(H)
    parts = zip(mixture.means_, mixture.precisions_, strict=True)
    expected = np.min([cdist(TEST, [m], "mahalanobis", VI=p)[:, 0] ** 2 for m, p in parts], axis=0)
    np.testing.assert_allclose(compute_scores("tapuud", clusters=5), -expected, 1e-5)


def test_nusa_gradorth_nmd_and_nan():
    weight, bias = TRAIN.head
    spanned = TEST @ np.linalg.pinv(weight, 1e-6) @ weight
    np.testing.assert_allclose(compute_scores("nusa"), (spanned**2).sum(1) / (TEST**2).sum(1))

    h = torch.tensor(TEST, requires_grad=True)
    ((h @ torch.tensor(weight).T + torch.tensor(bias)).square().sum() / 2).backward()
    _, singular_values, axes = np.linalg.svd(H, full_matrices=False)
    kept = axes[: (np.cumsum(singular_values**2) < 0.9 * (singular_values**2).sum()).sum() + 1]
    np.testing.assert_allclose(
        compute_scores("gradorth"), np.linalg.norm(h.grad.numpy() @ kept.T, axis=1)
    )

    np.testing.assert_allclose(
        compute_scores("nmd"), (TEST - H.mean(axis=0)).sum(axis=1), atol=1e-9
    )
    signed = Features([[3.0, -1, 0, 2], [-1, -1, 0, 0]])
    assert compute_scores("nan", signed, signed).tolist() == [3, 2]


def test_nusa_warns_if_head_has_full_rank():
    square = Features(H, head=(np.eye(24), None))
    with pytest.warns(UserWarning, match="spans every dimension"):
        assert set(compute_scores("nusa", square, square)) == {1}


@pytest.mark.parametrize("floor", [-np.inf, 1])  # a rectified layer's minimum is constant
def test_xood_m(floor):
    train, test = (
        Features(f.embeddings, layers={"map": {"inner": get_maps(f).clip(floor)}})
        for f in (TRAIN, OOD_TEST)
    )
    train_extremes, new = (
        np.c_[get_maps(f).min((1, 2, 3)), get_maps(f).max((1, 2, 3))] for f in (train, test)
    )
    transformer = PowerTransformer().fit(train_extremes)
    precision = np.linalg.inv(np.cov(transformer.transform(train_extremes).T) + np.eye(2))
    expected = cdist(transformer.transform(new), [[0, 0]], "mahalanobis", VI=precision)[:, 0]
    np.testing.assert_allclose(
        compute_scores("xood-m", train, test, layer="inner"), -expected, 1e-3
    )


def test_mbm_sums_standardised_layers():
    def split_layers(features):
        means = {"a": features.embeddings[:, :9], "b": features.embeddings[:, 9:]}
        return Features(features.embeddings, labels=features.labels, layers={"mean": means})

    expected = 0
    for part in (np.s_[:, :9], np.s_[:, 9:]):
        train_scores, new = (score_per_class(H[part], rows[part]) for rows in (H, TEST))
        expected += (new - train_scores.mean()) / train_scores.std()
    actual = compute_scores("mbm", split_layers(TRAIN), split_layers(OOD_TEST), per_class=True)
    np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize("name", LAYER_DETECTORS)
def test_layer_channel_means_replace_embedding(name, tmp_path):
    train, test = (Features(get_maps(f).mean((2, 3)), labels=f.labels) for f in (TRAIN, OOD_TEST))
    detectors.create(name, layer="inner").fit(TRAIN).save(tmp_path / "d.safetensors")
    actual = detectors.load(tmp_path / "d.safetensors").score(OOD_TEST)
    np.testing.assert_allclose(actual, compute_scores(name, train, test), 2e-3, 1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [("knn", {}), ("vim", {}), ("energy", {}), ("gram", {}), ("featurenorm", {})]
    + [("mbm", {"per_class": True}), ("nan", {"layer": "inner"}), ("xood-m", {"layer": "inner"})],
)
def test_projection_matches_detector_on_projected_features(name, options, tmp_path):
    rng = np.random.default_rng(0)
    directions = {"embeddings": rng.normal(size=(5, 24)), "inner": rng.normal(size=(2, 6))}
    projectors = {key: np.eye(u.shape[1]) - np.linalg.pinv(u) @ u for key, u in directions.items()}

    def project_features(features):
        if name in ("knn", "vim", "energy"):
            return Features(
                features.embeddings @ projectors["embeddings"], None, features.labels, features.head
            )
        layers = {
            "map": {"inner": np.einsum("nchw,cd->ndhw", get_maps(features), projectors["inner"])}
        }
        return Features(features.embeddings, features.logits, features.labels, layers=layers)

    expected = compute_scores(name, project_features(TRAIN), project_features(OOD_TEST), **options)
    original = detectors.create(name, **options)
    projected = detectors.project(original, directions).fit(TRAIN).calibrate(ID_TEST)
    projected.save(tmp_path / "d.safetensors")
    loaded = detectors.load(tmp_path / "d.safetensors")
    for detector in (projected, loaded):
        np.testing.assert_allclose(detector.score(OOD_TEST), expected, 5e-3, 1e-3)
    assert (loaded.threshold_, loaded.settings) == (projected.threshold_, projected.settings)
    assert original.fitted_on_ is None and loaded.fit(TRAIN).threshold_ is None
    np.testing.assert_allclose(loaded.score(OOD_TEST), expected, 5e-3, 1e-3)


@given(st.lists(st.floats(-50, 50), min_size=3, max_size=3))
def test_projected_score_is_invariant_to_its_directions(steps):
    directions = np.random.default_rng(0).normal(size=(3, 24))
    detector = detectors.project(detectors.create("mahalanobis", per_class=True), directions)
    moved = Features(TEST + np.array(steps) @ directions)
    np.testing.assert_allclose(detector.fit(TRAIN).score(moved), detector.score(OOD_TEST), 1e-6)


@pytest.mark.parametrize("name", ["featurenorm", "nan", "xood-m"])
def test_projection_recomputes_missing_maps(name, tiny_resnet, photos):
    directions = {"layer2": np.random.default_rng(0).normal(size=(3, 48))}
    summary = detectors.create(name, layer="layer2")
    with_maps = oodlib.extract(tiny_resnet, photos, layers=["layer2"])
    with_summaries = oodlib.extract(tiny_resnet, photos, layers=summary.reads(with_maps))
    expected, actual = (
        detectors.project(summary, directions).fit(f).score(f) for f in (with_maps, with_summaries)
    )
    np.testing.assert_allclose(actual, expected, 1e-3, 1e-3)
    assert not np.allclose(actual, summary.fit(with_summaries).score(with_summaries))


def test_branch_lists_layers_of_equal_shape():
    resnet = oodlib.load_backbone(timm.create_model("resnet18"))
    sublayers = ("conv1", "bn1", "act1", "conv2", "bn2", "act2")
    expected = ["maxpool", *(f"layer1.{block}.{name}" for block in "01" for name in sublayers)]
    assert resnet.branch("layer1") == expected
    with pytest.raises(ValueError, match="stage must be one of"):
        resnet.branch("fc")


DIRECTION = np.eye(24)[:1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compute_scores("knn", layer="outer"), "lack the layer 'outer'"),
        (lambda: compute_scores("lof", Features(H), per_class=True), "needs labels"),
        (
            lambda: compute_scores("mahalanobis", TRAIN.take(slice(6)), per_class=True),
            "two different",
        ),
        (lambda: compute_scores("lof", TRAIN.take(slice(6)), per_class=True), "at least 2, got 1"),
        (lambda: compute_scores("kde", Features(np.ones((9, 24)))), "all the same"),
        (lambda: compute_scores("tapuud", TRAIN.take(slice(2))), "clusters .* at most 2, got 3"),
        (lambda: detectors.project(detectors.create("odin"), DIRECTION), "images, got 'odin'"),
        (lambda: detectors.project(detectors.create("knn"), np.eye(24)), "fewer rows than columns"),
        (
            lambda: detectors.project(detectors.create("knn"), np.r_[DIRECTION, DIRECTION]),
            "independent",
        ),
        (
            lambda: detectors.project(detectors.create("knn"), DIRECTION[:, :9]).fit(TRAIN),
            "24 dimensions, got 9",
        ),
        (
            lambda: detectors.project(detectors.create("gram"), DIRECTION).fit(TRAIN),
            "reads .'inner'",
        ),
        (lambda: detectors.project(detectors.create("knn"), DIRECTION).score(TRAIN), "not fitted"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
