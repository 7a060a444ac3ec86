import pandas as pd
import pytest

from oodlib import runs
from oodlib.book.findings import beyond
from oodlib.book.findings.beyond import PROBE, PROJECTION


@pytest.mark.parametrize(
    ("fprs", "expected"),
    [
        ([0.25, 0.125, 0.375], "met"),  # The paired ratio is exactly 0.5 in every replicate.
        ([0.25, 0.2, 0.2], "met, within noise"),
        ([0.26, 0.1, 0.1], "missed"),
    ],
)
def test_fpr_target_depends_on_paired_ratio(fprs, expected):
    replicates = pd.DataFrame([[0.5, 0.25, 0.75], fprs], ["baseline", "fused"])
    ratios = beyond.estimate_ratios(replicates, "baseline")
    assert beyond.classify_ratio(ratios.loc["fused"]) == expected


@pytest.mark.parametrize(
    ("gap", "auroc", "expected"),
    [(0.019, 0.8, "met"), (0.02, 0.9, "missed"), (-0.03, 0.9, "missed"), (0.0, 0.79, "missed")],
)
def test_colour_target_requires_small_gap_and_no_loss(gap, auroc, expected):
    groups = {
        "gap": pd.DataFrame([[gap] * 3, [0.1] * 3], [PROBE, PROJECTION]),
        "similar": pd.DataFrame([[auroc] * 3, [0.8] * 3], [PROBE, PROJECTION]),
    }
    assert beyond.classify_colour_gaps(beyond.estimate_colour_gaps(groups)) == expected


def test_subset_fprs_are_averaged_over_folds():
    roles, ids, folds = ["id", "ood"] * 2, list("abcd"), [0, 0, 1, 1]
    scores = pd.concat(
        runs.score_rows(method, "training", roles, ids, values).assign(fold=folds)
        for method, values in {"x": [3, 0, 0, 1], "y": [0, 1, 3, 0]}.items()
    )
    assert beyond.compute_subset_fprs(scores).to_dict() == {"x": 0.5, "y": 0.5, "x + y": 0}


def test_each_head_is_compared_with_its_zero_weight_control():
    values = {"A, weight 0": 1, "A, weight 0.1": 3, "B, weight 0": 10, "B, weight 1": 9}
    differences = beyond.subtract_controls(pd.Series(values).to_frame())
    assert differences[0].to_dict() == {"A, weight 0.1": 2, "B, weight 1": -1}
