import numpy as np
import pandas as pd
import pytest

from oodlib import runs
from oodlib.book.findings.detectors import Findings, format_claim

# The mean OOD score on the near and the far set. ID scores have mean 0, so lower is better.
OOD_MEANS = {"msp": (-1, -1), "energy": (-3, -3), "gen": (1, 1), "mahalanobis": (-1, -1)}
OOD_MEANS |= {"rmds": (-2, 9), "knn": (-1, -1), "oodd": (-9, -9)}


@pytest.fixture(scope="module")
def findings():
    noise, rows = np.random.default_rng(0).normal(size=60), []
    for method, (near, far) in OOD_MEANS.items():
        for name, role, mean in (("test", "id", 0), ("near", "ood", near), ("far", "ood", far)):
            ids = [f"{name}/{index}" for index in range(len(noise))]
            rows.append(runs.score_rows(method, name, role, ids, noise + mean))
    records = {}
    for backbone, seen in (("resnet", []), ("vit", ["near"])):
        info = {"results": {"near": ["near"], "seen_in_pretraining": seen}}
        records[backbone] = runs.Record(None, info, {"scores": pd.concat(rows)})
    return Findings(records)


@pytest.mark.parametrize(
    ("method", "expected"), [("energy", "holds"), ("gen", "does not hold"), ("knn", "undecided")]
)
def test_verdict_follows_paired_gain(findings, method, expected):
    assert findings.evaluate_claim(method, "resnet")[0] == expected


def test_near_ood_claim_ignores_far_sets(findings):
    assert findings.evaluate_claim("rmds", "resnet")[0] == "holds"
    assert format_claim("rmds") == "RMDS beats Mahalanobis on near OOD"


def test_claim_is_untested_for_missing_method_or_pretraining_set(findings):
    assert findings.evaluate_claim("odin", "resnet") is None
    assert findings.evaluate_claim("rmds", "vit") is None


def test_ranking_excludes_oodd_and_pretraining_sets(findings):
    ranking = findings.rank_methods("vit")
    assert ranking.index[0] == "energy" and ranking.value["rmds"] == 0
