"""The speed targets, and the rules that decide whether a recorded timing meets them."""

from collections.abc import Collection

import pandas as pd

# The minimum speedup over the baseline, by path. It is 1 for all other paths.
SPEEDUP_TARGETS = dict.fromkeys(["Mahalanobis", "RMDS", "KNN", "NNGuide", "ViM"], 2) | {
    "All detectors": 20,
    "Folders, float32": 2,
    "Folders, bfloat16": 2,
    "Folders, a pass for each": 10,
    "Rerun": 20,
    "Text tower": 15,
    "LoCoOp step": 6,
    "OCO step": 5,
    "VOS outliers": 300,
}
# The exclusive upper bound on a command's wall time, in seconds.
LATENCY_TARGETS = {"oodlib --help": 0.3, "oodlib book": 900, "oodlib book again": 10}


def compute_speedups(
    timings: pd.DataFrame, small_sizes: Collection[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add each path's speedup and target, and split the paths by input size.

    Args:
        timings: A record's table, with ``path``, ``size``, ``baseline`` and ``ours``.
        small_sizes: The values of ``size`` at which the target is only not to be slower.

    Returns:
        The main paths and the small-input paths, indexed by path, with ``ratio`` and ``target``.
    """
    table = timings.assign(ratio=timings.baseline / timings.ours).set_index("path")
    # This path is timed only on the small input, so its target applies there.
    is_small = table["size"].isin(small_sizes) & (table.index != "Folders, a pass for each")
    targets = [SPEEDUP_TARGETS.get(path, 1) for path in table.index[~is_small]]
    return table[~is_small].assign(target=targets), table[is_small].assign(target=1)


def find_missed_targets(speedups: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose ``ratio`` is below their ``target``."""
    return speedups[speedups.ratio < speedups.target]


def classify_latency(command: str, seconds: float) -> str:
    """Return ``"met"`` if ``seconds`` is below the target of ``command``, or else ``"missed"``."""
    return "met" if seconds < LATENCY_TARGETS[command] else "missed"
