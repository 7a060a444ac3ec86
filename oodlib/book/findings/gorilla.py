"""The claims of the Invisible Gorilla study, their statistics and their verdict rules.

A *gap* is the AUROC for similar colours minus that for dissimilar ones. An argument ``by_seed``
holds each model's bootstrap replicates. Every check is of a quantity claimed to be positive.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from oodlib import evaluation
from oodlib._core.validation import split_list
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
from oodlib.reporting.display_names import GORILLA_FAMILIES, get_display_name
from oodlib.runs import Record

MAIN = "resnet18"  # the setting on which the claims are judged
INKS = ("recoloured ink", "laid ink", "faint ink")
COUNTERFACTUALS = "ink counterfactuals"  # the mean over the benchmarks in INKS
FEATURE, CONFIDENCE = "Feature family", "Confidence family"
# No experiment measures these yet. Without them, a classifier has no known region of interest.
_CLASSIFIER_PRECONDITIONS = (
    Precondition("The classifier's held-out AUROC, split by patient", None, 85),
    Precondition(
        "Its drop when the region of interest is masked, minus for an equal area", None, 0, "above"
    ),
)
# The published comparison is on real ink, and the checks below are on colour counterfactuals.
_REAL_INK = Precondition("Colours of real ink in the comparison", 0, 4)


def add_family_means(replicates: pd.DataFrame) -> pd.DataFrame:
    """Append a row for each detector family that is present: the mean of its members."""
    means = {
        f"{family} family": replicates[replicates.index.isin(names)].mean()
        for family, names in GORILLA_FAMILIES.items()
        if replicates.index.isin(names).any()
    }
    return pd.concat([replicates, pd.DataFrame(means).T])


def summarise_seeds(
    by_seed: Sequence[pd.DataFrame], rows: Sequence[str] = (), spread_of: Sequence[Any] = ()
) -> pd.DataFrame:
    """Estimate the mean over models of those ``rows`` that exist; by default, of all.

    ``spread_of`` is as for :func:`oodlib.evaluation.combine_seeds`.
    """
    names = [name for name in rows or by_seed[0].index if name in by_seed[0].index]
    by_seed, spread_of = ([table.loc[names] for table in tables] for tables in (by_seed, spread_of))
    return evaluation.summarise_replicates(evaluation.combine_seeds(by_seed, spread_of))


def estimate_mean(by_seed: Sequence[Any]) -> "pd.Series[float]":
    """Estimate the mean over models of one quantity, with its 95% confidence interval."""
    return summarise_seeds([pd.DataFrame(np.atleast_2d(row)) for row in by_seed]).iloc[0]


def subtract_by_seed(minuends: Sequence[Any], subtrahends: Sequence[Any]) -> list[Any]:
    """Return each model's paired difference."""
    return [a - b for a, b in zip(minuends, subtrahends, strict=True)]


def evaluate_gain(text: str, by_seed: Sequence[Any]) -> Check:
    """Check that the mean over models is positive."""
    return check_gain(text, estimate_mean(by_seed))


def evaluate_correlation(by_seed: Sequence[Any], null_by_seed: Sequence[Any]) -> Check:
    """Check that a correlation is positive. To hold, it also needs a permutation p <= 0.05."""
    rho, null = estimate_mean(by_seed), np.mean(null_by_seed, axis=0)
    p_value = (1 + (null >= rho["value"]).sum()) / (1 + len(null))
    verdict = classify_gain(rho)
    verdict = "undecided" if verdict == "holds" and p_value > 0.05 else verdict
    text = f"{rho['value']:z.2f} [{rho['low']:z.2f}, {rho['high']:z.2f}], p = {p_value:.3f}"
    return verdict, text.replace("-", "\N{MINUS SIGN}")


