"""Replicates of a classifier's accuracy, of the controls, and of pooled sets."""

import numpy as np
import pandas as pd

from oodlib.evaluation.bootstrap import bootstrap_mean, bootstrap_metric, bootstrap_sets

_SIMILARITY_GROUPS = ("similar", "dissimilar")


def bootstrap_accuracy(scores: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return the replicates of ID accuracy.

    Args:
        scores: A record's table, with the column ``correct``.
        seed: For the counts.

    Returns:
        Replicates, indexed by ``method``.
    """
    id_rows = scores[scores.role == "id"]
    return bootstrap_mean(id_rows.pivot(index="method", columns="id", values="correct"), seed)


def bootstrap_balanced_accuracy(predictions: pd.DataFrame) -> np.ndarray:
    """Return the replicates of the mean recall over classes.

    Args:
        predictions: A row for each image, with ``unit``, ``label`` and ``predicted``.

    Returns:
        (1 + replicates,), starting with the estimate.
    """
    recalls = [
        bootstrap_mean(pd.DataFrame([(rows.predicted == label).to_numpy()], columns=rows.unit))
        for label, rows in predictions.groupby("label")
    ]
    return np.asarray(pd.concat(recalls).mean())


def bootstrap_full_spectrum(
    scores: pd.DataFrame, metric: str = "auroc", seed: int = 0
) -> pd.DataFrame:
    """Return a metric's replicates with the ``shifted`` images counted as ID.

    Args:
        scores: A record's table. A corrupted copy has its original's id, and is resampled with it.
        metric: One of :mod:`oodlib.metrics`.
        seed: For the counts.

    Returns:
        Replicates, indexed by ``method`` and ``dataset``.
    """
    roles = np.where(scores.role == "ood", "ood", "id")
    return bootstrap_metric(scores.assign(role=roles), metric, seed)


def bootstrap_controls(
    scores: pd.DataFrame, controls: pd.DataFrame, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the AUROC replicates of the two controls for resolution and compression.

    Args:
        scores: A record's table.
        controls: Its scores of re-encoded OOD images, and of ``shifted`` copies of the ID images.
        seed: For the counts.

    Returns:
        ID against each re-encoded OOD set, by ``method`` and ``dataset``; and ID against its own
        copy, by ``method``.
    """
    id_rows = scores[(scores.role == "id") & scores.method.isin(controls.method)]
    copies = controls[controls.role == "shifted"].assign(role="ood")
    return (
        bootstrap_metric(pd.concat([id_rows, controls]), seed=seed),
        bootstrap_metric(pd.concat([id_rows, copies]), seed=seed).droplevel("dataset"),
    )


def bootstrap_similarity_groups(
    scores: pd.DataFrame, sets: pd.DataFrame, benchmark: str, metric: str = "auroc"
) -> dict[str, pd.DataFrame]:
    """Return the replicates for artefacts whose colour is like the region of interest's, or unlike.

    Args:
        scores: The table of a ``gorilla`` record.
        sets: Its table of each ``set``'s ``benchmark`` and ``group``.
        benchmark: Which sets to pool.
        metric: One of :mod:`oodlib.metrics`.

    Returns:
        Replicates by ``method``, under ``similar``, ``dissimilar`` and their ``gap``. A group that
        the benchmark lacks is omitted, and so is the gap.
    """
    selected = sets[(sets.benchmark == benchmark) & sets.group.isin(_SIMILARITY_GROUPS)]
    pooled = bootstrap_sets(scores, dict(zip(selected["set"], selected.group, strict=True)), metric)
    present = [name for name in _SIMILARITY_GROUPS if name in pooled.index.unique("set")]
    groups = {name: pd.DataFrame(pooled.xs(name, level="set")) for name in present}
    return groups | ({"gap": groups["similar"] - groups["dissimilar"]} if len(groups) == 2 else {})
