from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oodlib import runs
from oodlib.book.findings import claims, oco

GAIN, LOSS, TIE = (0.02, 0.01, 0.03), (-0.02, -0.03, -0.015), (0.0, -0.005, 0.005)


def create_gains(*estimates):
    return pd.DataFrame(estimates, ["energy", "msp"][: len(estimates)], ["value", "low", "high"])


@pytest.mark.parametrize(
    ("estimate", "margin", "expected"),
    [
        (GAIN, 0, "holds"),
        (TIE, 0, "undecided"),
        (TIE, 0.01, "holds"),
        (LOSS, 0.01, "does not hold"),
    ],
)
def test_margin_shifts_verdict_but_not_text(estimate, margin, expected):
    gain = create_gains(estimate).iloc[0]
    assert claims.check_gain("x", gain, margin) == (expected, claims.check_gain("x", gain)[1])


@pytest.mark.parametrize(
    ("estimate", "expected"), [(GAIN, "holds"), (TIE, "undecided"), (LOSS, "does not hold")]
)
def test_comparison_with_baselines_has_the_worst_outcome(estimate, expected):
    outcome, text = oco.evaluate_baselines("x", create_gains((0.1, 0.05, 0.2), estimate))
    assert outcome == expected and "over the best (MSP)" in text


def create_records(**results):
    return [runs.Record(Path(), {"results": results}, {})]


@pytest.mark.parametrize(
    ("auroc", "accuracy", "expected"),
    [(0.949, 0.77, [True, True]), (0.95, 0.9, [False, True]), (0.8, 0.769, [True, False])],
)
def test_preconditions_require_headroom_and_trained_slots(auroc, accuracy, expected):
    records = create_records(id_accuracy={"mean patch": 0.8, "oco": accuracy})
    findings = oco.Findings({oco.DINO: records})
    aurocs = dict.fromkeys(oco.BASELINES, 0.5) | {"she": auroc, "oco": 1.0, "rmds++": 1.0}
    findings.bootstrap_methods = lambda setting: [pd.Series(aurocs).to_frame()]
    assert [item.is_met for item in findings.measure_preconditions(oco.DINO)] == expected


@pytest.mark.parametrize(
    ("results", "expected"),
    [({"validation_accuracy": 0.7}, True), ({"validation_accuracy": 0.69}, False), ({}, False)],
)
def test_pretraining_must_not_lower_validation_accuracy(results, expected):
    scratch = create_records(validation_accuracy=0.7)
    findings = oco.Findings({oco.DINOV2: create_records(**results), "No pretraining": scratch})
    assert findings.measure_pretraining().is_met == expected


@pytest.mark.parametrize(("metric", "expected"), [(oco.AUROC, 0.1), (oco.FPR95, -0.1)])
def test_gains_are_paired_by_seed_and_signed_by_metric(metric, expected):
    by_seed = [pd.DataFrame([[x + 0.1] * 9, [x] * 9], ["oco", "msp"]) for x in (0.2, 0.5, 0.8)]
    np.testing.assert_allclose(oco.compute_gains(by_seed, ["msp"], metric), expected)


def test_column_bootstrap_weights_sets_equally_and_pairs_by_image_id():
    rows = pd.DataFrame({"dataset": [*"aaab"], "id": [*"wxyz"], "score": [0, 1, 2, 5]})
    replicates = oco.bootstrap_column(rows, "score", ["a", "b"])
    assert replicates.loc[0, 0] == 3 and replicates.loc[0].std() > 0
    np.testing.assert_allclose(oco.bootstrap_column(rows[::-1], "score", ["a", "b"]), replicates)
