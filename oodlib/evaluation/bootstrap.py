"""The bootstrap of a record's scores: over images or groups, OOD categories and seeds.

A unit's count in each replicate is a Poisson draw that depends only on its name. So the replicates
of different methods, sets and records are paired.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from oodlib import metrics

REPLICATE_COUNT = 1000
_MAX_COUNTS_PER_BLOCK = 2**24
# Rows that differ in one of these come from separate trials of a method, which are averaged.
_TRIAL_DEFAULTS = {"shuffle": 0, "fold": 0}


def draw_counts(units: Iterable[object], seed: int = 0) -> np.ndarray:
    """Return how often each unit occurs in each replicate.

    Args:
        units: The name of each image, or of its group.
        seed: Replicates of different seeds are independent.

    Returns:
        (units, 1 + replicates) integers. The first column is all ones.
    """
    rows = [_draw_unit_counts(str(unit), seed) for unit in units]
    return np.array(rows, np.int8).reshape(-1, 1 + REPLICATE_COUNT)


def bootstrap_metric(
    scores: pd.DataFrame, metric: str = "auroc", seed: int = 0, by: str = "dataset"
) -> pd.DataFrame:
    """Return a metric's replicates for each method and OOD set.

    Args:
        scores: A record's table, with ``method``, ``role``, ``id``, ``score`` and the column
            ``by``. Rows that share a ``unit`` (by default, an ``id``) are resampled together, and
            so are OOD rows that share a ``category``. Results are averaged over ``shuffle`` and
            ``fold``. ID rows with ``against`` count only against that OOD set.
        metric: One of :mod:`oodlib.metrics`. The book's default FPR95 is ``"fpr95_id"``.
        seed: For the counts.
        by: The column that names the OOD sets.

    Returns:
        Replicates, indexed by ``method`` and ``by``.

    Raises:
        ValueError: The metric is unknown, a score is NaN or, without ``unit``, the methods scored
            different numbers of images.

    Example:
        >>> from oodlib import evaluation, runs
        >>> scores = pd.concat([
        ...     runs.score_rows("msp", "test", "id", ["a", "b"], [0.9, 0.6]),
        ...     runs.score_rows("msp", "textures", "ood", ["c", "d"], [0.7, 0.1]),
        ... ])
        >>> float(evaluation.bootstrap_metric(scores).loc[("msp", "textures"), 0])
        0.75
    """
    scores = scores.reset_index(drop=True)
    if "unit" not in scores:
        _check_pairing(scores, by)
    unit_indices, units = pd.factorize(scores["unit" if "unit" in scores else "id"])
    counts = draw_counts(units, seed)
    if "category" in scores:
        categories = scores.category.astype(object).where(scores.role == "ood")
        category_indices, names = pd.factorize(categories)
        category_counts = draw_counts([f"category {name}" for name in names], seed)
        # The last row, which the index -1 selects, leaves a row without a category as it is.
        category_counts = np.vstack([category_counts, np.ones_like(counts[:1])])

    def get_side(rows: pd.DataFrame, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        side_counts = counts[unit_indices[rows.index]][:, columns]
        if "category" in scores:
            side_counts = side_counts * category_counts[category_indices[rows.index]][:, columns]
        return rows.score.to_numpy(), side_counts

    keys, values = [], []
    for method, id_rows, ood_sets in iter_trials(scores, by):
        sides = [id_rows, *ood_sets.values()]
        block_count = 1 + sum(map(len, sides)) * REPLICATE_COUNT // _MAX_COUNTS_PER_BLOCK
        blocks = []
        for columns in np.array_split(np.arange(1, 1 + REPLICATE_COUNT), block_count):
            id_side, *ood_sides = (get_side(rows, np.append(0, columns)) for rows in sides)
            blocks.append(metrics.weighted(id_side, ood_sides, metric))
        keys += [(method, name) for name in ood_sets]
        values += list(np.hstack([blocks[0][:, :1], *(block[:, 1:] for block in blocks)]))
    index = pd.MultiIndex.from_tuples(keys, names=["method", by])
    replicates = pd.DataFrame(np.reshape(values, (-1, 1 + REPLICATE_COUNT)), index)
    return replicates.groupby(["method", by]).mean()


def iter_trials(
    scores: pd.DataFrame, by: str = "dataset"
) -> Iterator[tuple[object, pd.DataFrame, dict[object, pd.DataFrame]]]:
    """Yield each trial's method, ID rows, and OOD rows by set; see :func:`bootstrap_metric`."""
    defaults = _TRIAL_DEFAULTS | {"against": ""}
    keys = scores.reindex(columns=list(defaults)).astype(object).fillna(defaults)
    scores = scores[["method", "role", "score", *({by, "unit"} & set(scores))]].assign(**keys)
    for (method, *_), rows in scores.groupby(["method", *_TRIAL_DEFAULTS], observed=True):
        ood_sets: dict[object, pd.DataFrame] = dict(
            iter(rows[rows.role == "ood"].groupby(by, observed=True))
        )
        for against, id_rows in rows[rows.role == "id"].groupby("against"):
            if selected := {name: ood_sets[name] for name in ood_sets if against in ("", name)}:
                yield method, id_rows, selected


