"""Figures of time and memory."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from oodlib.reporting.display_names import get_display_name
from oodlib.reporting.plots.theme import ID_COLOUR, INK, OOD_COLOUR, create_figure, get_colour

_LABELLED_COUNT = 3


def plot_speedups(table: pd.DataFrame) -> Figure:
    """Plot a bar from 1 to each row's ``ratio`` on a log scale, with a marker at its ``target``."""
    figure, axes = create_figure(1.3 + 0.23 * len(table))
    positions, is_met = np.arange(len(table)), (table.ratio >= table.target).to_numpy()
    for mask, colour, label in ((is_met, ID_COLOUR, "met"), (~is_met, OOD_COLOUR, "missed")):
        ratios = table.ratio[mask]
        axes.barh(positions[mask], ratios - 1, 0.6, 1, color=colour, linewidth=0, label=label)
    axes.plot(table.target, positions, "|", color=INK, markersize=11, mew=1.5, label="target")
    for position, ratio, target in zip(positions, table.ratio, table.target, strict=True):
        axes.text(1.15 * max(ratio, target), position, f"{ratio:.3g}×", va="center", size="small")
    axes.set_yticks(positions, table.index, size="small")
    axes.set(xscale="log", xlabel="Times faster than the baseline", ylim=(len(table) - 0.4, -0.6))
    axes.set_xlim(0.7 * min(1, table.ratio.min()), 3 * table.ratio.max())
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def plot_scaling(table: pd.DataFrame) -> Figure:
    """Plot each ``method``'s seconds to ``fit``, and its peak ``bytes``, against the ``rows``."""
    figure, panels = create_figure(5.6, 2, 1, sharex=True)
    columns = {"Seconds to fit": table.fit, "Peak memory (GB)": table["bytes"] / 1e9}
    for axes, (label, values) in zip(panels, columns.items(), strict=True):
        lines = table.assign(value=values).pivot(index="rows", columns="method", values="value")
        axes.plot(lines, color="#c4c4c4", linewidth=0.8)
        for method, marker in zip(
            lines.iloc[-1].nlargest(_LABELLED_COUNT).index, "osD", strict=False
        ):
            axes.plot(
                lines[method],
                marker=marker,
                color=get_colour(method),
                label=get_display_name(method),
            )
        axes.set(xscale="log", ylabel=label)
        axes.legend(
            loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=_LABELLED_COUNT, fontsize="small"
        )
    panels[0].set(yscale="log", ylim=(0.01, None))
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[1].set_xticks(lines.index, [f"{rows:,}" for rows in lines.index])
    panels[1].set(xlabel="Training rows", ylim=(0, None))
    return figure
