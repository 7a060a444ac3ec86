"""Masks, counterfactuals, folds, PCA and confidence intervals, against reference versions."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torchvision.transforms.v2 import functional as reference

import oodlib
from oodlib import Features, data, detectors, evaluation, gorilla, metrics, runs, training
from oodlib.data.catalogue import find_dataset
from oodlib.gorilla import augment, classifier, trained
from oodlib.reporting.display_names import GORILLA_FAMILIES, get_display_name

TINY_RECIPE = gorilla.Recipe("test_resnet", epochs=12, optimiser="adamw", rate=3e-3)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OODLIB_CACHE", str(tmp_path_factory.mktemp("cache")))
        return gorilla.study("isic", "demo", seed=2, side=64, twins=12, grid=2, grid_twins=4)


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_masks_segment_synthetic_artefacts():
    rows, columns = np.indices((128, 128))
    lesion = np.hypot(rows - 64, columns - 64) < 20
    stroke = (abs(rows - 20) < 4) & (abs(columns - 64) < 30)
    disc = np.hypot(rows - 128, columns - 30) < 30
    skin = np.random.default_rng(0).normal((205, 170, 155), 3, (128, 128, 3)) - rows[..., None] / 8
    skin[lesion], skin[np.hypot(rows - 64, columns - 64) > 84] = (130, 80, 60), 10

    def draw_artefact(mask, colour):
        return np.where(mask[..., None], colour, skin).astype(np.uint8)

    assert compute_iou(gorilla.lesion_mask(draw_artefact(stroke, (40, 40, 40))), lesion) > 0.9
    for name, colour in gorilla.INKS.items():
        alpha = gorilla.ink_cover(draw_artefact(stroke, colour), lesion, name)
        assert compute_iou(alpha > 0, stroke) > 0.9 and alpha[alpha > 0].mean() == pytest.approx(1)
        assert not gorilla.ink_cover(skin.astype(np.uint8), lesion, name).any()
    with pytest.raises(ValueError, match="colour must be one of .* got 'blue'"):
        gorilla.ink_cover(skin.astype(np.uint8), lesion, "blue")
    alpha = gorilla.chart_cover(draw_artefact(disc, (30, 140, 205)), lesion)
    assert compute_iou(alpha > 0, disc) > 0.85
    assert not gorilla.chart_cover(skin.astype(np.uint8), lesion).any()


@given(st.tuples(*[st.integers(30, 225)] * 3), st.integers(0, 99))
def test_recolour_sets_mean_and_preserves_texture(colour, seed):
    rng = np.random.default_rng(seed)
    pixels, mask = rng.integers(100, 130, (9, 9, 3), np.uint8), rng.random((9, 9)) < 0.5
    recoloured = gorilla.recolour(pixels, mask.astype(float), colour)
    np.testing.assert_allclose(recoloured[mask].mean(axis=0), colour, atol=0.51)
    assert np.ptp(recoloured[mask].astype(int) - pixels[mask], axis=0).max() <= 1
    assert np.array_equal(recoloured[~mask], pixels[~mask])


def test_counterfactuals_differ_only_in_colour_and_exclude_lesion(study):
    marked = find_dataset("lesions").load_marked()
    red, black, translucent = (
        study.sets[n] for n in ("laid ink, red", "laid ink, black", "faint ink, red")
    )
    assert red.ids == black.ids and set(red.ids) <= set(study.test.ids)
    for row, name in enumerate(red.ids):
        clean, mask = np.asarray(study.test.read(name)), red.covers[row] > 0
        assert np.array_equal((red[row] != black[row]).any(axis=2), mask)
        assert np.array_equal(red[row][~mask], clean[~mask])
        assert not (np.asarray(marked.masks.read(name).resize((64, 64)))[mask] > 127).any()
        shifts = [(s[row] - clean.astype(float))[mask].mean(axis=0) for s in (red, translucent)]
        np.testing.assert_allclose(shifts[0] / 3, shifts[1], atol=2)
    info = study.about.set_index("set").loc["laid ink, red"]
    assert info.group == "similar" and study.pooled("laid ink", "similar") == ["laid ink, red"]
    assert info.to_region == pytest.approx(
        np.linalg.norm(study.region - gorilla.INKS["red"]), abs=3
    )
    assert (study.about.group == "grid").sum() == 4 * 2**3


@pytest.mark.parametrize("name", ["lesions", "isic2017", "nih_chest"])
def test_folds_are_artefact_free_and_group_disjoint(name):
    marked = find_dataset(name).load_marked()
    labels, clean = marked.images.labels, np.flatnonzero(marked.artefacts == "none")
    folds = [marked.fold(seed) for seed in range(6)]
    assert sorted(np.concatenate([test for _, test in folds[:5]])) == list(clean)
    assert set(folds[0][1]) != set(folds[5][1])
    for train, test in folds:
        assert sorted([*train, *test]) == list(clean)
        assert not set(marked.units[train]) & set(marked.units[test])
        assert labels[test].mean() == pytest.approx(labels[clean].mean(), abs=0.03)


def test_isic_2017_groups_duplicate_lesions():
    marked = find_dataset("isic2017").load_marked()
    units = dict(zip(marked.images.ids, marked.units, strict=True))
    assert units["isic2017/images/ISIC_0000222.jpg"] == units["isic2017/images/ISIC_0014846.jpg"]
    assert pd.Series(marked.artefacts).value_counts().to_dict() == {
        "none": 1049,
        "ink": 352,
        "chart": 102,
    }


def test_warp_is_projective_and_identity_at_zero():
    with training.seeded(0):
        pixels, points, targets = torch.rand(6, 3, 16, 16), torch.rand(5, 4, 2), torch.rand(5, 4, 2)
        torch.testing.assert_close(augment.apply_warp(pixels, augment.Warp(0, 0, 0, False)), pixels)
        mirrored = augment.apply_warp(pixels, augment.Warp(0, 0, 0, True))
        rotated = augment.apply_warp(torch.ones(200, 1, 32, 32), augment.Warp(45, 0, 0, False))
    flipped = [
        torch.allclose(a, b.flip(2), atol=1e-5) for a, b in zip(mirrored, pixels, strict=True)
    ]
    assert 0 < sum(flipped) < 6
    # A square rotated by 45 degrees overlaps 2 (sqrt(2) - 1) of its original area.
    assert rotated.mean(dim=(1, 2, 3)).min() == pytest.approx(0.828, abs=0.01)
    homographies = augment.compute_homographies(points.double(), targets.double())
    mapped = torch.nn.functional.pad(points.double(), [0, 1], value=1) @ homographies.mT
    torch.testing.assert_close(mapped[..., :2] / mapped[..., 2:], targets.double())


@pytest.mark.parametrize("seed", range(4))
def test_colour_jitter_matches_torchvision(seed):
    pixels = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    with training.seeded(seed):
        actual = augment.apply_colour_jitter(pixels, 0.8)
    with training.seeded(seed):
        factors, order = (0.2 + 1.6 * torch.rand(3)).tolist(), torch.randperm(3).tolist()
    steps = reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation
    for step in order:
        pixels = steps[step](pixels, factors[step])
    torch.testing.assert_close(actual, pixels)


def test_sampling_is_balanced_and_extraction_matches_training_inputs(study, monkeypatch):
    labels, forward = [], classifier.Objective.forward
    monkeypatch.setattr(
        classifier.Objective, "forward", lambda s, x, y: labels.append(y) or forward(s, x, y)
    )
    rows = np.r_[np.flatnonzero(study.train.labels == 0), np.flatnonzero(study.train.labels)[:8]]
    net, _ = gorilla.train_classifier(study.pixels[rows], study.train.labels[rows], TINY_RECIPE)
    assert torch.cat(labels).float().mean() == pytest.approx(0.5, abs=0.06)
    mean, std = study.pixels[rows].mean((0, 1, 2)), study.pixels[rows].std((0, 1, 2))
    inputs = torch.tensor((study.pixels - mean) / std).float().permute(0, 3, 1, 2)
    logits = oodlib.extract(net, study.train).logits
    np.testing.assert_allclose(logits, net(inputs).detach(), atol=1e-3)


@pytest.mark.parametrize("name", gorilla.TRAINED)
def test_trained_detectors_score_ood_images_lower(name, study):
    stack = study.sets["laid chart, black"]
    noise = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)
    ood_images = gorilla.Stack(stack.ids, noise[: len(stack)], stack.covers).images()
    with training.seeded(0):
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 3, 8), torch.nn.ReLU(), torch.nn.Flatten())
    train, id_features, ood_features = (
        oodlib.extract(
            oodlib.load_backbone(net).with_preprocessing({}), images, layers={"mean": ["1"]}
        )
        for images in (study.train, study.test, ood_images)
    )
    if name == "realnvp":
        score = gorilla.realnvp(train, "1", 3, 0)
    elif name == "deepsvdd":
        score = gorilla.deep_svdd(study.pixels, 8, 0, "cpu")
    else:
        recipe = gorilla.Recipe(
            "test_resnet", epochs=40, optimiser="adamw", rate=1e-2, moves="slight"
        )
        score = gorilla.with_outliers(name, study, noise[20:], recipe, 0, "cpu")
    assert metrics.auroc(score(id_features), score(ood_features)) > 0.7


def test_flow_log_determinant_matches_jacobian():
    with training.seeded(0):
        flow, row = trained.RealNvpFlow(5).double(), torch.randn(1, 5).double()
        for weight in flow.parameters():
            weight.data.normal_(0, 0.3)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow.transform(x)[0], row)
    assert flow.transform(row)[1].item() == pytest.approx(jacobian.squeeze().slogdet()[1].item())


def create_groups(seed=0):
    """Return training features, and two groups that differ along the second principal axis."""
    rng, stds = np.random.default_rng(seed), np.array([9, 5, 3, 2, 1, 0.5, 0])

    def create_features(count, shift, name):
        rows = rng.normal(size=(count, 7)) * stds + shift * np.eye(7)[1]
        return Features(rows, ids=[f"{name}{index}" for index in range(count)])

    train, similar = create_features(2000, 0, "train"), [create_features(30, 9, "a")]
    return train, similar, [create_features(25, -9, "b"), create_features(20, -9, "c")]


def test_importance_and_correlation_match_references():
    train, similar, dissimilar = create_groups()
    pca = gorilla.components("embeddings", train, similar, dissimilar)
    np.testing.assert_allclose(pca.variances, [81, 25, 9, 4, 1, 0.25], 0.1)
    aurocs = np.array([roc_auc_score(pca.similar, column) for column in pca.coordinates.T])
    expected = np.maximum(aurocs, 1 - aurocs)
    table, correlations = pca.report(pca.ids)
    np.testing.assert_allclose(table.importance, expected, 1e-6)
    rho = spearmanr(expected, np.log(pca.variances)).statistic
    assert correlations["resampled"][0] == pytest.approx(rho, abs=1e-3)
    assert abs(correlations["permuted"].astype(float).mean()) < 0.05
    assert table.chance[0] == pytest.approx(0.5 + 1.96 * (76 / (12 * 30 * 45)) ** 0.5, abs=0.01)
    strongest = [abs(pca.directions(c, 1)[0]).argmax() for c in ("projection", "variance")]
    assert strongest == [1, 0]


def test_projection_raises_on_counterfactuals_of_selection_images(tiny_resnet, photos):
    images = data.from_folder(photos)
    pixels = [np.asarray(image.resize((32, 32))) for image in images.pictures()]
    stack = gorilla.Stack(images.ids, pixels, [np.eye(32)] * 12)
    red, black, green = (
        oodlib.extract(tiny_resnet, stack.painted(gorilla.INKS[name]).images())
        for name in ("red", "black", "green")
    )
    train = oodlib.extract(tiny_resnet, images)
    groups = [red.take(np.s_[:6])], [black.take(np.s_[:6])]
    detector = gorilla.mitigated(detectors.create("knn"), train, *groups, count=1)
    assert len(detector.score(green.take(np.s_[6:]))) == 6
    with pytest.raises(ValueError, match="were chosen on"):
        detector.score(green.take([5]))


def test_projection_removes_direction_and_raises_on_selection_images(tmp_path):
    train, similar, dissimilar = create_groups()
    knn = detectors.create("knn", unit=False)
    detector = gorilla.mitigated(knn, train, similar, dissimilar, count=1)
    detector.save(tmp_path / "d.safetensors")
    for instance in (detector, detectors.load(tmp_path / "d.safetensors")):
        for chosen_on in (*similar, *dissimilar):
            renamed = Features(chosen_on.embeddings)
            with pytest.raises(ValueError, match="were chosen on"):
                instance.score(oodlib.concatenate([train.take([0]), renamed.take([3])]))
    clean, shifted = train.take(slice(99)), Features(train.embeddings[:99] + 20 * np.eye(7)[1])
    assert metrics.auroc(detector.score(clean), detector.score(shifted)) < 0.6
    assert metrics.auroc(knn.fit(train).score(clean), knn.score(shifted)) > 0.9


def test_recorded_projections_exclude_charts_and_use_default_layer():
    for seed in range(5):
        record = runs.recorded("gorilla", f"resnet18-seed-{seed}")
        scores, sets = record.scores, record.tables["sets"].set_index("set")
        charts = scores[scores["set"].map(sets.benchmark) == "real chart"]
        projected = scores[scores.method.str.endswith("+projection")]
        assert projected.method.nunique() == 5 and not set(projected.unit) & set(charts.unit)
        assert record.info["parameters"]["layer"] is None
        assert record.info["results"]["layer"] == "layer1"
        assert {name for names in GORILLA_FAMILIES.values() for name in names} <= set(scores.method)


@pytest.mark.parametrize("setting", ["resnet18", "light", "heavy"])
def test_recorded_skin_classifiers_exceed_chance_accuracy(setting):
    for seed in range(5):
        predictions = runs.recorded("gorilla", f"{setting}-seed-{seed}").tables["predictions"]
        assert metrics.estimate(evaluation.bootstrap_balanced_accuracy(predictions)).low > 0.5


@given(st.integers(0, 999), st.sampled_from(["auroc", "fpr80_id"]))
def test_bootstrap_resamples_each_group_with_its_counterfactuals(seed, metric):
    rng, units = np.random.default_rng(seed), [f"u{index // 2}" for index in range(24)]
    parts = {name: rng.integers(6, size=24).astype(float) for name in ("clean", "red", "blue")}
    scores = pd.concat(
        runs.score_rows("m", "d", "id" if name == "clean" else "ood", units, values).assign(
            set=name, unit=units
        )
        for name, values in parts.items()
    )
    table = evaluation.bootstrap_sets(scores, {"red": "both", "blue": "both"}, metric)
    for column in (0, 1, 500):
        counts = evaluation.draw_counts(units)[:, column]
        id_scores, *ood_scores = (np.repeat(values, counts) for values in parts.values())
        measure = metrics.auroc if metric == "auroc" else lambda a, b: metrics.fpr_at_tpr(a, b, 0.8)
        expected = measure(id_scores, np.concatenate(ood_scores))
        assert table.loc[("m", "both"), column] == pytest.approx(expected)


def test_gap_interval_has_nominal_coverage_under_null():
    rng, covered = np.random.default_rng(0), []
    sets = pd.DataFrame({"set": ["a", "b"], "benchmark": "x", "group": ["similar", "dissimilar"]})
    for trial in range(120):
        units, clean = [f"{trial}-{index}" for index in range(50)], rng.normal(size=50)
        scores = pd.concat(
            runs.score_rows(
                "m", "d", role, units, clean - (role == "ood") * rng.exponential(size=50)
            ).assign(set=name, unit=units)
            for name, role in (("clean", "id"), ("a", "ood"), ("b", "ood"))
        )
        gap = evaluation.summarise_replicates(
            evaluation.bootstrap_similarity_groups(scores, sets, "x")["gap"]
        ).iloc[0]
        covered.append(gap.low <= 0 <= gap.high)
    assert 0.88 < np.mean(covered) < 1


def test_balanced_accuracy_matches_sklearn():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"label": rng.integers(3, size=60), "predicted": rng.integers(3, size=60)})
    table["unit"] = [str(index) for index in range(60)]
    for column in (0, 7):
        weights = evaluation.draw_counts(table.unit)[:, column]
        expected = balanced_accuracy_score(table.label, table.predicted, sample_weight=weights)
        assert evaluation.bootstrap_balanced_accuracy(table)[column] == pytest.approx(expected)


@given(st.integers(-14, 3), st.sampled_from([0.0, 1.0]))
def test_compact_scores_preserve_auroc(exponent, offset):
    scores = offset + 10.0**exponent * np.random.default_rng(0).normal(np.repeat([1, 0], 1000))
    rounded = runs.compact(scores)
    np.testing.assert_allclose(rounded, scores, 2**-13)
    before, after = (metrics.auroc(*np.split(values, 2)) for values in (scores, rounded))
    assert abs(after - before) < 5e-5 and (offset or (rounded != scores).any())


def test_display_names_include_layer_or_projection():
    names = ["knn@layer2", "nan+random", "mahalanobis++", "rmds+++projection", "a+b"]
    expected = ["KNN at layer2", "NAN + random", "Mahalanobis++", "RMDS++ + projection", "a+b"]
    assert [get_display_name(name) for name in names] == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gorilla.study("pill", "demo"), "scale of task 'pill' .*, got 'demo'"),
        (lambda: gorilla.study("isic", "demo", side=8), "side must be at least 32, got 8"),
        (lambda: gorilla.Recipe(model="resnet19"), "model must be"),
        (lambda: gorilla.Recipe(jitter=1.5), "jitter .* at most 1, got 1.5"),
        (lambda: gorilla.Recipe(optimiser="adam"), "optimiser must be"),
        (lambda: gorilla.choose_methods("feature,knnn"), "did you mean 'knn'"),
        (lambda: gorilla.choose_methods("oodd"), "stream"),
        (lambda: gorilla.choose_methods("trained", skip="all"), "no detector"),
        (lambda: gorilla.train_classifier(np.zeros((4, 32, 32, 3)), np.zeros(4)), "two classes"),
        (lambda: gorilla.mitigated(detectors.create("knn"), *create_groups(), count=6), "below 6"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
