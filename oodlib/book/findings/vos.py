"""VOS's claims, the rules that give them verdicts, and the statistics that those rest on."""

from collections.abc import Mapping, Sequence

import pandas as pd

from oodlib import evaluation
from oodlib.book.findings.claims import (
    BOOK,
    NOT_RUN,
    THIRD_PARTY,
    Check,
    Claim,
    Precondition,
    check_gain,
)
from oodlib.evaluation.bootstrap import REPLICATE_COUNT
from oodlib.reporting import get_display_name
from oodlib.runs import Record

FPR, AUROC, FALSE_POSITIVES, ACCURACY = "fpr95_id", "auroc", "false_positives", "accuracy"
METRIC_NAMES = {FPR: "FPR95", AUROC: "AUROC"}
BASELINES = ["msp", "odin", "mahalanobis", "energy", "gram", "godin", "gan"]
ABLATIONS = ["mixup", "noise", "negatives-random", "negatives-all", "negatives-background"]
CONTROLS = ["energy", "vos-one"]
NON_INFERIORITY_MARGIN = 0.01
# For a single-seed setting, the multi-seed setting that supplies the between-seed variance.
_VARIANCE_SOURCES = {"cifar10": "cifar10-small"}


def summarise_seeds(
    by_seed: Sequence[pd.DataFrame], methods: Sequence[str], metric: str | None = None
) -> pd.DataFrame:
    """Return each method's mean over seeds, with a confidence interval over images and seeds."""
    selected = [replicates.loc[list(methods)] for replicates in by_seed]
    combined = evaluation.combine_seeds(selected) if len(selected) > 1 else selected[0]
    table = evaluation.summarise_replicates(combined, metric)
    return table.assign(low=table.low.clip(0), high=table.high.clip(upper=1 if metric else None))


