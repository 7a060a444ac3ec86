"""The book's figures."""

from oodlib.reporting.plots.artefacts import (
    plot_alpha_masks,
    plot_colour_curves,
    plot_components,
    plot_image_strip,
    plot_similarity_groups,
)
from oodlib.reporting.plots.images import (
    plot_detections,
    plot_gallery,
    plot_patch_masks,
    plot_segments,
)
from oodlib.reporting.plots.results import (
    plot_fractions,
    plot_rank_changes,
    plot_ranking,
    plot_sweep,
)
from oodlib.reporting.plots.scores import plot_distributions, plot_predictions
from oodlib.reporting.plots.speed import plot_scaling, plot_speedups
from oodlib.reporting.plots.theme import (
    ID_COLOUR,
    INK,
    OOD_COLOUR,
    create_figure,
    get_colour,
    use_theme,
)

__all__ = [
    "ID_COLOUR",
    "INK",
    "OOD_COLOUR",
    "create_figure",
    "get_colour",
    "plot_colour_curves",
    "plot_components",
    "plot_alpha_masks",
    "plot_detections",
    "plot_distributions",
    "plot_gallery",
    "plot_scaling",
    "plot_rank_changes",
    "plot_ranking",
    "plot_segments",
    "plot_fractions",
    "plot_speedups",
    "plot_image_strip",
    "plot_sweep",
    "plot_similarity_groups",
    "use_theme",
    "plot_patch_masks",
    "plot_predictions",
]
