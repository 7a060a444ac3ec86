"""VOS's verdict rules, on synthetic replicates and records."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oodlib import runs
from oodlib.book.findings import vos
from oodlib.book.findings.claims import check_gain
from oodlib.evaluation.bootstrap import REPLICATE_COUNT

SEED_COUNTS = {"voc": 3, "bdd": 1, "cifar10": 1, "cifar10-small": 3}
BASELINES = [*vos.BASELINES, *vos.ABLATIONS, "gan-energy", "vos-one"]


def make_replicates(values):
    return pd.DataFrame({name: [v] * (1 + REPLICATE_COUNT) for name, v in values.items()}).T


def make_record(variants, **tables):
    parameters = {"iterations": 90_000, "start": 84_000, "epochs": 100}
    results = {"variants": variants, "images": {"train": 16_551}}
    return runs.Record(Path(), {"parameters": parameters, "results": results}, tables)


class SyntheticFindings(vos.Findings):
    """VOS gains ``gains[seed]`` on every metric, with no variance over images."""

    def __init__(self, gains):
        self.gains = gains
        records = [make_record({"vos": {"map": 0.5 + g}, "plain": {"map": 0.5}}) for g in gains]
        super().__init__({setting: records[:count] for setting, count in SEED_COUNTS.items()})

    def bootstrap_means(self, setting, metric):
        sign = -1 if metric == vos.FPR else 1
        return [
            make_replicates(dict.fromkeys(BASELINES, 0.5) | {"vos": 0.5 + sign * gain})
            for gain in self.gains[: len(self.records[setting])]
        ]


@pytest.mark.parametrize(
    ("low", "high", "margin", "expected"),
    [
        (0.01, 0.03, 0, "holds"),
        (0.0, 0.03, 0, "undecided"),
        (-0.009, -0.001, 0, "does not hold"),
        (-0.009, -0.001, 0.01, "holds"),
        (-0.02, -0.001, 0.01, "undecided"),
        (-0.03, -0.02, 0.01, "does not hold"),
    ],
)
def test_check_gain_compares_interval_with_margin(low, high, margin, expected):
    gain = pd.Series({"value": (low + high) / 2, "low": low, "high": high})
    verdict, text = check_gain("gain", gain, margin)
    assert verdict == expected
    assert text == check_gain("gain", gain)[1]  # the margin does not shift the reported gain


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0.10, 0.11, 0.12], ["not tested", *["reproduced"] * 5]),  # CSI is missing
        ([0.0, -0.10, 0.10], ["not tested", *["inconclusive"] * 5]),
        ([-0.10, -0.11, -0.12], ["not reproduced"] * 6),
        ([-0.005] * 3, [*["not reproduced"] * 3, "reproduced", *["not reproduced"] * 2]),
    ],
)
def test_claim_verdicts_follow_gains(gains, expected):
    findings = SyntheticFindings(gains)
    findings.records |= dict.fromkeys(["voc", "cifar10"], findings.records["voc"] * 2)
    claims = findings.evaluate_claims(runs.published("vos"))
    assert [claim.verdict for claim in claims] == expected
    assert [len(claim.checks) for claim in claims] == [8, 3, 2, 2, 5, 4]


def test_loss_with_too_few_seeds_is_not_a_refutation():
    claims = SyntheticFindings([-0.005] * 3).evaluate_claims(runs.published("vos"))
    assert [claim.verdict for claim in claims].count("not tested") == 5


def test_single_seed_interval_uses_variance_source():
    findings = SyntheticFindings([0.10, 0.11, 0.12])
    gains = {name: findings.estimate_gains(name, vos.FPR, ["msp"]).iloc[0] for name in SEED_COUNTS}
    widths = {name: gain.high - gain.low for name, gain in gains.items()}
    assert (gains["voc"].value, gains["cifar10"].value) == pytest.approx((0.11, 0.10))
    assert widths["voc"] > 0 == widths["bdd"]
    assert widths["cifar10"] == pytest.approx(np.sqrt(3) * widths["voc"])


def test_summarise_seeds_clips_intervals():
    by_seed = [make_replicates({"vos": value}) for value in (0.1, 0.9)]
    summary = vos.summarise_seeds(by_seed, ["vos"], vos.AUROC).loc["vos"]
    assert (summary.value, summary.low, summary.high) == (0.5, 0, 1)
    assert vos.summarise_seeds(by_seed, ["vos"]).high["vos"] > 1  # counts have no upper bound


def test_box_statistics_use_selected_threshold():
    boxes = pd.DataFrame(
        [
            ("voc", "id", "a", 0.9, 1.0),
            ("coco", "ood", "b", 0.9, 0.0),
            ("coco", "ood", "c", 0.3, 2.0),
        ],
        columns=["dataset", "role", "id", "confidence", "score"],
    ).assign(method="vos", variant="vos")
    variants = {"vos": {"threshold": 0.5, "test_threshold": 0.2}}
    record = make_record(variants, scores=boxes[:2], unsure=boxes[2:], images=boxes)
    findings = vos.Findings({"voc": [record]})
    for metric in (vos.FPR, vos.FALSE_POSITIVES):
        for threshold, expected in (("threshold", 0), ("test_threshold", 0.5)):
            (replicates,) = findings.bootstrap_means("voc", metric, threshold)
            assert replicates.loc["vos", 0] == expected
