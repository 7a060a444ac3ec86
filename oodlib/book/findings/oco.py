"""OCO's claims, the statistics that they rest on, and the rules that give their verdicts.

A *setting* is one configuration of the experiment, with a record for each seed. A *gain* is an
estimate (``value``, ``low``, ``high``) of a difference that a claim says is positive.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd

from oodlib import evaluation
from oodlib.book.findings.claims import (
    BOOK,
    PAPER,
    Check,
    Claim,
    Precondition,
    check_gain,
    classify_gain,
    combine_outcomes,
)
from oodlib.reporting import format_estimate, get_display_name
from oodlib.runs import Record

AUROC, FPR95, ACCURACY = "auroc", "fpr95_ood", "accuracy"
STANDARD, FULL_SPECTRUM = "standard", "full-spectrum"
DINOV2, DINO, TWENTY_CLASSES = "DINOv2", "DINO", "DINOv2, 20 classes"
BACKBONES, MAIN_SETTINGS = (DINOV2, DINO), (DINOV2, DINO, TWENTY_CLASSES)
SMOOTHED = {f"{backbone}, smoothed": backbone for backbone in BACKBONES}
SLOT_SETTINGS = {count: DINOV2 if count == 6 else f"{count} slots" for count in (2, 4, 6, 8, 10)}
OTHER_SLOT_COUNTS = [name for name in SLOT_SETTINGS.values() if name != DINOV2]
ABLATIONS = ["No reconstruction", "No pretraining"]
# Each setting's records are named STEM-seed-N.
RECORD_STEMS = {DINOV2: "dinov2", DINO: "dino", TWENTY_CLASSES: "dinov2-20-classes"}
RECORD_STEMS |= {name: f"{backbone.lower()}-smoothed" for name, backbone in SMOOTHED.items()}
RECORD_STEMS |= {n: f"dinov2-{n.lower().replace(' ', '-')}" for n in OTHER_SLOT_COUNTS + ABLATIONS}

ID_SETS = ["imagenet"]
# Each OOD set, and the published one that it samples or substitutes for.
OOD_SETS = {
    "imagenet21k": "SSB-hard",
    "imagenet_other_classes": "NINCO",
    "inat_plants": "iNaturalist",
    "dtd": "Texture",
    "openimages_not_voc": "OpenImage-O",
}
BASELINES = ["energy", "maxlogit", "she", "nnguide", "scale", "neco", "fdbd", "corp", "oodd"]
EXTRA_BASELINES = ["mahalanobis++", "rmds++"]  # absent from the published tables
METHODS = ["oco", *BASELINES, *EXTRA_BASELINES]
SCENARIOS = ["single", "typical", "atypical"]  # not imported from oodlib.oco, which needs torch
SLOT_COUNT_MARGIN = 0.01


def bootstrap_record(record: Record, metric: str, benchmark: str = STANDARD) -> pd.DataFrame:
    """Return a record's replicates by method and OOD set, or by method for ``ACCURACY``."""
    scores = record.scores
    if metric == ACCURACY:
        return evaluation.bootstrap_accuracy(scores[scores.method != "oodd"])
    if (metric, benchmark) != (AUROC, STANDARD):  # the controls are reported only for this pair
        scores = scores[scores.method.isin(METHODS)]
    if benchmark == STANDARD:
        return evaluation.bootstrap_metric(scores, metric)
    pooled = pd.concat([scores[scores.method != "oodd"], record.tables.get("streams")])
    return evaluation.bootstrap_full_spectrum(pooled, metric)


def bootstrap_column(rows: pd.DataFrame, column: str, datasets: Iterable[str]) -> pd.DataFrame:
    """Return one row of replicates: the mean of ``column`` per set, averaged over ``datasets``."""
    by_dataset = (rows[rows.dataset == name].set_index("id")[[column]].T for name in datasets)
    return pd.concat(map(evaluation.bootstrap_mean, by_dataset)).mean().to_frame().T


