from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oodlib import runs
from oodlib.book.findings import locoop
from oodlib.book.findings.locoop import (
    ACCURACY,
    AUROC,
    FPR,
    IMAGENET_1K,
    LONG_RUN,
    ONE_SHOT,
    SIXTEEN_SHOT,
)

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"


def create_findings(gains):
    """Return findings with LoCoOp-MCM's gains by setting and seed. LoCoOp-GL gains double."""
    gains = {IMAGENET_1K: [0], ONE_SHOT: [0] * 3, LONG_RUN: [0], SIXTEEN_SHOT: [0] * 3} | gains

    def create_replicates(metric, gain):
        values = dict.fromkeys(locoop.ZERO_SHOT + locoop.COOP, 0.5)
        change = -gain if metric == FPR else gain
        values |= {"locoop-mcm": 0.5 + change, "locoop-gl": 0.5 + 2 * change}
        table = pd.DataFrame(np.outer(list(values.values()), np.ones(201)), list(values))
        by_set = pd.concat(dict.fromkeys(locoop.FAR_SETS, table), names=["dataset", "method"])
        return table if metric == ACCURACY else by_set.swaplevel()

    return locoop.Findings({
        (setting, metric): dict(enumerate(create_replicates(metric, g) for g in gains[setting]))
        for setting in gains
        for metric in (FPR, AUROC, ACCURACY)
    })  # fmt: skip


def create_patches(outside_count, both_count):
    counts = {"patches": 100, "selected": 20, "outside": outside_count, "both": both_count}
    return pd.DataFrame({"id": list("abcde"), "prompt": "LoCoOp"} | counts)


@pytest.mark.parametrize("metric", [FPR, AUROC])
@pytest.mark.parametrize(
    ("gains", "expected"),
    [([0.1, 0.11, 0.12], HOLDS), ([-0.1, -0.11, -0.12], FAILS), ([0.01, 0.1, 0.2], UNDECIDED)],
)
def test_gain_verdict_covers_seed_variance(metric, gains, expected):
    findings = create_findings({SIXTEEN_SHOT: gains})
    assert findings.check_gain(SIXTEEN_SHOT, "locoop-gl", "coop-gl", metric)[0] == expected


@pytest.mark.parametrize(("gains", "expected"), [([-0.1] * 3, HOLDS), ([0, 0.1, 0.2], UNDECIDED)])
def test_single_seed_uses_standard_deviation_of_one_shot_seeds(gains, expected):
    findings = create_findings({IMAGENET_1K: [0.1], ONE_SHOT: gains})
    verdict, text = findings.check_gain(IMAGENET_1K, "locoop-gl", "coop-gl")
    assert verdict == expected
    assert "Not counted: for this seed alone" in text


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([-0.009] * 3, HOLDS), ([-0.011] * 3, FAILS), ([-0.01, 0, 0.01], UNDECIDED)],
)
def test_accuracy_cost_is_compared_with_margin(gains, expected):
    findings = create_findings({SIXTEEN_SHOT: gains, LONG_RUN: [-0.3]})
    assert findings.check_accuracy_cost()[0] == expected


@pytest.mark.parametrize(
    ("outside_count", "both_count", "expected"),
    [(60, 16, [HOLDS, HOLDS]), (90, 16, [HOLDS, FAILS]), (30, 10, [UNDECIDED, HOLDS])],
)
def test_background_is_compared_with_half_and_chance(outside_count, both_count, expected):
    checks = locoop.check_background(create_patches(outside_count, both_count))
    assert [verdict for verdict, _ in checks] == expected


@pytest.mark.parametrize(
    ("class_count", "images", "seed_count", "untested"),
    [
        (1000, {"imagenet_val": 5000}, 3, [4, 6]),  # the fine-tuned baselines are missing
        (1000, {"imagenet_1k": 50_000}, 3, [4, 6]),
        (1000, {"imagenet_val": 5000}, 2, [2, 3, 4, 5, 6, 7, 9]),
        (1000, {"imagenet": 10_000}, 3, [1, 2, 3, 4, 5, 6, 7]),
        (100, {"imagenet_val": 5000}, 3, [1, 2, 3, 4, 5, 6, 7, 8]),
    ],
)
def test_claims_require_the_published_setting(class_count, images, seed_count, untested):
    findings = create_findings({IMAGENET_1K: [0] * 3})
    info = {"results": {"class_names": ["x"] * class_count, "images": images}}
    seeds = [runs.Record(Path(), info, {"patches": create_patches(60, 16)})] * seed_count
    claims = findings.evaluate_claims({IMAGENET_1K: seeds, SIXTEEN_SHOT: seeds})
    assert [n for n, claim in enumerate(claims, 1) if claim.verdict == "not tested"] == untested
