"""LoCoOp's claims, the rules that give their verdicts, and the statistics behind them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

import pandas as pd

from oodlib import evaluation, runs
from oodlib.book.findings.claims import (
    NOT_RUN,
    PAPER,
    THIRD_PARTY,
    Check,
    Claim,
    Precondition,
    check_gain,
    classify_gain,
)
from oodlib.evaluation import combine_seeds, summarise_replicates
from oodlib.reporting import format_estimate, get_display_name

FPR, AUROC, ACCURACY = "fpr95_id", "auroc", "accuracy"
# The experimental settings. The first has one shot, and the others have 100 classes.
IMAGENET_1K, ONE_SHOT, LONG_RUN, SIXTEEN_SHOT = (
    "1,000 classes",
    "1 shot",
    "1 shot, long",
    "16 shots",
)
# Each far-OOD set, and the published set that it samples or substitutes for.
FAR_SETS = {"inat_plants": "iNaturalist", "sun": "SUN", "miniplaces": "Places", "dtd": "Texture"}
SCORES = ("mcm", "gl")
ZERO_SHOT = ["mcm", "gl-mcm"]
COOP, LOCOOP = ["coop-mcm", "coop-gl"], ["locoop-mcm", "locoop-gl"]
LEARNED = COOP + LOCOOP
ACCURACY_MARGIN = 0.01
_FINE_TUNED = (NOT_RUN, "Against fine-tuned CLIP: never run")
# The ID sets whose test images are from ImageNet's official validation set.
_VALIDATION_SETS = ("imagenet_val", "imagenet_1k")


@dataclass(frozen=True)
class Findings:
    """Estimates and verdicts from the bootstrap replicates of LoCoOp's records.

    Attributes:
        replicates: For each (setting, metric), the replicates of each seed. They are indexed by
            ``method`` and, except for accuracy, ``dataset``.
    """

    replicates: Mapping[tuple[str, str], Mapping[int, pd.DataFrame]]

    @classmethod
    def bootstrap_records(cls, records: Mapping[str, Sequence[runs.Record]]) -> Self:
        """Return the findings of each setting's records, one record per seed."""
        return cls({
            (setting, metric): {
                record.info["parameters"]["seed"]: _bootstrap_scores(record.scores, metric)
                for record in records[setting]
            }
            for setting in records
            for metric in (FPR, AUROC, ACCURACY)
        })  # fmt: skip

    def estimate_metric(
        self, setting: str, metric: str, methods: list[str], sets: Iterable[str] = FAR_SETS
    ) -> pd.DataFrame:
        """Return the metric's mean over ``sets`` and over the seeds that ran ``methods``."""
        tables = self._average_sets(setting, metric, sets)
        by_seed = [table.loc[methods] for table in tables if methods[0] in table.index]
        return summarise_replicates(combine_seeds(by_seed) if by_seed[1:] else by_seed[0]).clip(
            0, 1
        )

    def estimate_paired_gains(self, score: str, metric: str) -> pd.DataFrame:
        """Return LoCoOp's gain over CoOp under ``score``, for each setting and seed."""
        rows = {}
        for setting in [setting for setting, key in self.replicates if key == metric]:
            gains = self._compute_gains(setting, f"locoop-{score}", f"coop-{score}", metric)
            for seed, gain in zip(self.replicates[setting, metric], gains, strict=True):
                rows[f"{setting}, seed {seed}"] = gain.iloc[0]
        return summarise_replicates(pd.DataFrame(rows).T)

    def check_gain(
        self, setting: str, method: str, baseline: str, metric: str = FPR,
        dataset: str | None = None, baseline_setting: str | None = None,
    ) -> Check:  # fmt: skip
        """Check that ``method`` beats ``baseline``, on ``dataset`` or else the far-OOD mean.

        The confidence interval covers images and seeds. A setting with one seed uses the standard
        deviation between the seeds of ``ONE_SHOT``.
        """
        comparison = method, baseline, metric, [dataset] if dataset else FAR_SETS, baseline_setting
        gains = self._compute_gains(setting, *comparison)
        proxy_gains = [] if gains[1:] else self._compute_gains(ONE_SHOT, *comparison)
        gain = _summarise_gain(combine_seeds(gains, proxy_gains))
        text = f"{get_display_name(method)} ({setting}) over {get_display_name(baseline)}"
        text += f" ({baseline_setting})" if baseline_setting else ""
        text += (f" on `{dataset}`" if dataset else "") + f": {_format_gain(gain)}"
        if proxy_gains and {method, baseline} & set(LEARNED):
            interval = _format_gain(_summarise_gain(gains[0])).partition(" ")[2]
            proxy = _format_gain(_summarise_gain(combine_seeds(proxy_gains)))
            text += f". Not counted: for this seed alone, {interval}; on 100 classes, {proxy}"
        return classify_gain(gain), text

    def check_accuracy_cost(self) -> Check:
        """Check that 16-shot LoCoOp loses less than ``ACCURACY_MARGIN`` of CoOp's ID accuracy."""
        comparison = "locoop-mcm", "coop-mcm", ACCURACY
        gain = _summarise_gain(combine_seeds(self._compute_gains(SIXTEEN_SHOT, *comparison)))
        long_gain = _summarise_gain(self._compute_gains(LONG_RUN, *comparison)[0])
        return classify_gain(gain + ACCURACY_MARGIN), (
            f"LoCoOp's ID accuracy over CoOp's ({SIXTEEN_SHOT}): {_format_gain(gain)}. "
            "Not counted, as the claim is about 16 shots: in the long 1-shot run, "
            + _format_gain(long_gain)
        )

    def evaluate_claims(self, records: Mapping[str, Sequence[runs.Record]]) -> list[Claim]:
        """Return the claims, given the ``records`` that the replicates came from."""
        check = self.check_gain
        one_shot, sixteen_shot = (
            measure_preconditions(label, records[setting])
            for label, setting in (("1 shot", IMAGENET_1K), ("16 shots", SIXTEEN_SHOT))
        )
        return [
            Claim(
                "Zero-shot GL-MCM beats MCM",
                PAPER,
                [check(IMAGENET_1K, "gl-mcm", "mcm")],
                one_shot[:2],  # nothing is trained, so seeds do not matter
            ),
            Claim(
                "At 16 shots, LoCoOp beats CoOp under both scores",
                PAPER,
                [check(SIXTEEN_SHOT, f"locoop-{score}", f"coop-{score}") for score in SCORES],
                sixteen_shot,
            ),
            Claim(
                "At 1 shot, LoCoOp beats CoOp under both scores",
                PAPER,
                [check(IMAGENET_1K, f"locoop-{score}", f"coop-{score}") for score in SCORES],
                one_shot,
            ),
            Claim(
                "One-shot LoCoOp-GL beats every zero-shot and fine-tuned row, "
                "but LoCoOp-MCM loses to GL-MCM",
                PAPER,
                [
                    *(check(IMAGENET_1K, "locoop-gl", method) for method in ZERO_SHOT),
                    check(IMAGENET_1K, "gl-mcm", "locoop-mcm"),
                    _FINE_TUNED,
                ],
                one_shot,
            ),
            Claim(
                "One-shot CoOp is worse than zero-shot under both scores",
                PAPER,
                [check(IMAGENET_1K, *pair) for pair in zip(ZERO_SHOT, COOP, strict=True)],
                one_shot,
            ),
            Claim(
                "Sixteen-shot LoCoOp-GL has the best mean AUROC",
                PAPER,
                [
                    *(check(SIXTEEN_SHOT, "locoop-gl", m, AUROC) for m in ZERO_SHOT + LEARNED[:3]),
                    *(check(SIXTEEN_SHOT, "locoop-gl", m, AUROC, None, ONE_SHOT) for m in LEARNED),
                    _FINE_TUNED,
                ],
                sixteen_shot,
            ),
            Claim(
                "Gains are uneven: 16-shot CoOp-GL wins on iNaturalist, "
                "and GL-MCM makes every learned prompt worse on Texture",
                PAPER,
                [
                    check(SIXTEEN_SHOT, "coop-gl", "locoop-gl", dataset="inat_plants"),
                    *(
                        check(setting, f"{prompt}-mcm", f"{prompt}-gl", dataset="dtd")
                        for setting in (IMAGENET_1K, SIXTEEN_SHOT)
                        for prompt in ("coop", "locoop")
                    ),
                ],
                one_shot + sixteen_shot,
            ),
            Claim(
                "The selected patches are mostly background",
                PAPER,
                check_background(records[IMAGENET_1K][0].tables["patches"]),
                one_shot[:1],
            ),
            Claim(
                f"LoCoOp costs little accuracy (we take: under {100 * ACCURACY_MARGIN:g} point)",
                THIRD_PARTY,
                [self.check_accuracy_cost()],
                sixteen_shot[2:],
            ),
        ]

    def _average_sets(self, setting: str, metric: str, sets: Iterable[str]) -> list[pd.DataFrame]:
        """Return each seed's replicates by method, averaged over the OOD ``sets``."""
        by_seed = self.replicates[setting, metric].values()
        return [r if metric == ACCURACY else evaluation.average_datasets(r, sets) for r in by_seed]

    def _compute_gains(
        self, setting: str, method: str, baseline: str, metric: str,
        sets: Iterable[str] = FAR_SETS, baseline_setting: str | None = None,
    ) -> list[pd.DataFrame]:  # fmt: skip
        """Return each seed's replicates of the gain over ``baseline``. Positive is better."""
        tables = self._average_sets(baseline_setting or setting, metric, sets)
        baselines = [table.loc[baseline] for table in tables if baseline in table.index]
        return [
            (-1 if metric == FPR else 1) * (table.loc[[method]] - reference)
            for table, reference in zip(self._average_sets(setting, metric, sets), cycle(baselines))
        ]


