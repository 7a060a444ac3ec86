"""The bootstrap of a record's scores, and the tables that rest on it."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import create_clusters
from scipy import stats
from sklearn.metrics import roc_auc_score

from oodlib import concatenate, detectors, evaluation, metrics, reporting, runs
from oodlib.evaluation import bootstrap
from oodlib.evaluation.streams import score_streams
from oodlib.reporting import plots

NOISE = np.random.default_rng(0).normal(size=(3, 150))
IDS = [f"{index:03}" for index in range(150)]


def create_scores(method, gap, noise=NOISE):
    return pd.concat([
        runs.score_rows(method, "home", "id", IDS, noise[0] + gap),
        runs.score_rows(method, "near", "ood", [f"near/{i}" for i in IDS], noise[1] + 0.5),
        runs.score_rows(method, "far", "ood", [f"far/{i}" for i in IDS], noise[2] - 1),
    ])  # fmt: skip


def test_replicates_are_paired_by_id_in_any_row_order():
    scores = pd.concat(
        [create_scores("a", 1), create_scores("b", 1).sample(frac=1, random_state=0)]
    )
    replicates = evaluation.bootstrap_metric(scores)
    assert replicates.loc[("a", "near"), 0] == metrics.auroc(NOISE[0] + 1, NOISE[1] + 0.5)
    pd.testing.assert_frame_equal(replicates.loc["a"], replicates.loc["b"])
    mean = evaluation.average_datasets(replicates, ["near", "far"]).loc["a"]
    np.testing.assert_allclose(mean, replicates.loc["a"].mean())
    with pytest.raises(ValueError, match="datasets must be some of"):
        evaluation.average_datasets(replicates, ["near", "nowhere"])
    with pytest.raises(ValueError, match="must score the same images"):
        evaluation.bootstrap_metric(scores.iloc[1:])


@pytest.mark.parametrize("max_counts", [2**24, 2**15])
def test_replicates_equal_resampling_groups_and_categories_by_hand(max_counts, monkeypatch):
    monkeypatch.setattr(bootstrap, "_MAX_COUNTS_PER_BLOCK", max_counts)
    scores = create_scores("a", 1).query("dataset != 'far'").reset_index(drop=True)
    scores = scores.assign(unit=scores.index // 3, category=scores.index // 15)
    counts = evaluation.draw_counts(scores.unit, seed=2).astype(int)
    is_ood = (scores.role == "ood").to_numpy()
    counts[is_ood] *= evaluation.draw_counts([f"category {c}" for c in scores.category[is_ood]], 2)
    replicates = evaluation.bootstrap_metric(scores, seed=2).loc["a", "near"]
    for column in (0, 1, 500, 1000):
        resample = scores.loc[scores.index.repeat(counts[:, column])]
        expected = roc_auc_score(resample.role == "id", resample.score)
        assert replicates[column] == pytest.approx(expected)


def test_interval_has_its_nominal_coverage():
    generator, truth, covered = np.random.default_rng(0), stats.norm.cdf(2**-0.5), []
    for _ in range(200):
        scores = create_scores("a", 1.5, generator.normal(size=(3, 150))).query("dataset != 'far'")
        _, low, high = metrics.estimate(evaluation.bootstrap_metric(scores).to_numpy()[0])
        covered.append(low <= truth <= high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.035)


def test_folds_are_averaged():
    folds = [create_scores("a", gap).assign(fold=fold) for fold, gap in enumerate((0, 2))]
    expected = sum(map(evaluation.bootstrap_metric, folds)) / 2
    pd.testing.assert_frame_equal(evaluation.bootstrap_metric(pd.concat(folds)), expected)


def test_stream_method_uses_the_id_scores_of_each_stream():
    gaps = {("near", 0): 1, ("near", 1): 2, ("far", 0): -3, ("far", 1): -3}
    stream = [
        runs.score_rows("oodd", name, role, IDS, values).assign(against=against, shuffle=shuffle)
        for (against, shuffle), gap in gaps.items()
        for name, role, values in (("home", "id", NOISE[0] + gap), (against, "ood", NOISE[1]))
    ]
    actual = evaluation.bootstrap_metric(pd.concat([create_scores("a", 1), *stream]))[0]["oodd"]
    for name in ("near", "far"):
        by_shuffle = [metrics.auroc(NOISE[0] + gaps[name, i], NOISE[1]) for i in range(2)]
        assert actual[name] == pytest.approx(np.mean(by_shuffle))


@pytest.mark.parametrize("metric", ["auroc", "fpr95_id"])
def test_the_best_and_its_ties_are_marked(metric):
    jittered = NOISE + 0.3 * np.random.default_rng(1).normal(size=NOISE.shape)
    scores = pd.concat(
        [
            create_scores("poor", 0),
            create_scores("best", 2.1),
            create_scores("close", 2.1, jittered),
        ]
    )
    table = evaluation.summarise_replicates(
        evaluation.average_datasets(evaluation.bootstrap_metric(scores, metric), ["near"]), metric
    )
    assert table.index[-1] == "poor" and table.tied.tolist() == [True, True, False]
    body = reporting.render_estimates({"x": table}).data.partition("<tbody>")[2]
    assert (body.count("<b>"), body.count("<u>")) == (1, 1)


def test_controls_are_paired_with_the_original_id_scores():
    scores = pd.concat([create_scores("a", 1), create_scores("without_controls", 1)])
    copies = scores[scores.method == "a"].replace({"role": {"id": "shifted"}})
    reencoded, shifted = evaluation.bootstrap_controls(scores, copies)
    pd.testing.assert_frame_equal(reencoded, evaluation.bootstrap_metric(scores).loc[["a"]])
    assert shifted[0].to_dict() == {"a": 0.5}


def test_names_are_escaped():
    name = r"<b>$\x$"
    table = evaluation.summarise_replicates(
        evaluation.average_datasets(evaluation.bootstrap_metric(create_scores(name, 1)), ["far"])
    )
    assert "<b>" not in reporting.render_estimates({name: table}, caption=name).data
    plots.use_theme()
    figure = plots.plot_ranking({name: table}, "AUROC")
    figure.savefig(io.BytesIO())  # as maths, this name would not parse
    assert figure.axes[0].get_yticklabels()[0].get_text() == name


def test_method_colours_are_unique():
    assert len({plots.get_colour(name) for name in detectors.names()}) == len(detectors.names())


def test_accuracy_replicates_are_paired_and_binomial():
    scores = pd.concat([create_scores("a", 0), create_scores("b", 0)[::-1]])
    replicates = evaluation.bootstrap_accuracy(scores.assign(correct=scores.id < "120"))
    assert replicates.loc["a"].tolist() == replicates.loc["b"].tolist()
    expected = [0.8, *np.divide(stats.binom.interval(0.95, 150, 0.8), 150)]
    assert evaluation.summarise_replicates(replicates).loc["a"].tolist() == pytest.approx(
        expected, abs=0.01
    )


def test_seeds_alone_give_students_interval():
    values = [0.1, 0.4, 0.2]
    by_seed = [pd.DataFrame(np.full((1, 1001), value), ["a"]) for value in values]
    actual = evaluation.summarise_replicates(evaluation.combine_seeds(by_seed)).loc["a"]
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert actual.tolist() == pytest.approx([np.mean(values), *interval], abs=0.005)
    alone = evaluation.summarise_replicates(
        evaluation.combine_seeds(by_seed[:1], spread_of=by_seed)
    ).loc["a"]
    assert alone.high - 0.1 == pytest.approx((actual.high - actual.value) * 3**0.5)
    with pytest.raises(ValueError, match="two seeds"):
        evaluation.combine_seeds(by_seed[:1])


@pytest.mark.parametrize("metric", ["auroc", "fpr95_ood"])
def test_the_full_spectrum_pools_the_shifted_images_with_the_id_ones(metric):
    few = runs.score_rows("a", "few", "shifted", [f"few/{i}" for i in range(40)], NOISE[2, :40])
    pooled = evaluation.bootstrap_full_spectrum(pd.concat([create_scores("a", 1), few]), metric)
    id_scores = np.concatenate([NOISE[0] + 1, NOISE[2, :40]])
    expected = metrics.estimate(metrics.bootstrap([id_scores], [[NOISE[1] + 0.5]], metric)[0, 0])
    actual = evaluation.summarise_replicates(pooled).loc["a", "near"]
    assert actual.value == pytest.approx(expected.value)
    np.testing.assert_allclose(actual, expected, atol=0.03)

    # An exact copy adds nothing, so it must not narrow the interval.
    copy = create_scores("a", 1).query("role == 'id'").assign(dataset="copy", role="shifted")
    doubled = evaluation.bootstrap_full_spectrum(pd.concat([create_scores("a", 1), copy]), metric)
    np.testing.assert_allclose(doubled, evaluation.bootstrap_metric(create_scores("a", 1), metric))


def test_each_stream_holds_one_ood_set_and_all_the_others():
    train, id_scores, ood_scores = create_clusters()
    sets = {
        "home": id_scores,
        "moved": id_scores.take(slice(30)),
        "a": ood_scores,
        "b": ood_scores.take(slice(9)),
    }
    detector = detectors.create("oodd", seed=5).fit(train)
    actual = score_streams(
        detector, sets, {"home": "id", "moved": "shifted", "a": "ood", "b": "ood"}
    )
    assert len(actual) == 3 * (2 * 130 + 70 + 9) and detector.seed == 5
    stream = concatenate([sets[name] for name in ("home", "moved", "b")])
    expected = detectors.create("oodd", seed=7).fit(train).score(stream)
    np.testing.assert_array_equal(actual.query("against == 'b' and shuffle == 2").score, expected)
