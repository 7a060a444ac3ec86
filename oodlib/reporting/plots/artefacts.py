"""Figures of artefacts, and of how their colour changes a result."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from oodlib.reporting.display_names import get_display_name
from oodlib.reporting.plots.theme import INK, WIDTH, create_figure

_GROUP_STYLES: dict[str, dict[str, Any]] = {
    "similar": {"color": "#d55e00", "marker": "o", "markersize": 5},
    "dissimilar": {
        "color": "#0072b2",
        "marker": "D",
        "markersize": 4.2,
        "markerfacecolor": "white",
    },
}


def plot_image_strip(images: Mapping[str, np.ndarray], notes: list[str]) -> Figure:
    """Plot images in a row, each with its name above it and a note below."""
    figure, grid = create_figure(0.75 + WIDTH / len(images), 1, len(images), squeeze=False)
    for axes, (name, pixels), note in zip(grid.flat, images.items(), notes, strict=True):
        axes.imshow(pixels)
        axes.set(xticks=[], yticks=[])
        axes.set_title(name, size="small")
        axes.set_xlabel(note, size="small")
    return figure


def plot_alpha_masks(
    stacks: Mapping[str, Any], photographs: bool = True, columns: int = 6
) -> Figure:
    """Plot evenly spaced images of each ``gorilla.Stack`` over their alpha masks, in mean colour.

    Without ``photographs`` the figure holds no image of the dataset, and may be published.
    """
    rows = len(stacks) * (1 + photographs)
    figure, grid = create_figure(WIDTH / (columns + 1.2) * rows, rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], visible=False)
    for block, (name, stack) in zip(np.split(grid, len(stacks)), stacks.items(), strict=True):
        sample = stack.spread(columns)
        for index, mask in enumerate(sample.covers):
            mean = sample[index][mask > 0].mean(axis=0) if mask.any() else np.zeros(3)
            rendered = (255 + mask.clip(max=1)[..., None] * (mean - 255)).astype(np.uint8)
            for axes, pixels in zip(block[::-1, index], (rendered, sample[index]), strict=False):
                axes.imshow(pixels)
                axes.set_visible(True)
                axes.spines[:].set(visible=True, linewidth=0.6)
        label = textwrap.fill(name, 11)
        block[0, 0].set_ylabel(label, rotation=0, ha="right", va="center", size="small")
    return figure


def plot_similarity_groups(
    panels: Mapping[str, Mapping[str, pd.DataFrame]], label: str = "AUROC (%)", columns: int = 2
) -> Figure:
    """Plot panels of summaries for the ``similar`` and ``dissimilar`` groups, with shared rows.

    A panel may hold one summary of another name instead, such as an accuracy.
    """
    tables = [table for panel in panels.values() for table in panel.values()]
    rows = list(dict.fromkeys(name for table in tables for name in table.index))
    figure, titled_axes = _create_panels(panels, columns, 0.75 + 0.24 * len(rows), sharey=True)
    for axes, panel in titled_axes:
        for group, table in panel.items():
            style = _GROUP_STYLES.get(group, {"color": INK, "marker": "s", "markersize": 4})
            shift = {"similar": -0.16, "dissimilar": 0.16}.get(group, 0)
            y = np.array([rows.index(name) for name in table.index]) + shift
            low, high = (100 * table[side].clip(0, 1) for side in ("low", "high"))
            axes.hlines(y, low, high, color=style["color"], linewidth=1.1)
            axes.plot(100 * table.value, y, linestyle="", **style)
        axes.axvline(50, color=INK, linewidth=1, linestyle=":")
    axes.set_yticks(range(len(rows)), map(get_display_name, rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    handles = [
        Line2D([], [], label=f"{group} colour", **style) for group, style in _GROUP_STYLES.items()
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, fontsize="small")
    figure.supxlabel(label, size="small")
    return figure


def plot_colour_curves(
    panels: Mapping[str, pd.DataFrame], x: str, label: str, columns: int = 2
) -> Figure:
    """Plot a point for each set, in its artefact's colour.

    Each table is an AUROC summary with the columns ``red``, ``green``, ``blue`` and ``x``.
    """
    figure, titled_axes = _create_panels(panels, columns, 2, sharex=True)
    for axes, table in titled_axes:
        low, high = (100 * table[side].clip(0, 1) for side in ("low", "high"))
        axes.vlines(table[x], low, high, color="#bbbbbb", linewidth=0.8)
        colours = table[["red", "green", "blue"]].to_numpy() / 255
        axes.scatter(table[x], 100 * table.value, 30, colours, edgecolors=INK, lw=0.5, zorder=3)
    figure.supxlabel(label, size="small")
    figure.supylabel("AUROC (%)", size="small")
    return figure


def plot_components(panels: Mapping[str, pd.DataFrame], columns: int = 2) -> Figure:
    """Plot each component's ``importance`` against its ``variance``, with the ``chance`` level."""
    figure, titled_axes = _create_panels(panels, columns, 1.8, sharey=True)
    for axes, table in titled_axes:
        axes.scatter(np.log10(table.variance), table.importance, 9, "#0072b2", alpha=0.6, lw=0)
        axes.axhline(table.chance.mean(), color=INK, linewidth=1, linestyle=":")
    figure.supxlabel("log₁₀ of the component's variance λₖ", size="small")
    figure.supylabel("Importance Iₖ", size="small")
    return figure


def _create_panels(
    panels: Mapping[str, Any], columns: int, height: float, **sharing: bool
) -> tuple[Figure, list[tuple[Any, Any]]]:
    """Return a figure, and each panel's titled axes with its content."""
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    figure, grid = create_figure(0.7 + height * rows, rows, columns, squeeze=False, **sharing)
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    for axes, heading in zip(grid.flat, panels, strict=False):
        axes.set_title(textwrap.fill(heading, 58 // columns), size="small")
        axes.tick_params(labelsize="small")
    return figure, list(zip(grid.flat, panels.values(), strict=False))