def evaluate_jitter(
    baseline: Sequence[pd.DataFrame], jittered: Mapping[str, Sequence[pd.DataFrame]]
) -> list[Check]:
    """Check that the absolute gap shrinks for some detector, and widens for some other.

    The book makes 30 comparisons, so each needs a 99% confidence interval that excludes zero.
    """
    changed: dict[str, list[str]] = {"shrinks": [], "widens": []}
    before = sum(baseline[1:], baseline[0]) / len(baseline)
    for setting, by_seed in jittered.items():
        after = before + evaluation.combine_seeds(subtract_by_seed(by_seed, baseline))
        growth = after.abs() - before.abs()
        low, high = growth.iloc[:, 1:].quantile([0.005, 0.995], axis=1).to_numpy()
        for verb, mask in (("shrinks", high < 0), ("widens", low > 0)):
            changed[verb] += [f"{get_display_name(m)} ({setting})" for m in growth.index[mask]]
    return [
        (
            "holds" if names else "undecided",
            f"The gap significantly {verb} for {', '.join(names) or 'no detector'}",
        )
        for verb, names in changed.items()
    ]


class Findings:
    """Statistics of the experiment's records. The ``bootstrap_`` methods return one item a seed.

    Args:
        records: For each setting, such as ``MAIN``, its records in the order of their seeds.
    """

    def __init__(self, records: Mapping[str, Sequence[Record]]) -> None:
        self.records, info = records, records[MAIN][0].info
        self.layer: str = info["results"]["layer"]
        self.curve_methods = tuple(split_list(info["parameters"]["curves"]))
        self.bootstrap_groups = cache(self._bootstrap_groups)
        self.bootstrap_colours = cache(self._bootstrap_colours)

    def average_sets(self, setting: str) -> pd.DataFrame:
        """Return the table of OOD sets, with their colours and sizes averaged over the folds."""
        tables = [record.tables["sets"] for record in self.records[setting]]
        by_set = pd.concat(tables).groupby("set", sort=False)
        return by_set.first().assign(**dict(by_set.mean(numeric_only=True)))

    def bootstrap_accuracy(self, setting: str) -> list[np.ndarray]:
        """Return the replicates of balanced accuracy on ID images."""
        tables = [record.tables["predictions"] for record in self.records[setting]]
        return [evaluation.bootstrap_balanced_accuracy(table) for table in tables]

    def bootstrap_method(self, setting: str, benchmark: str, key: str, method: str) -> list[Any]:
        """Return one method's replicates for ``similar``, ``dissimilar`` or the ``gap``."""
        return [table.loc[method] for table in self.bootstrap_groups(setting, benchmark)[key]]

    def bootstrap_projection(
        self, key: str, method: str = "mahalanobis", choice: str = "projection"
    ) -> list[Any]:
        """Return the replicates of the change that a projection causes on ink counterfactuals."""
        names = f"{method}+{choice}", method
        after, before = (self.bootstrap_method(MAIN, COUNTERFACTUALS, key, name) for name in names)
        return subtract_by_seed(after, before)

    def bootstrap_slope(
        self, benchmark: str, method: str, grid: bool, distances: list[str]
    ) -> list[Any]:
        """Return the replicates of AUROC's slope per 100 RGB levels of ``distances[0]``.

        The other distances are covariates. ``grid`` selects the RGB grid or the named colours.
        """
        sets = self.average_sets(MAIN)
        sets = sets[(sets.benchmark == benchmark) & ((sets.group == "grid") == grid)]
        weights = np.linalg.pinv(np.c_[sets[distances] / 100, np.ones(len(sets))])[0]
        by_seed = self.bootstrap_colours(MAIN, benchmark, self.curve_methods)
        return [weights @ table.loc[method].loc[sets.index] for table in by_seed]

    def bootstrap_swap(self, group: str) -> list[pd.DataFrame]:
        """Return the replicates of the gap between a group's real charts and the same, swapped."""
        colour, sign = ("black", 1) if group == "similar" else ("lesion", -1)
        sets, swapped = self.average_sets(MAIN), f"recoloured chart, {colour}"
        real = sets.index[(sets.benchmark == "real chart") & (sets.group == group)]
        pools, gaps = dict.fromkeys(real, "real") | {swapped: "swapped"}, []
        for record in self.records[MAIN]:
            scores = record.scores[record.scores["set"].isin(["clean", *pools])]
            real_ids, swapped_ids = (scores.id[scores["set"].isin(n)] for n in (real, [swapped]))
            scores = scores[(scores.role == "id") | scores.id.isin({*real_ids} & {*swapped_ids})]
            aurocs: Any = evaluation.bootstrap_sets(scores, pools)
            difference = aurocs.xs("real", level="set") - aurocs.xs("swapped", level="set")
            gaps.append(add_family_means(difference) * sign)
        return gaps

    def summarise_group(
        self, setting: str, benchmark: str, key: str, methods: Sequence[str]
    ) -> pd.DataFrame:
        """Estimate AUROCs or gaps. A single model takes the between-model variance of ``MAIN``."""
        is_single = len(self.records[setting]) == 1
        spread_of = self.bootstrap_groups(MAIN, benchmark)[key] if is_single else []
        table = summarise_seeds(self.bootstrap_groups(setting, benchmark)[key], methods, spread_of)
        return table if key == "gap" else table.clip(0, 1)

    def summarise_curve(
        self, setting: str, benchmark: str, method: str, methods: tuple[str, ...] = ()
    ) -> pd.DataFrame:
        """Estimate each set's AUROC. ``methods`` are bootstrapped together, and cached."""
        tables = self.bootstrap_colours(setting, benchmark, methods or self.curve_methods)
        by_seed: list[Any] = [table.loc[method] for table in tables]
        return summarise_seeds(by_seed).join(self.average_sets(setting))

    def evaluate_components(self, benchmark: str, layer: str) -> Check:
        """Check the correlation between a layer's principal variances and I_k."""
        arrays = [record.arrays["correlations"] for record in self.records[MAIN]]
        by_seed, null_by_seed = (
            [correlations[f"{benchmark}/{layer}/{kind}"].astype(float) for correlations in arrays]
            for kind in ("resampled", "permuted")
        )
        return evaluate_correlation(by_seed, null_by_seed)

    def evaluate_claims(self) -> list[Claim]:
        """Return the claims."""

        def get_gaps(method: str, benchmark: str = COUNTERFACTUALS, setting: str = MAIN) -> Any:
            return self.bootstrap_method(setting, benchmark, "gap", method)

        names = {method: get_display_name(method) for method in ("mahalanobis", FEATURE)}
        slopes = [self.bootstrap_slope(ink, "mahalanobis", False, ["to_region"]) for ink in INKS]
        swaps = {
            "decrease when similar charts turn black": self.bootstrap_swap("similar"),
            "increase when dissimilar charts take the lesion's colour": (
                self.bootstrap_swap("dissimilar")
            ),
        }
        hearts = {
            "heart": "bright heart: gap in favour of bright squares",
            "dark-heart": "dark heart: gap in favour of dark squares",
        }
        correlations = {
            benchmark: self.evaluate_components(benchmark, self.layer)
            for benchmark in ("real chart", "recoloured ink")
        }
        members = list(GORILLA_FAMILIES["Feature"])
        baseline, light, heavy = (
            [table.loc[members] for table in self.bootstrap_groups(setting, COUNTERFACTUALS)["gap"]]
            for setting in (MAIN, "light", "heavy")
        )
        family_difference = subtract_by_seed(get_gaps(FEATURE), get_gaps(CONFIDENCE))
        accuracy_drop = subtract_by_seed(*map(self.bootstrap_accuracy, (MAIN, "heavy")))
        auroc_change, gap_change = map(self.bootstrap_projection, ("dissimilar", "gap"))
        classifier = _CLASSIFIER_PRECONDITIONS
        with_ink = [*classifier, _REAL_INK]
        slope = evaluate_gain(
            "Decrease per 100 RGB levels, over the four inks", [*-np.mean(slopes, 0)]
        )
        lead = evaluate_gain("Their mean gap, minus the confidence detectors'", family_difference)
        return [
            Claim(
                "Mahalanobis detects similar ink more easily than dissimilar",
                PAPER,
                [evaluate_gain(f"Its gap on {ink}", get_gaps("mahalanobis", ink)) for ink in INKS],
                with_ink,
            ),
            Claim(
                "Its AUROC falls as the ink's colour moves away from the lesion's",
                PAPER,
                [slope],
                with_ink,
            ),
            Claim(
                "Feature detectors have a larger gap than confidence detectors",
                PAPER,
                [lead],
                with_ink,
            ),
            Claim(
                "The gap is positive on pills and metal nuts",
                THIRD_PARTY,
                [(NOT_RUN, "MVTec AD has not been run on real images")],
            ),
            Claim(
                "After a colour swap, detectability follows the new colour",
                THIRD_PARTY,
                [
                    evaluate_gain(f"{name}, {text}", [table.loc[method] for table in by_seed])
                    for method, name in names.items()
                    for text, by_seed in swaps.items()
                ],
                classifier,
            ),
            Claim(
                "Darkening the heart reverses which squares are easiest to detect",
                THIRD_PARTY,
                [
                    evaluate_gain(f"{name}, {text}", get_gaps(method, "square", setting))
                    for method, name in names.items()
                    for setting, text in hearts.items()
                ],
                classifier,
            ),
            Claim(
                "Components of higher variance separate the colours better",
                PAPER,
                [
                    (outcome, f"ρ at `{self.layer}`, {benchmark}: {text}")
                    for benchmark, (outcome, text) in correlations.items()
                ],
                classifier,
            ),
            Claim(
                "Colour jitter shrinks the gap for some detectors and widens it for others",
                PAPER,
                evaluate_jitter(baseline, {"light": light, "heavy": heavy}),
                with_ink,
            ),
            Claim(
                "Heavy jitter lowers accuracy",
                THIRD_PARTY,
                [evaluate_gain("Decrease in balanced accuracy", accuracy_drop)],
                classifier,
            ),
            Claim(
                "Projection shrinks the gap by raising the dissimilar AUROC",
                PAPER,
                [
                    evaluate_gain("Mahalanobis, increase in that AUROC", auroc_change),
                    evaluate_gain("Mahalanobis, decrease in the gap", [-row for row in gap_change]),
                ],
                with_ink,
            ),
        ]

    def _bootstrap_groups(self, setting: str, benchmark: str) -> dict[str, list[pd.DataFrame]]:
        """Return all methods' replicates, under ``similar``, ``dissimilar`` and ``gap``."""
        if benchmark == COUNTERFACTUALS:
            by_ink: list[Any] = [self.bootstrap_groups(setting, ink) for ink in INKS]
            pairs: dict[str, Any] = {
                key: zip(*(ink[key] for ink in by_ink), strict=True) for key in by_ink[0]
            }
            return {
                key: [sum(tables[1:], tables[0]) / len(INKS) for tables in pairs[key]]
                for key in pairs
            }
        by_seed = [
            evaluation.bootstrap_similarity_groups(record.scores, record.tables["sets"], benchmark)
            for record in self.records[setting]
        ]
        return {key: [add_family_means(groups[key]) for groups in by_seed] for key in by_seed[0]}

    def _bootstrap_colours(
        self, setting: str, benchmark: str, methods: tuple[str, ...]
    ) -> list[pd.DataFrame]:
        """Return the replicates for each method and set of a benchmark."""
        sets = self.average_sets(setting)
        pools = {name: name for name in sets.index[sets.benchmark == benchmark]}
        tables = [r.scores[r.scores.method.isin(methods)] for r in self.records[setting]]
        return [evaluation.bootstrap_sets(scores, pools) for scores in tables]