def summarise_seeds(by_seed: Sequence[pd.DataFrame], metric: str | None = None) -> pd.DataFrame:
    """Return the mean over seeds, with an interval over images and seeds, clipped to [0, 1]."""
    summary = evaluation.summarise_replicates(evaluation.combine_seeds(by_seed), metric)
    return summary.assign(low=summary.low.clip(0), high=summary.high.clip(upper=1))


def compute_gains(
    by_seed: Sequence[pd.DataFrame], baselines: list[str], metric: str = AUROC
) -> pd.DataFrame:
    """Return OCO's gain over each baseline, paired by image and by seed."""
    sign = -1 if metric == FPR95 else 1
    differences = [sign * (rows.loc["oco"] - rows.loc[baselines]) for rows in by_seed]
    return evaluation.summarise_replicates(evaluation.combine_seeds(differences))


def evaluate_baselines(label: str, gains: pd.DataFrame) -> Check:
    """Return the check that OCO beats every baseline in ``gains``, quoting the smallest gain."""
    best = gains.iloc[gains.value.argmin()]
    _, text = check_gain(f"{label}, over the best ({get_display_name(best.name)})", best)
    return combine_outcomes(classify_gain(gain) for _, gain in gains.iterrows()), text


class Findings:
    """The statistics of the ``oco`` records, and the verdicts on the claims.

    The ``bootstrap_`` methods return a DataFrame of replicates for each seed.

    Args:
        records: For each setting in ``RECORD_STEMS``, a record per seed. The baselines do not
            depend on the seed, so only the first record of each main setting has them.
    """

    def __init__(self, records: Mapping[str, Sequence[Record]]) -> None:
        self.records = records
        self._get_replicates = cache(self._bootstrap_sets)

    def _bootstrap_sets(self, setting: str, metric: str, benchmark: str) -> list[pd.DataFrame]:
        by_seed = [bootstrap_record(record, metric, benchmark) for record in self.records[setting]]
        source = SMOOTHED.get(setting)
        baselines = (self._get_replicates(source, metric, benchmark) if source else by_seed)[0]
        return [replicates.combine_first(baselines) for replicates in by_seed]

    def bootstrap_methods(
        self,
        setting: str,
        metric: str = AUROC,
        benchmark: str = STANDARD,
        datasets: Collection[str] = OOD_SETS,
    ) -> list[pd.DataFrame]:
        """Return each method's replicates: ID accuracy, or a metric's mean over ``datasets``."""
        by_seed = self._get_replicates(setting, metric, benchmark)
        if metric == ACCURACY:
            return by_seed
        return [evaluation.average_datasets(replicates, datasets) for replicates in by_seed]

    def bootstrap_settings(self, settings: list[str], metric: str = AUROC) -> list[pd.DataFrame]:
        """Return OCO's replicates in each of ``settings``, and in ``DINOV2`` as the row ``oco``."""
        names = ["oco", *settings]
        by_setting = [self.bootstrap_methods(setting, metric) for setting in (DINOV2, *settings)]
        return [
            pd.DataFrame([replicates.loc["oco"] for replicates in same_seed], names)
            for same_seed in zip(*by_setting, strict=True)
        ]

    def bootstrap_contexts(self, setting: str) -> list[pd.DataFrame]:
        """Return each method's AUROC replicates for matching against mismatched contexts."""
        tables = (record.tables["contexts"] for record in self.records[setting])
        by_seed = [evaluation.bootstrap_metric(table).droplevel("dataset") for table in tables]
        return [replicates.combine_first(by_seed[0]) for replicates in by_seed]

    def rank_methods(
        self, setting: str, metric: str, benchmark: str, datasets: Collection[str] = OOD_SETS
    ) -> pd.DataFrame:
        """Return the ranked estimates of ``METHODS``."""
        by_seed = self.bootstrap_methods(setting, metric, benchmark, datasets)
        return summarise_seeds([replicates.loc[METHODS] for replicates in by_seed], metric)

    def rank_slot_detectors(self, setting: str) -> pd.DataFrame:
        """Return the first seed's ranked AUROC of OCO and of the baselines on its pooled slots."""
        record = self.records[setting][0]
        scores = pd.concat([record.tables["on_slots"], record.scores.query("method == 'oco'")])
        replicates = evaluation.average_datasets(evaluation.bootstrap_metric(scores), OOD_SETS)
        return evaluation.summarise_replicates(replicates, AUROC)

    def compute_fractions(self, setting: str, datasets: list[str] = ID_SETS) -> "pd.Series[float]":
        """Return the fraction of images in each scenario, over all seeds and ``datasets``."""
        rows = pd.concat(record.tables["scenarios"] for record in self.records[setting])
        fractions = pd.crosstab(rows.dataset, rows.scenario, normalize="index")
        return fractions.reindex(columns=SCENARIOS, fill_value=0).loc[datasets].mean()

    def compute_accuracy_gain(self, setting: str) -> "pd.Series[float]":
        """Return OCO's ID accuracy minus the linear probe's."""
        return compute_gains(self.bootstrap_methods(setting, ACCURACY), ["msp"]).iloc[0]

    def measure_preconditions(self, setting: str) -> list[Precondition]:
        """Return the preconditions that the task is unsaturated and that the slots are trained."""
        best_auroc = self.bootstrap_methods(setting)[0].loc[BASELINES, 0].max()
        accuracies = [record.info["results"]["id_accuracy"] for record in self.records[setting]]
        deficit = accuracies[0]["mean patch"] - np.mean([by_name["oco"] for by_name in accuracies])
        return [
            Precondition(f"{setting}: best baseline's mean AUROC", 100 * best_auroc, 95, "under"),
            Precondition(f"{setting}: accuracy minus the mean-patch probe's", -100 * deficit, -3),
        ]

    def measure_pretraining(self) -> Precondition:
        """Return the precondition that pretraining does not lower the validation accuracy."""
        pretrained, scratch = (
            [record.info["results"].get("validation_accuracy") for record in self.records[setting]]
            for setting in (DINOV2, "No pretraining")
        )
        is_recorded = None not in pretrained + scratch
        gain = 100 * float(np.mean(pretrained) - np.mean(scratch)) if is_recorded else None
        return Precondition("Validation accuracy gained by pretraining", gain, 0)

    def evaluate_claims(self) -> list[Claim]:
        """Return the claims. Those about the co-occurrence table use the few-class setting."""
        dinov2, dino, few_classes = map(self.measure_preconditions, MAIN_SETTINGS)
        pretraining = self.measure_pretraining()
        class_count = min(self.records[b][0].info["results"]["sizes"]["classes"] for b in BACKBONES)
        dinov2 += [pretraining, Precondition("DINOv2 and DINO: ID classes", class_count, 1000)]
        both = dinov2 + dino
        typical = 100 * self.compute_fractions(TWENTY_CLASSES)["typical"]
        support = Precondition(f"{TWENTY_CLASSES}: typical ID images (%)", typical, 25)
        table = [*few_classes, support, pretraining]
        margin = f"{100 * SLOT_COUNT_MARGIN:g}"
        return [
            Claim(
                "OCO has a higher mean AUROC than the nine published baselines",
                PAPER,
                self._compare_baselines(BASELINES, AUROC),
                both,
            ),
            Claim(
                "It has a lower mean FPR95 (OOD positive) than they",
                PAPER,
                self._compare_baselines(BASELINES, FPR95),
                both,
            ),
            Claim(
                "It leads them in both on the full-spectrum benchmark",
                PAPER,
                self._compare_baselines(BASELINES, AUROC, FULL_SPECTRUM)
                + self._compare_baselines(BASELINES, FPR95, FULL_SPECTRUM),
                both,
            ),
            Claim(
                "The slots' prediction is less confident on OOD images than a whole-image head's",
                PAPER,
                [self._compare_confidence(backbone) for backbone in BACKBONES],
                both,
            ),
            Claim(
                "Scoring by scenario beats each formula used everywhere",
                PAPER,
                self._compare_controls([f"oco-{scenario}" for scenario in SCENARIOS]),
                table,
            ),
            Claim(
                "OOD images are atypical more often than ID images",
                PAPER,
                [self._compare_atypical_fraction(TWENTY_CLASSES)],
                table,
            ),
            Claim(
                "A mismatched context lowers OCO's score more than a whole-image score",
                PAPER,
                [
                    self._evaluate_baselines(
                        b, self.bootstrap_contexts(b), ["energy", "msp"], AUROC
                    )
                    for b in BACKBONES
                ],
                both,
            ),
            Claim(
                "The real co-occurrence table beats an empty one and a class-permuted one",
                BOOK,
                self._compare_controls(["oco-empty", "oco-permuted"]),
                table,
            ),
            Claim(
                "OCO beats Mahalanobis++ and RMDS++ on the same backbone",
                BOOK,
                self._compare_baselines(EXTRA_BASELINES, AUROC),
                both,
            ),
            Claim(
                f"Six slots are as good as other counts (we take: to within {margin} point)",
                BOOK,
                self._compare_settings(OTHER_SLOT_COUNTS, SLOT_COUNT_MARGIN),
                dinov2,
            ),
            Claim(
                "Removing reconstruction or pretraining lowers AUROC",
                BOOK,
                self._compare_settings(ABLATIONS),
                dinov2,
            ),
        ]

    def _evaluate_baselines(
        self, setting: str, by_seed: Sequence[pd.DataFrame], baselines: list[str], metric: str
    ) -> Check:
        gains = compute_gains(by_seed, baselines, metric)
        return evaluate_baselines(f"{setting}, {get_display_name(metric)}", gains)

    def _compare_baselines(
        self, names: list[str], metric: str, benchmark: str = STANDARD
    ) -> list[Check]:
        return [
            self._evaluate_baselines(b, self.bootstrap_methods(b, metric, benchmark), names, metric)
            for b in BACKBONES
        ]

    def _compare_controls(self, controls: list[str]) -> list[Check]:
        gains = compute_gains(self.bootstrap_methods(TWENTY_CLASSES), controls)
        return [
            check_gain(f"{TWENTY_CLASSES}, over the {get_display_name(name).lower()}", gain)
            for name, gain in gains.iterrows()
        ]

    def _compare_settings(self, settings: list[str], margin: float = 0) -> list[Check]:
        gains = compute_gains(self.bootstrap_settings(settings), settings)
        return [check_gain(f"Over {str(n).lower()}", g, margin) for n, g in gains.iterrows()]

    def _compare_confidence(self, setting: str) -> Check:
        records, gains = self.records[setting], []
        for datasets in (OOD_SETS, ID_SETS):
            probe = bootstrap_column(records[0].scores.query("method == 'msp'"), "score", datasets)
            tables = (record.tables["scenarios"] for record in records)
            by_seed = [probe - bootstrap_column(rows, "confidence", datasets) for rows in tables]
            gains.append(evaluation.summarise_replicates(evaluation.combine_seeds(by_seed)).iloc[0])
        label = f"{setting}, the probe's mean confidence over the slots'"
        verdict, text = check_gain(label, gains[0])
        return verdict, f"{text}. Not counted: on ID images, {format_estimate(gains[1], True)}"

    def _compare_atypical_fraction(self, setting: str) -> Check:
        by_seed = []
        for record in self.records[setting]:
            rows = record.tables["scenarios"].assign(atypical=lambda r: r.scenario == "atypical")
            on_ood, on_id = (bootstrap_column(rows, "atypical", s) for s in (OOD_SETS, ID_SETS))
            by_seed.append(on_ood - on_id)
        gain = evaluation.summarise_replicates(evaluation.combine_seeds(by_seed)).iloc[0]
        return check_gain(f"{setting}, OOD's share over ID's", gain)
