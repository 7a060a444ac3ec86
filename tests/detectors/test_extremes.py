"""Default options on degenerate features: singular, extreme in scale, offset or few."""

import numpy as np
import pytest
from helpers import create_clusters
from hypothesis import given
from hypothesis import strategies as st

import oodlib
from oodlib import Features, detectors, metrics

ARRAY_DETECTORS = [name for name in detectors.names() if name != "odin"]
GAUSSIAN = ["mahalanobis", "rmds", "mahalanobis++", "rmds++"]
DISTANCES = [*GAUSSIAN, "knn", "cop", "corp"]


def compute_auroc(name, train, id_test, ood_test):
    scores = detectors.create(name).fit(train).score(oodlib.concatenate([id_test, ood_test]))
    return metrics.auroc(*np.split(scores, [len(id_test)]))


# These separate well only on a real network's activations; their values are tested elsewhere.
NETWORK_DEPENDENT = {"dice", "scale", "gram", "featurenorm", "mbm", "nan", "nmd"}


@pytest.mark.parametrize("name", sorted({*ARRAY_DETECTORS} - NETWORK_DEPENDENT))
def test_higher_means_in_distribution(name):
    assert compute_auroc(name, *create_clusters()) > 0.8


@pytest.mark.parametrize("factor", [1e-25, 1e25])
@pytest.mark.parametrize(
    "name", sorted({*ARRAY_DETECTORS} - {"nci", "xood-m"})
)  # not scale-invariant
def test_ranking_is_invariant_to_embedding_scale(name, factor):
    original, scaled = create_clusters(), create_clusters(transform=lambda h: h * factor)
    for part in scaled:
        part.head = part.head[0] / np.float32(factor), part.head[1]
    expected, actual = (detectors.create(name).fit(t).score(o) for t, _, o in (original, scaled))
    assert np.corrcoef(expected / abs(expected).max(), actual / abs(actual).max())[0, 1] > 0.9999


def apply_layer_norm(h):
    return (h - h.mean(axis=1, keepdims=True)) / h.std(axis=1, keepdims=True)


DEGENERATE_CASES = {
    "layer norm": {"transform": apply_layer_norm},
    "zero and constant dimensions": {
        "transform": lambda h: np.c_[h[:, :20], 0 * h[:, :4] + [0, 0, 0.3, 7]]
    },
    "repeated dimensions": {"transform": lambda h: np.c_[h[:, :12], h[:, :12]]},
    "far from the origin": {"transform": lambda h: h + 1e4},
    "fewer rows than dimensions": {"width": 200, "per_class": 6},
    "as many rows as dimensions": {"width": 95, "per_class": 20},
    "one image per class": {"per_class": 1},
    "two classes": {"classes": 2},
}


@pytest.mark.parametrize("case", DEGENERATE_CASES)
@pytest.mark.parametrize("name", DISTANCES)
def test_distance_scores_separate_degenerate_features(name, case):
    if (name, case) == ("corp", "far from the origin"):
        pytest.skip("its kernel has a fixed width, and these unit vectors coincide")
    assert compute_auroc(name, *create_clusters(**DEGENERATE_CASES[case])) > 0.9


@pytest.mark.parametrize("case", DEGENERATE_CASES)
def test_scores_are_finite_on_degenerate_features(case):
    train, id_test, _ = create_clusters(**DEGENERATE_CASES[case])
    id_test.embeddings[0] = 0
    id_test.embeddings[1] = train.embeddings.mean(axis=0)
    # OpenMax rejects classes that have no leave-one-out distance.
    for name in sorted(
        {*ARRAY_DETECTORS} - ({"openmax"} if case == "one image per class" else set())
    ):
        assert np.isfinite(detectors.create(name).fit(train).score(id_test)).all(), name


@pytest.mark.parametrize("name", ["mahalanobis", "rmds"])
@given(exponents=st.lists(st.integers(-8, 8), min_size=24, max_size=24))
def test_mahalanobis_is_invariant_to_per_dimension_scale(name, exponents):
    original = create_clusters()
    scaled = create_clusters(transform=lambda h: h * 10.0 ** np.array(exponents))
    expected, actual = (detectors.create(name).fit(t).score(o) for t, _, o in (original, scaled))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-2)


def test_offset_along_zero_variance_dimension_is_ood():
    train, id_test, _ = create_clusters(transform=lambda h: np.c_[h[:, :23], 0 * h[:, :1]])
    ood_test = Features(id_test.embeddings + np.eye(24, dtype=np.float32)[-1])
    assert compute_auroc("mahalanobis", train, id_test, ood_test) == 1


@pytest.mark.parametrize("name", ["nnguide", "neco", "vim"])
def test_negative_logits_do_not_invert_scores(name):
    parts = create_clusters()
    for part in parts:
        part.logits -= 100
    assert compute_auroc(name, *parts) > 0.9
    assert detectors.create(name).fit(parts[0]).settings["logit_offset"] > 90
    assert detectors.create(name).fit(create_clusters()[0]).settings["logit_offset"] == 0


def test_defaults_depend_on_data_size():
    def fit_settings(name, **sizes):
        return detectors.create(name).fit(create_clusters(**sizes)[0]).settings

    assert [fit_settings("knn", per_class=size)["k"] for size in (1, 30, 400)] == [1, 15, 50]
    assert fit_settings("vim", width=768, per_class=160)["d"] == 512
    assert fit_settings("vim", width=768, per_class=8)["d"] == 30
    assert (
        fit_settings("mahalanobis")["shrinkage"]
        == 0
        < fit_settings("rmds", per_class=5)["shrinkage"]
    )


def test_she_warns_if_class_has_no_correct_prediction():
    train, id_test, _ = create_clusters()
    train.logits[:, 2] = -50
    with pytest.warns(UserWarning, match="1 classes have no correctly classified"):
        scores = detectors.create("she").fit(train).score(id_test)
    template = train.embeddings[train.labels == 2].mean(axis=0)
    assert scores[2] == pytest.approx(id_test.embeddings[2] @ template, rel=1e-5)


@pytest.mark.parametrize("name", ["she", "openmax", "gram"])
def test_label_count_mismatch_falls_back_to_predictions(name):
    train, id_test, _ = create_clusters()
    train.labels = train.logits.argmax(axis=1)
    expected = detectors.create(name).fit(train).score(id_test)
    train.labels = np.arange(len(train)) % 2
    with pytest.warns(UserWarning, match="predicted class"):
        np.testing.assert_allclose(detectors.create(name).fit(train).score(id_test), expected)


def test_identical_embeddings_raise():
    with pytest.raises(ValueError, match="all the same"):
        detectors.create("mahalanobis").fit(Features(np.full((9, 3), 0.1), labels=np.arange(9) % 2))
