"""The threshold's coverage guarantee, and what the report says about it."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import build_report, create_backbone, create_clusters
from PIL import Image
from scipy.special import logit, softmax
from scipy.stats import binomtest, norm
from synthetic_files import create_image, write_images

import oodlib
from oodlib import Features, data, detectors, metrics, own
from oodlib._core import intervals
from oodlib.data.images import Images
from oodlib.own import duplicates

WIDTH = 32
CENTRES = 1.5 * np.random.default_rng(0).normal(size=(3, WIDTH))


def sample_embeddings(class_sizes, generator, frame_count=1):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    originals = CENTRES[labels] + generator.normal(size=(len(labels), WIDTH))
    frames = np.repeat(originals, frame_count, axis=0)
    return frames + 0.1 * generator.normal(size=frames.shape), np.repeat(labels, frame_count)


def rank_embeddings(embeddings, labels, method, seed, ood=None, **options):
    """Split, fit and calibrate as own_data does, on embeddings that need no network."""

    def create_images(count, labels=None):
        return Images([str(row) for row in range(count)], None, None, labels, ["a", "b", "c"])

    sets = {"train": create_images(len(labels), labels)}
    if ood is not None:
        sets["ood"], embeddings = create_images(len(ood)), np.vstack([embeddings, ood])
    collection = own.gather(sets).split(embeddings, seed=seed, **options)
    features = Features(embeddings, labels=collection.images.labels)
    backbone = SimpleNamespace(origin=None, preprocessing={}, device="cpu")
    features.source = oodlib.features.container.Source(
        backbone, collection.images, None, features.pipeline, 1
    )
    return collection, own.rank(own.choose(method), {method: features}, collection, seed=seed)


@pytest.mark.parametrize(
    ("class_sizes", "frame_count", "method"),
    [((50, 50), 5, "knn"), ((50, 50), 5, "mahalanobis"), ((200, 12), 1, "knn")],
    ids=["near duplicates, knn", "near duplicates, mahalanobis", "imbalanced"],
)
def test_mean_acceptance_is_within_a_point_of_the_conformal_level(class_sizes, frame_count, method):
    generator, rates, levels = np.random.default_rng(1), [], []
    for seed in range(200):
        embeddings, labels = sample_embeddings(class_sizes, generator, frame_count)
        _, contest = rank_embeddings(embeddings, labels, method, seed)
        unseen, unseen_labels = sample_embeddings(5 * np.array(class_sizes), generator)
        accepted = contest.winner.detector.predict(Features(unseen))
        rates.append([accepted.mean(), accepted[unseen_labels == 1].mean()])
        count = len(contest.calibration)
        levels.append(1 - (count + 1) // 20 / (count + 1))
    overall, last_class = np.mean(rates, axis=0)
    assert overall == pytest.approx(np.mean(levels), abs=0.01) and overall > 0.94
    assert last_class > 0.5


def test_near_duplicates_stay_in_one_part_unless_disabled():
    generator = np.random.default_rng(0)
    embeddings, labels = sample_embeddings((50, 50), generator, 20)
    collection, contest = rank_embeddings(embeddings, labels, "knn", 0)
    groups = collection.table.group.to_numpy().reshape(-1, 20)
    assert (groups == groups[:, :1]).all() and len(np.unique(groups)) == 100
    used = collection.table.query("part != 'unused'")
    assert used.groupby("group").part.nunique().max() == 1
    assert used.query("part == 'calibrate'").group.is_unique
    collection, _ = rank_embeddings(embeddings, labels, "knn", 0, group_duplicates=False)
    assert collection.table.group.is_unique


def test_too_few_groups_are_refused_with_the_remedy():
    embeddings, labels = sample_embeddings((6, 6), np.random.default_rng(0), 30)
    with pytest.raises(ValueError, match="group_duplicates"):
        rank_embeddings(embeddings, labels, "knn", 0)


def test_images_that_vary_along_two_dimensions_are_not_one_group():
    points = np.c_[np.random.default_rng(0).uniform(size=(1000, 2)), np.full(1000, 5)]
    pairs, _ = duplicates.link_near_duplicates(points, np.zeros(1000, int))
    assert len(np.unique(duplicates.merge_groups(1000, pairs))) >= 5


def test_partitioned_search_finds_the_groups_of_the_exact_one(monkeypatch):
    embeddings, labels = sample_embeddings((300, 300), np.random.default_rng(0), 3)
    monkeypatch.setattr(duplicates, "_MAX_EXACT_ROWS", 100)
    groups = duplicates.merge_groups(1800, duplicates.link_near_duplicates(embeddings, labels)[0])
    assert len(np.unique(groups)) == 600 and (groups.reshape(-1, 3) == groups[::3, None]).all()


def test_group_column_keeps_a_patient_in_one_part(tmp_path):
    write_images(tmp_path / "images", 160)
    rows = [f"images/{index:04}.png,a,Patient {index // 2}" for index in range(160)]
    (tmp_path / "train.csv").write_text("\n".join(["path,label,group", *rows[:140]]))
    (tmp_path / "test.csv").write_text("\n".join(["path,label,group", *rows[141:]]))
    with (tmp_path / "test.csv").open("a") as file:
        file.write("\nimages/0140.png,a,patient 3")
    collection = build_report(tmp_path / "train.csv", test=tmp_path / "test.csv").collection
    used = collection.table.query("part != 'unused'")
    assert used.groupby(used.path.str[7:11].astype(int) // 2).part.nunique().max() == 1
    assert collection.problems.path.tolist() == ["images/0140.png"]

    train, test = (
        oodlib.extract(create_backbone(), data.from_csv(tmp_path / f"{name}.csv"))
        for name in ("train", "test")
    )
    with pytest.raises(ValueError, match="fitted on 1 of .*0140.png.*their group"):
        detectors.create("knn").fit(train).calibrate(test)


@pytest.mark.parametrize("crop", [False, True])
def test_images_that_differ_outside_the_crop_are_not_copies(tmp_path, crop):
    write_images(tmp_path / "train", 70, size=(160, 90))
    (tmp_path / "ood").mkdir()
    for path in sorted((tmp_path / "train").iterdir())[:8]:
        with Image.open(path) as image:
            image.paste("red", (0, 0, 30, 90))
            image.save(tmp_path / "ood" / path.name)
    report = build_report(tmp_path / "train", [tmp_path / "ood"], crop=crop)
    assert report.collection.problems.empty
    features = oodlib.extract(report.contest.winner.backbone, report.collection.images)
    assert np.allclose(features.embeddings[:8], features.embeddings[70:]) == crop


def test_report_shows_the_calibrated_threshold_and_only_real_errors(tmp_path):
    write_images(tmp_path / "train", 330, class_count=3)
    report = build_report(tmp_path / "train", [write_images(tmp_path / "ood", 6, 1)], tpr=0.99)
    threshold = report.contest.winner.detector.threshold_
    [axes] = report.figures["Scores and threshold"].axes
    assert axes.lines[0].get_xdata()[0] == threshold
    assert [label.get_text() for label in axes.get_yticklabels()] == ["test (ID)", "ood (OOD)"]
    assert set(report.contest.scores.dataset) == {"test", "ood"}

    rows = report.contest.verdicts.query("part == 'report'")
    errors = rows[(rows.score >= threshold) == (rows.role == "ood")]
    shown = re.findall(r'alt="(\d+\.png)"', report.render_errors().data)
    assert sorted(shown) == sorted(errors.path.str[-8:]) and shown
    assert all(f"<th>class{label}</th>" in report.page() for label in range(3))
    [row] = report.contest.leaderboard().itertuples()
    assert row.auroc_high - row.auroc_low > 0.3


def test_acceptance_by_class_exposes_a_rejected_class():
    embeddings, labels = sample_embeddings((300, 300, 30), np.random.default_rng(0))
    embeddings[labels == 2] += 3 * np.random.default_rng(1).normal(size=(30, WIDTH))
    collection, contest = rank_embeddings(embeddings, labels, "knn", 0)
    page = own.Report(collection, contest, 0.95).render_class_table().data
    rows = re.findall(r"<tr><th>(\w)</th><td>(\d+)</td><td>([\d.]+)", page)
    assert rows[0][0] == "c" and float(rows[0][2]) < 20 and float(rows[1][2]) > 95
    assert sum(int(count) for _, count, _ in rows) > 600  # cross-validation scores nearly all


@pytest.mark.parametrize(("name", "expected_k"), [("knn", 2), ("lof", 10), ("nnguide", 2)])
def test_default_k_accepts_a_rare_class(name, expected_k):
    generator = np.random.default_rng(0)

    def create_features(class_sizes):
        embeddings, labels = sample_embeddings(class_sizes, generator)
        return Features(embeddings, np.tile([5.0, 0], (len(labels), 1)), labels)

    detector = detectors.create(name).fit(create_features([3000, 3000, 20]))
    detector.calibrate(create_features([250, 250, 2]))
    assert detector.settings["k"] == expected_k
    rare = create_features([0, 0, 200])
    baseline = detectors.create(name, k=46).fit(create_features([3000, 3000, 20]))
    baseline.calibrate(create_features([250, 250, 2]))
    assert detector.predict(rare).mean() > baseline.predict(rare).mean()


def test_sampled_bank_keeps_a_rare_class():
    embeddings, labels = sample_embeddings((2000, 2000, 10), np.random.default_rng(0))
    rows = detectors._classes.sample_rows(Features(embeddings, labels=labels), 100, seed=0)
    assert np.bincount(labels[rows]).tolist() == [45, 45, 10]


def test_msp_is_the_log_odds_and_does_not_saturate():
    generator = np.random.default_rng(0)
    moderate = generator.normal(size=(50, 5))
    scores = detectors.create("msp").score(Features(moderate, moderate))
    np.testing.assert_allclose(scores, logit(softmax(moderate, axis=1).max(axis=1)))
    held_out, ood = (
        7.5 * (generator.normal(size=(500, 5)) + [margin, 0, 0, 0, 0]) for margin in (12, 7)
    )
    detector = detectors.create("msp").calibrate(Features(held_out, held_out))
    assert detector.predict(Features(held_out, held_out)).mean() == pytest.approx(0.95, abs=0.005)
    assert detector.predict(Features(ood, ood)).mean() < 0.02


def test_constant_scores_and_one_class_rmds_are_refused():
    embeddings = np.random.default_rng(0).normal(size=(40, 4))
    for name in ("rmds", "rmds++"):
        with pytest.raises(ValueError, match="at least two classes"):
            detectors.create(name).fit(Features(embeddings, labels=[0] * 40))
    with pytest.raises(ValueError, match="every held-out image the score"):
        detectors.create("energy").calibrate(Features(embeddings, np.zeros((40, 2))))


def test_openmax_is_not_inverted_by_small_classes():
    generator = np.random.default_rng(0)

    def create_features(count, margin):
        labels = np.arange(count) % 100
        logits = 2 * generator.normal(size=(count, 100)) + margin * np.eye(100)[labels]
        return Features(logits, logits, labels)

    detector = detectors.create("openmax").fit(create_features(800, 14))
    id_scores, ood_scores = (detector.score(create_features(500, margin)) for margin in (14, 0))
    assert metrics.auroc(id_scores, ood_scores) > 0.9
    with pytest.raises(ValueError, match="the smallest class has 1"):
        detectors.create("openmax").fit(create_features(100, 14))


def test_leakage_is_judged_by_the_rows_at_fit():
    train, held_out, _ = create_clusters()
    original = train.embeddings.copy()
    detector = detectors.create("knn").fit(train)
    train.embeddings[:100] = held_out.embeddings
    assert detector.calibrate(held_out).threshold_ < 0
    with pytest.raises(ValueError, match="fitted on 300 of the held-out"):
        detector.calibrate(Features(original))
    with pytest.raises(ValueError, match="fitted on 100 of the held-out"):
        detector.fit(train).calibrate(held_out)


def test_leakage_is_found_although_the_embeddings_round_differently(tmp_path):
    train = oodlib.extract(create_backbone(), write_images(tmp_path, 20), cache=False)
    detector = detectors.create("knn").fit(train)
    train.embeddings *= 1 + 1e-6
    with pytest.raises(ValueError, match="fitted on 20 of the held-out"):
        detector.calibrate(train)


def test_projection_compares_content_and_not_names(tmp_path):
    chosen, same_names = (
        oodlib.extract(create_backbone(), write_images(tmp_path / str(seed), 20, seed))
        for seed in (0, 1)
    )
    detector = detectors.project(detectors.create("knn"), np.eye(2, 108), chosen).fit(same_names)
    assert same_names.ids == chosen.ids and len(detector.score(same_names)) == 20
    create_image([0, 3]).save(tmp_path / "renamed.png")
    with pytest.raises(ValueError, match="were chosen on 'renamed.png'"):
        detector.score(oodlib.extract(create_backbone(), tmp_path / "renamed.png"))
    with pytest.raises(ValueError, match="chosen_on takes Features"):
        detectors.project(detectors.create("knn"), np.eye(2, 108), chosen.ids)


@pytest.mark.parametrize(("id_count", "ood_count"), [(30, 3), (40, 40), (300, 6)])
@pytest.mark.parametrize("shift", [1.0, 2.5])
def test_intervals_cover_the_true_value_at_small_sizes(id_count, ood_count, shift):
    generator, covered = np.random.default_rng(0), []
    truths = {"auroc": norm.cdf(shift / 2**0.5), "fpr95_id": norm.sf(norm.ppf(0.05) + shift)}
    for _ in range(200):
        scores = generator.normal(size=id_count), generator.normal(-shift, size=ood_count)
        estimates = {name: metrics.interval(*scores, name, resamples=100) for name in truths}
        covered.append([low <= truths[name] <= high for name, (_, low, high) in estimates.items()])
    assert np.mean(covered, axis=0).min() >= 0.93


def test_rejection_interval_includes_the_thresholds_variance():
    generator, covered = np.random.default_rng(0), []
    for _ in range(200):
        samples = generator.normal(size=45), generator.normal(-2, size=2000)
        low, high = intervals.compute_rejection_bounds(*map(intervals.Sample, samples), 0.95)
        covered.append(low <= norm.cdf(norm.ppf(0.05) + 2) <= high)
    assert np.mean(covered) >= 0.95


@pytest.mark.parametrize("successes", [0, 5, 12])
def test_proportion_bounds_match_scipy_and_count_groups(successes):
    bounds = intervals.compute_proportion_bounds(successes / 12, 12)
    assert bounds == pytest.approx(tuple(binomtest(successes, 12).proportion_ci()))
    assert intervals.Sample(np.zeros(12), np.arange(12) // 3).count_independent() == 4
