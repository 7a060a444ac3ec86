"""The targets for score fusion against each paper's method, and the statistics behind them."""

from collections.abc import Mapping
from itertools import combinations

import pandas as pd

from oodlib import evaluation, metrics, runs
from oodlib.reporting import get_display_name

FUSED, PROBE, PROJECTION = "fusion+paper", "Scribble probe", "mahalanobis+projection"
# For each paper, the stored name of its method and of the method that is compared with it.
BASELINES = {"locoop": "locoop-gl", "oco": "oco", "vos": "vos", "gorilla": PROJECTION}
PROPOSED = dict.fromkeys(BASELINES, FUSED) | {"gorilla": PROBE}
MAX_FPR_RATIO, MAX_COLOUR_GAP = 0.5, 0.02


def bootstrap_by_set(record: runs.Record, metric: str) -> pd.DataFrame:
    """Return the replicates of a record of the ``beyond`` notebook, by method and OOD set."""
    paper = record.info["parameters"]["against"]
    if paper == "vos":
        return evaluation.bootstrap_box_metric(record.scores, record.tables["images"], metric)
    if paper != "gorilla":
        return evaluation.bootstrap_metric(record.scores, metric)
    sets = record.tables["sets"]
    pools = dict(zip(sets["set"], sets["benchmark"], strict=True))
    return evaluation.bootstrap_sets(record.scores, pools, metric).rename_axis(
        ["method", "dataset"]
    )


def bootstrap_set_mean(record: runs.Record, metric: str) -> pd.DataFrame:
    """Return each method's replicates, averaged over the sets that the record does not exclude."""
    replicates = bootstrap_by_set(record, metric)
    sets = set(replicates.index.unique("dataset")) - set(record.info["results"]["apart"])
    return evaluation.average_datasets(replicates, sets)


def estimate_ratios(replicates: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return each method's ratio to ``baseline``, with a paired confidence interval."""
    return evaluation.summarise_replicates(replicates / replicates.loc[baseline])


def classify_ratio(ratio: "pd.Series[float]") -> str:
    """Return whether an FPR95 ratio, and its upper bound, are at most ``MAX_FPR_RATIO``."""
    if ratio["value"] > MAX_FPR_RATIO:
        return "missed"
    return "met" if ratio["high"] <= MAX_FPR_RATIO else "met, within noise"


def estimate_colour_gaps(groups: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the AUROC gaps of ``PROJECTION`` and ``PROBE``, and the probe's ``gain`` on similar.

    ``groups`` is the result of :func:`oodlib.evaluation.bootstrap_similarity_groups`.
    """
    gain = groups["similar"].loc[[PROBE]].set_axis(["gain"]) - groups["similar"].loc[PROJECTION]
    gaps = groups["gap"].loc[[PROJECTION, PROBE]]
    return evaluation.summarise_replicates(pd.concat([gaps, gain]))


def classify_colour_gaps(estimates: pd.DataFrame) -> str:
    """Return whether the probe has a gap below ``MAX_COLOUR_GAP`` and a non-negative ``gain``."""
    values = estimates["value"]
    return "met" if abs(values[PROBE]) < MAX_COLOUR_GAP and values["gain"] >= 0 else "missed"


def compute_subset_fprs(scores: pd.DataFrame) -> "pd.Series[float]":
    """Return the FPR95 of the summed scores of each subset of methods, averaged over folds.

    Every method must list the same images in the same order.
    """
    tables = {str(m): t.reset_index(drop=True) for m, t in scores.groupby("method", sort=False)}
    fprs = {}
    for subset in (s for size in range(len(tables)) for s in combinations(tables, size + 1)):
        rows = tables[subset[0]].assign(score=sum(tables[method]["score"] for method in subset))
        by_fold = [
            metrics.fpr_at_tpr(fold.score[fold.role == "id"], fold.score[fold.role == "ood"])
            for _, fold in rows.groupby("fold")
        ]
        fprs[" + ".join(map(get_display_name, subset))] = pd.Series(by_fold).mean()
    return pd.Series(fprs)


def subtract_controls(replicates: pd.DataFrame) -> pd.DataFrame:
    """Return the paired difference of each ``"HEAD, weight W"`` row from ``"HEAD, weight 0"``."""
    controls = replicates.index.str.replace(r"[\d.]+$", "0", regex=True)
    return (replicates - replicates.loc[controls].to_numpy())[replicates.index != controls]