def measure_preconditions(label: str, records: Sequence[runs.Record]) -> list[Precondition]:
    """Return the preconditions on a setting's classes, ID test images and seeds, in that order."""
    results = records[0].info["results"]
    image_count = sum(results["images"].get(name, 0) for name in _VALIDATION_SETS)
    return [
        Precondition(f"{label}: ID classes", len(results["class_names"]), 1000),
        Precondition(f"{label}: ID test images from ImageNet's validation set", image_count, 5000),
        Precondition(f"{label}: seeds", len(records), 3),
    ]


def bootstrap_patch_fractions(patches: pd.DataFrame, prompt: str) -> pd.DataFrame:
    """Return replicates of the fractions of patches that are selected, or outside every box."""
    counts = patches[patches["prompt"] == prompt].set_index("id").drop(columns="prompt")
    means = evaluation.bootstrap_mean(counts.T).T
    fractions = {
        "Patches selected": means["selected"] / means["patches"],
        "Outside the boxes: of all": means["outside"] / means["patches"],
        "Of the selected": means["both"] / means["selected"],
        "Of the rest": (means["outside"] - means["both"]) / (means["patches"] - means["selected"]),
    }
    return pd.DataFrame(fractions).T


def check_background(patches: pd.DataFrame) -> list[Check]:
    """Check that LoCoOp's selected patches are outside the boxes above 50% and above chance."""
    fractions = bootstrap_patch_fractions(patches, "LoCoOp")
    precision, chance = (
        fractions.loc[["Of the selected"]],
        fractions.loc["Outside the boxes: of all"],
    )
    gains = {
        "half": _summarise_gain(precision - 0.5),
        "randomly selected patches": _summarise_gain(precision - chance),
    }
    return [
        check_gain(f"Fraction outside VOC's boxes, over {name}", gain)
        for name, gain in gains.items()
    ]


