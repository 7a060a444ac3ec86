"""The post-hoc detectors' rankings and claims, and the rule that gives their verdicts."""

from collections.abc import Mapping
from functools import cache

import pandas as pd

from oodlib import evaluation
from oodlib.book.findings.claims import Check, classify_gain
from oodlib.reporting import format_estimate, get_display_name
from oodlib.runs import Record

# Each method, and the baseline that its paper claims to improve on.
CLAIMS = {
    "energy": "msp", "gen": "msp", "odin": "msp", "react": "energy", "ash": "energy",
    "scale": "energy", "vim": "energy", "knn": "mahalanobis", "nnguide": "knn", "oodd": "knn",
    "rmds": "mahalanobis", "mahalanobis++": "mahalanobis",
}  # fmt: skip
NEAR_OOD_CLAIMS = {"rmds"}


def format_claim(method: str) -> str:
    """Return the text of the claim about ``method``, a key of ``CLAIMS``."""
    scope = " on near OOD" if method in NEAR_OOD_CLAIMS else ""
    return f"{get_display_name(method)} beats {get_display_name(CLAIMS[method])}{scope}"


class Findings:
    """The statistics of the ``detectors`` records, and the verdicts on the claims.

    Args:
        records: A record for each backbone, all on the same OOD sets.

    Attributes:
        ood_sets: The names of all OOD sets; ``near_sets`` and ``far_sets`` partition them.
        unseen_sets: For each backbone, the OOD sets whose classes it was not pretrained on.
    """

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records, first = records, next(iter(records.values()))
        self.ood_sets: list[str] = list(first.scores.query("role == 'ood'").dataset.unique())
        self.near_sets: list[str] = first.info["results"]["near"]
        self.far_sets = [name for name in self.ood_sets if name not in self.near_sets]
        self.unseen_sets = {
            name: [s for s in self.ood_sets if s not in r.info["results"]["seen_in_pretraining"]]
            for name, r in records.items()
        }
        self._get_replicates = cache(
            lambda backbone, metric: evaluation.bootstrap_metric(records[backbone].scores, metric)
        )

    def bootstrap_methods(
        self, backbone: str, metric: str = "auroc", datasets: list[str] | None = None
    ) -> pd.DataFrame:
        """Return each method's replicates of the mean over ``datasets`` (default: unseen sets)."""
        replicates = self._get_replicates(backbone, metric)
        return evaluation.average_datasets(replicates, datasets or self.unseen_sets[backbone])

    def rank_methods(
        self, backbone: str, metric: str = "auroc", datasets: list[str] | None = None
    ) -> pd.DataFrame:
        """Return the ranked estimates, without OODD, which adapts to the test images."""
        replicates = self.bootstrap_methods(backbone, metric, datasets)
        return evaluation.summarise_replicates(replicates.drop("oodd"), metric)

    def evaluate_claim(self, method: str, backbone: str) -> Check | None:
        """Return the verdict on the paired gain in mean AUROC that ``method`` claims.

        It is None if the method was not run, or the backbone was pretrained on one of the sets.
        """
        datasets = self.near_sets if method in NEAR_OOD_CLAIMS else self.unseen_sets[backbone]
        replicates = self.bootstrap_methods(backbone, datasets=datasets)
        if method not in replicates.index or not set(datasets) <= set(self.unseen_sets[backbone]):
            return None
        differences = replicates.loc[[method]] - replicates.loc[CLAIMS[method]]
        gain = evaluation.summarise_replicates(differences).iloc[0]
        return classify_gain(gain), format_estimate(gain, signed=True)
