"""The verdict rules of the Invisible Gorilla study, on synthetic replicates and records."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oodlib import runs
from oodlib.book.findings import gorilla
from oodlib.reporting.display_names import GORILLA_FAMILIES


def create_replicates(value, half_width=0.01):
    return np.append(value, value + np.linspace(-half_width, half_width, 1000))


@pytest.mark.parametrize(
    ("values", "half_width", "expected"),
    [
        ([0.1, 0.1], 0.01, "holds"),
        ([-0.1, -0.1], 0.01, "does not hold"),
        ([0.1, 0.1], 0.2, "undecided"),
        ([0.05, 0.15], 0.01, "undecided"),  # the variance between models dominates
    ],
)
def test_gain_verdict_covers_images_and_models(values, half_width, expected):
    by_seed = [create_replicates(value, half_width) for value in values]
    assert gorilla.evaluate_gain("Gap", by_seed)[0] == expected


@pytest.mark.parametrize(
    ("rho", "exceedances", "expected", "p_value"),
    [
        (0.5, 4, "holds", "0.050"),
        (0.5, 5, "undecided", "0.060"),
        (0, 0, "undecided", "0.010"),
        (-0.5, 99, "does not hold", "1.000"),
    ],
)
def test_correlation_needs_interval_and_permutation_test(rho, exceedances, expected, p_value):
    null = np.where(np.arange(99) < exceedances, 1.0, -1.0)
    verdict, text = gorilla.evaluate_correlation([create_replicates(rho)] * 2, [null] * 2)
    assert verdict == expected and text.endswith(f"p = {p_value}")


@pytest.mark.parametrize(
    ("gap", "half_width", "expected"),
    [
        (0.05, 0.01, ["holds", "undecided"]),
        (0.2, 0.01, ["undecided", "holds"]),
        (-0.2, 0.01, ["undecided", "holds"]),  # the sign changes and the magnitude grows
        (0.2, 0.103, ["undecided", "undecided"]),  # significant at 95%, but not at 99%
    ],
)
def test_jitter_compares_absolute_gaps_at_99_percent(gap, half_width, expected):
    baseline = [pd.DataFrame([create_replicates(0.1, 0)], ["knn"])] * 2
    jittered = [pd.DataFrame([create_replicates(gap, half_width)], ["knn"])] * 2
    checks = gorilla.evaluate_jitter(baseline, {"light": jittered})
    assert [verdict for verdict, _ in checks] == expected
    assert all(("KNN (light)" in text) == (verdict == "holds") for verdict, text in checks)


def create_record(detected_group, is_accurate):
    """Return a record in which feature detectors detect one group, and the projection both."""
    benchmarks = [*gorilla.INKS, "real chart", "recoloured chart", "square"]
    colours = [("lesion", "similar", 0), ("black", "dissimilar", 100)]
    rows = [(f"{name}, {colour}", name, *rest) for name in benchmarks for colour, *rest in colours]
    sets = pd.DataFrame(rows, columns=["set", "benchmark", "group", "to_region"])
    methods = [*GORILLA_FAMILIES["Feature"], "msp", "mahalanobis+projection"]
    levels = {"method": methods, "set": ["clean", *sets["set"]], "id": list("abcdefghij")}
    scores = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    is_ood, is_projected = scores["set"] != "clean", scores.method == methods[-1]
    is_detected = scores["set"].isin(sets["set"][sets.group == detected_group])
    is_detected = (is_detected & (scores.method != "msp")) | (is_ood & is_projected)
    scores = scores.assign(role=np.where(is_ood, "ood", "id"), score=-1.0 * is_detected)
    labels = np.arange(10) % 2
    predictions = pd.DataFrame(
        {"unit": levels["id"], "label": labels, "predicted": labels if is_accurate else 1 - labels}
    )
    rho = create_replicates(0.5 if detected_group == "similar" else -0.5)
    samples = {"resampled": rho, "permuted": np.zeros(99)}
    arrays = {f"{name}/stem/{kind}": samples[kind] for name in benchmarks for kind in samples}
    info = {"parameters": {"curves": "mahalanobis"}, "results": {"layer": "stem"}}
    tables = {"scores": scores, "sets": sets, "predictions": predictions}
    return runs.Record(Path(), info, tables, {"correlations": arrays})


@pytest.mark.parametrize(
    ("group", "verdict"), [("similar", "holds"), ("dissimilar", "does not hold")]
)
def test_every_check_follows_the_sign_of_a_synthetic_effect(group, verdict):
    records = {
        setting: [create_record(group, (setting == "heavy") != (group == "similar"))] * 2
        for setting in (gorilla.MAIN, "light", "heavy", "heart", "dark-heart")
    }
    claims = gorilla.Findings(records).evaluate_claims()
    expected = [[verdict] * count for count in (3, 1, 1, 1, 4, 4, 2, 2, 1, 2)]
    expected[3], expected[7] = ["not run"], ["undecided"] * 2  # MVTec AD, and jitter
    if group == "dissimilar":  # its AUROC is 1 already, so the projection cannot raise it
        expected[9][0] = "undecided"
    assert [[outcome for outcome, _ in claim.checks] for claim in claims] == expected
    assert {claim.verdict for claim in claims} == {"not tested"}