def bootstrap_sweep(record: runs.Record, field: str, method: str, metric: str) -> pd.DataFrame:
    """Return the far-OOD replicates of a LoCoOp ``method``, indexed by the recipe's ``field``."""
    scores, sweep = record.scores, record.tables["sweep"]
    parts = [
        sweep[(sweep["setting"] == field) & (sweep["method"] == method)],
        scores[scores["method"] == method].assign(value=record.info["results"]["recipe"][field]),
    ]
    if field == "ood_weight":  # CoOp is LoCoOp with ood_weight = 0.
        parts.append(scores[scores["method"] == method.removeprefix("lo")].assign(value=0))
    rows = pd.concat(parts)
    replicates = _bootstrap_scores(rows.assign(method=rows["value"]), metric)
    return replicates if metric == ACCURACY else evaluation.average_datasets(replicates, FAR_SETS)


def _bootstrap_scores(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the replicates of ID accuracy or of a detection metric."""
    if metric == ACCURACY:
        return evaluation.bootstrap_accuracy(scores)
    return evaluation.bootstrap_metric(scores, metric)


def _summarise_gain(replicates: pd.DataFrame) -> "pd.Series[float]":
    """Return the estimate and confidence interval of a single row of replicates."""
    return summarise_replicates(replicates).iloc[0]


def _format_gain(gain: "pd.Series[float]") -> str:
    """Return a signed estimate with its confidence interval."""
    return format_estimate(gain, signed=True)
