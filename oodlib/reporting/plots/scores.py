"""Figures of score distributions."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.patheffects import withStroke
from PIL import Image, ImageOps

from oodlib.metrics import threshold_at_tpr
from oodlib.reporting.display_names import get_display_name
from oodlib.reporting.plots.theme import ID_COLOUR, INK, OOD_COLOUR, create_figure


def plot_distributions(
    scores: pd.DataFrame, methods: Sequence[str], threshold: float | None = None
) -> Figure:
    """Plot each method's scores by dataset, with a threshold; by default that of 95% TPR."""
    sets, column_count = (
        scores[["dataset", "role"]].drop_duplicates().to_numpy(),
        min(2, len(methods)),
    )
    row_count = -(-len(methods) // column_count)
    height = 0.4 + row_count * (0.8 + 0.33 * len(sets))
    figure, grid = create_figure(height, row_count, column_count, sharey=True, squeeze=False)
    for axes, method in zip(grid.flat, methods, strict=False):
        method_rows = scores[scores.method == method]
        edges = _compute_bin_edges(
            method_rows.score.to_numpy(), [] if threshold is None else [threshold]
        )
        for index, (name, role) in enumerate(sets):
            counts, _ = np.histogram(
                method_rows.score[method_rows.dataset == name].clip(*edges[[0, -1]]), edges
            )
            colour = ID_COLOUR if role == "id" else OOD_COLOUR
            axes.stairs(
                0.9 * counts / counts.max() - index, edges, baseline=-index, fill=True, color=colour
            )
        line = (
            threshold_at_tpr(method_rows.score[method_rows.role == "id"])
            if threshold is None
            else threshold
        )
        axes.axvline(line, color=INK, linestyle="--", linewidth=1)
        axes.set_yticks(-np.arange(len(sets)), [f"{n} ({r.upper()})" for n, r in sets], va="bottom")
        axes.set_title(get_display_name(method))
        axes.locator_params(axis="x", nbins=3)
    for axes in grid.flat[len(methods) :]:
        axes.set_axis_off()
    meaning = "accepts 95% of ID" if threshold is None else "the calibrated threshold"
    figure.supxlabel(f"Score (dashed: {meaning})", size="medium")
    return figure


def plot_predictions(
    id_scores: np.ndarray,
    ood_scores: np.ndarray,
    threshold: float,
    label: str,
    examples: Iterable[tuple[Image.Image, str, float]] = (),
) -> Figure:
    """Plot ID and OOD scores about a threshold, with (image, name, score) examples above."""
    thumbnails = sorted(examples, key=lambda example: example[2])
    figure, axes = create_figure(4.3 if thumbnails else 2.8)
    edges = _compute_bin_edges(
        np.concatenate([id_scores, ood_scores]), [threshold, *(e[2] for e in thumbnails)]
    )
    sides = (
        (ood_scores, OOD_COLOUR, "out of distribution"),
        (id_scores, ID_COLOUR, "in distribution"),
    )
    for scores, colour, name in sides:
        density, _ = np.histogram(scores.clip(*edges[[0, -1]]), edges, density=True)
        axes.stairs(density, edges, fill=True, color=colour, alpha=0.7, label=name)
    peak = axes.get_ylim()[1]
    axes.plot([threshold] * 2, [0, 1.1 * peak], color=INK, linestyle="--", linewidth=1.2, zorder=5)
    halo = [withStroke(linewidth=5, foreground="white")]
    for text, align in (("← reject ", "right"), (" accept →", "left")):
        axes.text(threshold, 1.02 * peak, text, ha=align, zorder=4, path_effects=halo)
    for index, (image, name, score) in enumerate(thumbnails):
        x, colour = (index + 0.5) / len(thumbnails), ID_COLOUR if score >= threshold else OOD_COLOUR
        _draw_thumbnail(axes, image, name, score, x, colour)
    axes.set(xlabel=label, yticks=[], ylim=(0, peak * (1.95 if thumbnails else 1.15)))
    axes.grid(False)
    axes.spines["left"].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _draw_thumbnail(
    axes: Axes, image: Image.Image, name: str, score: float, x: float, colour: str
) -> None:
    thumbnail = OffsetImage(np.asarray(ImageOps.fit(image, (200, 200))), zoom=0.3)
    frame = {"edgecolor": colour, "linewidth": 3}
    line = {"arrowstyle": "-", "color": "#666666", "linewidth": 0.8, "relpos": (0.5, 0)}
    axes.add_artist(
        AnnotationBbox(
            thumbnail, (score, 0), (x, 0.8), boxcoords="axes fraction",
            pad=0.1, bboxprops=frame, arrowprops=line,
        )
    )  # fmt: skip
    axes.plot(score, 0, "o", color=colour, markeredgecolor=INK, clip_on=False, zorder=5)
    axes.text(x, 0.96, name, ha="center", transform=axes.transAxes)


def _compute_bin_edges(scores: np.ndarray, include: Sequence[float] = ()) -> np.ndarray:
    """Return bins for all but the extreme tails, which callers clip into the end bins."""
    span = [*np.quantile(scores, [0.002, 0.998]), *include]
    return np.histogram_bin_edges(span, bins=int(np.clip(np.sqrt(len(scores)), 20, 50)))
