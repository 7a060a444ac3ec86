"""From a record's scores to estimates, confidence intervals and paired comparisons.

*Replicates* are a DataFrame with a row for each result: column 0 holds its estimate, and the others
its bootstrap replicates. All replicates are paired, so they can be averaged and subtracted.
"""

from oodlib.evaluation.bootstrap import (
    average_datasets,
    bootstrap_mean,
    bootstrap_metric,
    bootstrap_sets,
    combine_seeds,
    draw_counts,
)
from oodlib.evaluation.classification import (
    bootstrap_accuracy,
    bootstrap_balanced_accuracy,
    bootstrap_controls,
    bootstrap_full_spectrum,
    bootstrap_similarity_groups,
)
from oodlib.evaluation.detection import (
    bootstrap_box_counts,
    bootstrap_box_metric,
    compute_thresholds,
    filter_by_confidence,
    select_accepted,
)
from oodlib.evaluation.estimates import (
    compute_bounds_by_method,
    summarise_replicates,
    widen_intervals,
)

__all__ = [
    "average_datasets",
    "bootstrap_accuracy",
    "bootstrap_balanced_accuracy",
    "bootstrap_box_counts",
    "bootstrap_box_metric",
    "bootstrap_controls",
    "bootstrap_full_spectrum",
    "bootstrap_mean",
    "bootstrap_metric",
    "bootstrap_sets",
    "bootstrap_similarity_groups",
    "combine_seeds",
    "compute_bounds_by_method",
    "compute_thresholds",
    "draw_counts",
    "filter_by_confidence",
    "select_accepted",
    "summarise_replicates",
    "widen_intervals",
]