class Findings:
    """The statistics of VOS's runs.

    Args:
        records: Each setting's records, one for each seed. Settings whose names start with
            ``cifar`` are classifiers, and the others are detectors.
    """

    def __init__(self, records: Mapping[str, Sequence[Record]]) -> None:
        self.records = records
        self._cache: dict[tuple[str, str, str], list[pd.DataFrame]] = {}

    def get_reports(self, setting: str) -> list[pd.DataFrame]:
        """Return each seed's recorded results, with a row for each variant."""
        return [pd.DataFrame(r.info["results"]["variants"]).T for r in self.records[setting]]

    def average_result(self, setting: str, key: str) -> pd.DataFrame:
        """Return each variant's recorded result ``key``, averaged over its seeds."""
        values = pd.concat(self.get_reports(setting))[key].astype(float)
        return values.groupby(level=0, sort=False).mean().to_frame("value")

    def bootstrap_datasets(
        self, setting: str, metric: str, threshold: str = "threshold"
    ) -> list[pd.DataFrame]:
        """Return each seed's replicates by method and OOD set, at the recorded ``threshold``."""
        if (key := (setting, metric, threshold)) not in self._cache:
            seeds = zip(self.records[setting], self.get_reports(setting), strict=True)
            self._cache[key] = [
                evaluation.bootstrap_metric(record.scores, metric)
                if setting.startswith("cifar")
                else _bootstrap_boxes(record, metric, dict(report[threshold]))
                for record, report in seeds
            ]
        return self._cache[key]

    def bootstrap_means(
        self, setting: str, metric: str, threshold: str = "threshold", datasets: Sequence[str] = ()
    ) -> list[pd.DataFrame]:
        """Return each seed's replicates by method, averaged over ``datasets`` (by default, all)."""
        if metric == ACCURACY:
            return [evaluation.bootstrap_accuracy(r.scores) for r in self.records[setting]]
        return [
            evaluation.average_datasets(replicates, datasets or replicates.index.unique("dataset"))
            for replicates in self.bootstrap_datasets(setting, metric, threshold)
        ]

    def estimate_gains(
        self, setting: str, metric: str, baselines: Sequence[str], method: str = "vos"
    ) -> pd.DataFrame:
        """Return the gain of ``method`` over each baseline, paired by image and by seed.

        A gain from a single seed takes the between-seed variance of VOS's gain over Energy, in this
        setting or its variance source. If neither has several seeds, it covers the images alone.
        """
        source = setting if len(self.records[setting]) > 1 else _VARIANCE_SOURCES.get(setting)
        rows = {}
        for baseline in baselines:
            gains = self._bootstrap_gains(setting, metric, method, baseline)
            if source is not None:
                proxy = () if gains[1:] else self._bootstrap_gains(source, metric, "vos", "energy")
                gains = [evaluation.combine_seeds(gains, proxy)]
            rows[baseline] = evaluation.summarise_replicates(gains[0]).iloc[0]
        return pd.DataFrame(rows).T

    def estimate_map_change(self, setting: str) -> pd.DataFrame:
        """Return the change in mAP due to VOS, with a confidence interval over seeds alone."""
        changes = [r["map"]["vos"] - r["map"]["plain"] for r in self.get_reports(setting)]
        zeros = pd.DataFrame(0.0, ["VOS over Energy"], range(1 + REPLICATE_COUNT))
        return evaluation.summarise_replicates(
            evaluation.combine_seeds([zeros + c for c in changes])
        )

    def check_gains(
        self, setting: str, metrics: Sequence[str], baselines: Sequence[str], prefix: str = ""
    ) -> list[Check]:
        """Return a check that VOS is better for each metric and baseline."""
        checks = []
        for metric in metrics:
            for name, gain in self.estimate_gains(setting, metric, baselines).iterrows():
                text = f"{prefix}{METRIC_NAMES[metric]}, ahead of {get_display_name(str(name))} by"
                checks.append(check_gain(text, gain))
        return checks

    def measure_preconditions(self) -> dict[str, list[Precondition]]:
        """Return the preconditions of ``voc``, ``bdd`` and ``cifar10``: the published schedules."""
        voc, bdd, cifar = (self.records[name][0].info for name in ("voc", "bdd", "cifar10"))
        steps, start = voc["parameters"]["iterations"], voc["parameters"]["start"]
        return {
            "voc": [
                Precondition("VOC: training images", voc["results"]["images"]["train"], 16_551),
                Precondition("VOC: training steps", steps, 18_000),
                Precondition("VOC: steps with virtual outliers", steps - start, 6_000),
                Precondition("VOC: seeds", len(self.records["voc"]), 5),
            ],
            "bdd": [
                Precondition("BDD100K: training steps", bdd["parameters"]["iterations"], 90_000)
            ],
            "cifar10": [
                Precondition("CIFAR-10: epochs", cifar["parameters"]["epochs"], 100),
                Precondition("CIFAR-10: seeds", len(self.records["cifar10"]), 3),
            ],
        }

    def evaluate_claims(self, published: pd.DataFrame) -> list[Claim]:
        """Return the claims, whose text quotes the ``published`` gains."""
        gains = published[published.table == "poster_gains"]

        def get_published_gain(method: str, benchmark: str) -> float:
            rows = gains[gains.benchmark == benchmark]
            return rows.value[rows.method.str.contains(method)].item()

        best = get_published_gain("best", "unspecified")
        voc, bdd = (get_published_gain("GAN", name) for name in ("PASCAL-VOC", "BDD-100k"))
        map_change = self.estimate_map_change("voc").iloc[0]
        accuracy_change = self.estimate_gains("cifar10", ACCURACY, ["energy"]).iloc[0]
        margin, preconditions = NON_INFERIORITY_MARGIN, self.measure_preconditions()
        return [
            Claim(
                f"VOS has a lower FPR95 than the earlier methods, by up to {best} points",
                THIRD_PARTY,
                [*self.check_gains("voc", [FPR], BASELINES), (NOT_RUN, "Against CSI: never run")],
                preconditions["voc"],
            ),
            Claim(
                f"It beats GAN-synthesis, by {voc} points on VOC and {bdd} on BDD",
                THIRD_PARTY,
                self.check_gains("voc", [FPR], ["gan", "gan-energy"], "VOC, ")
                + self.check_gains("bdd", [FPR], ["gan"], "BDD, "),
                preconditions["voc"] + preconditions["bdd"],
            ),
            Claim(
                "It improves OOD detection in classifiers too",
                THIRD_PARTY,
                self.check_gains("cifar10", [FPR, AUROC], ["energy"], "CIFAR-10, "),
                preconditions["cifar10"],
            ),
            Claim(
                f"It preserves mAP and accuracy (we take: to within {100 * margin:g} point)",
                THIRD_PARTY,
                [
                    check_gain("VOC, change in mAP", map_change, margin),
                    check_gain("CIFAR-10, change in accuracy", accuracy_change, margin),
                ],
            ),
            Claim(
                "Gaussian outliers beat mixup, noise and negative proposals",
                THIRD_PARTY,
                self.check_gains("voc", [FPR], ABLATIONS),
                preconditions["voc"],
            ),
            Claim(
                "VOS beats Energy, and ordinary draws, by more than the seeds differ",
                BOOK,
                self.check_gains("voc", [FPR, AUROC], CONTROLS),
                preconditions["voc"],
            ),
        ]

    def _bootstrap_gains(
        self, setting: str, metric: str, method: str, baseline: str
    ) -> list[pd.DataFrame]:
        """Return the replicates of the gain in each seed that has both methods."""
        sign = -1 if metric == FPR else 1
        return [
            pd.DataFrame({"gain": sign * (replicates.loc[method] - replicates.loc[baseline])}).T
            for replicates in self.bootstrap_means(setting, metric)
            if {method, baseline} <= set(replicates.index)
        ]


def _bootstrap_boxes(record: Record, metric: str, thresholds: Mapping[str, float]) -> pd.DataFrame:
    """Return a detector's replicates on the boxes that reach their variant's threshold."""
    all_boxes, images = pd.concat([record.scores, record.tables["unsure"]]), record.tables["images"]
    boxes = evaluation.filter_by_confidence(all_boxes, thresholds)
    if metric != FALSE_POSITIVES:
        return evaluation.bootstrap_box_metric(boxes, images, metric)
    counts = evaluation.bootstrap_box_counts(evaluation.select_accepted(boxes), images)
    return counts.drop(images.dataset[images.role == "id"].iloc[0], level=1)