def bootstrap_mean(values: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return the replicates of each row's mean.

    Args:
        values: (results, images). The column labels are the units.
        seed: For the counts.

    Returns:
        Replicates, with the index of ``values``.
    """
    counts = draw_counts(values.columns, seed).astype(float)
    counts[:, counts.sum(axis=0) == 0] = 1  # an empty replicate repeats the estimate
    return pd.DataFrame(values.to_numpy(float) @ counts / counts.sum(axis=0), values.index)


def average_datasets(replicates: pd.DataFrame, datasets: Iterable[str]) -> pd.DataFrame:
    """Return each method's replicates, averaged over OOD sets with equal weights.

    Args:
        replicates: Indexed by ``method`` and ``dataset``.
        datasets: The names of the sets.

    Returns:
        Replicates, indexed by ``method``.

    Raises:
        ValueError: ``datasets`` is empty, or has an unknown name.
    """
    names, known = list(datasets), list(replicates.index.unique("dataset"))
    if not names or not set(names) <= set(known):
        raise ValueError(f"datasets must be some of {known}, got {names}")
    return replicates[replicates.index.isin(names, level="dataset")].groupby("method").mean()


def combine_seeds(
    by_seed: Sequence[pd.DataFrame], spread_of: Sequence[pd.DataFrame] = ()
) -> pd.DataFrame:
    """Return the mean of several seeds' replicates, widened by Student's t over the seeds.

    To compare two methods, subtract them seed by seed first.

    Args:
        by_seed: The replicates of each seed, with one index.
        spread_of: Other runs whose standard deviation stands in, as a single seed has none.

    Returns:
        Replicates, with the same index.

    Raises:
        ValueError: There are fewer than two seeds to take the standard deviation from.
    """
    estimates = pd.concat([replicates[0] for replicates in spread_of or by_seed], axis=1)
    if (seed_count := estimates.shape[1]) < 2:
        raise ValueError(f"by_seed or spread_of must hold at least two seeds, got {seed_count}")
    mean = pd.concat(by_seed).groupby(level=0, sort=False).mean()
    # Quantiles, as random draws would miss the heavy tails. The replicates that they are added to
    # are in random order already.
    t = stdtrit(seed_count - 1, np.linspace(0, 1, mean.shape[1] - 1).clip(1e-4, 1 - 1e-4))
    standard_error = estimates.std(axis=1)[mean.index] / np.sqrt(len(by_seed))
    return mean + np.outer(standard_error, [0, *t])


def bootstrap_sets(
    scores: pd.DataFrame, pools: Mapping[str, str] | None = None, metric: str = "auroc"
) -> pd.DataFrame:
    """Return a metric's replicates for each method and ``set`` of artefacts.

    Args:
        scores: As for :func:`bootstrap_metric`, with the column ``set``.
        pools: Selects OOD sets and renames them. Those with one new name count as one set.
        metric: One of :mod:`oodlib.metrics`.

    Returns:
        Replicates, indexed by ``method`` and ``set``, in their order of appearance.
    """
    if pools is not None:
        scores = scores[(scores.role == "id") | scores["set"].isin([*pools])]
        scores = scores.assign(set=scores["set"].astype(object).map(pools))
    order = scores.loc[scores.role == "ood", ["method", "set"]].drop_duplicates().astype(object)
    order = order.iloc[np.argsort(pd.factorize(order.method)[0], kind="stable")]
    return bootstrap_metric(scores, metric, by="set").reindex(pd.MultiIndex.from_frame(order))


def _check_pairing(scores: pd.DataFrame, by: str) -> None:
    keys = [name for name in ("fold", by, "method", "shuffle", "against") if name in scores]
    sizes = scores.groupby(keys, observed=True, dropna=False).size()
    for name, counts in sizes.groupby(keys[: keys.index(by) + 1], observed=True):
        if counts.nunique() > 1:
            raise ValueError(f"methods must score the same images of {name}, got {set(counts)}")


@lru_cache(maxsize=2**17)
def _draw_unit_counts(unit: str, seed: int) -> np.ndarray:
    generator = np.random.default_rng([zlib.crc32(unit.encode()), seed])
    return np.append(1, metrics.draw_resample_counts(generator, REPLICATE_COUNT)).astype(np.int8)
