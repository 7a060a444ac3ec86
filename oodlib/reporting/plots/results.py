"""Figures of estimates with their confidence intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from oodlib.reporting.display_names import get_display_name
from oodlib.reporting.plots.theme import INK, SHADES, add_family_legend, create_figure, get_colour


def plot_ranking(
    summaries: Mapping[str, pd.DataFrame], label: str, line: float | None = None
) -> Figure:
    """Plot one or two summaries as points with intervals, with a row for each method."""
    methods = list(dict.fromkeys(name for table in summaries.values() for name in table.index))
    figure, axes = create_figure(1.8 + 0.25 * len(methods))
    offsets = [0.0] if len(summaries) == 1 else [-0.17, 0.17]
    handles = []
    for (name, table), offset, marker in zip(summaries.items(), offsets, "oD", strict=False):
        style: dict[str, Any] = {"marker": marker, "markersize": 5.5 if marker == "o" else 4.5}
        style["markerfacecolor"] = None if marker == "o" else "white"
        handles.append(Line2D([], [], color=INK, label=name, **style))
        for method, (value, low, high) in zip(
            table.index, 100 * table[["value", "low", "high"]].to_numpy(), strict=True
        ):
            y = methods.index(method) + offset
            axes.plot([low, high], [y, y], color=get_colour(method), linewidth=1.3)
            axes.plot(value, y, color=get_colour(method), **style)
    if line is not None:
        axes.axvline(line, color=INK, linewidth=1, linestyle=":")
    axes.set_yticks(range(len(methods)), map(get_display_name, methods))
    axes.set(xlabel=label, ylim=(len(methods) - 0.4, -0.6))
    axes.tick_params(labeltop=len(methods) > 12)
    figure.legend(handles=handles, loc="outside upper center", ncols=2)
    add_family_legend(figure, methods)
    return figure


def plot_rank_changes(summaries: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot a line from each method's rank in one summary to its rank in another."""
    left, right = summaries.values()
    figure, axes = create_figure(1.2 + 0.22 * len(left))
    for index, method in enumerate(left.index):
        positions = [index, right.index.tolist().index(method)]
        axes.plot([0, 1], positions, "o-", color=get_colour(method), markersize=4, linewidth=1.4)
    for x, align, (heading, table) in zip(
        (-0.04, 1.04), ("right", "left"), summaries.items(), strict=True
    ):
        axes.text(x, -1.3, heading, ha=align, weight="bold")
        for index, (method, rank) in enumerate(table["rank"].items()):
            text = (
                f"{get_display_name(method)}  {rank}"
                if align == "right"
                else f"{rank}  {get_display_name(method)}"
            )
            axes.text(x, index, text, ha=align, va="center", size="small")
    axes.set(xlim=(-0.9, 1.9), ylim=(len(left) - 0.5, -2))
    axes.set_axis_off()
    add_family_legend(figure, left.index)
    return figure


def plot_sweep(
    summaries: Mapping[str, Mapping[str, pd.DataFrame]], label: str, joined: bool = True
) -> Figure:
    """Plot a panel for each parameter, with each method's summary by that parameter's value."""
    figure, grid = create_figure(3.1, 1, len(summaries), sharey=True, squeeze=False)
    for axes, (setting, by_method) in zip(grid.flat, summaries.items(), strict=True):
        for index, (method, table) in enumerate(by_method.items()):
            x = np.arange(len(table)) + 0.16 * (index - (len(by_method) - 1) / 2)
            style: dict[str, Any] = {"color": get_colour(method), "linewidth": 1.2}
            axes.vlines(x, 100 * table.low, 100 * table.high, **style)
            face = "white" if index % 2 else None
            axes.plot(
                x,
                100 * table.value,
                "o-" if joined else "o",
                label=get_display_name(method),
                mfc=face,
                zorder=3,
                **style,
            )
        axes.set_xticks(
            range(len(table)), [v if isinstance(v, str) else f"{v:g}" for v in table.index]
        )
        axes.set_xlabel(setting)
    grid[0, 0].set_ylabel(label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def plot_fractions(table: pd.DataFrame, label: str) -> Figure:
    """Plot a stacked bar for each row of fractions."""
    figure, axes = create_figure(1.2 + 0.3 * len(table))
    left = np.zeros(len(table))
    for name, colour in zip(table.columns, SHADES, strict=False):
        widths = 100 * table[name].to_numpy()
        bars = axes.barh(range(len(table)), widths, left=left, color=colour, label=name)
        numbers = [f"{width:.0f}" if width >= 6 else "" for width in widths]
        axes.bar_label(bars, numbers, label_type="center", size="small")
        left += widths
    axes.set_yticks(range(len(table)), table.index, size="small")
    axes.set(xlabel=label, xlim=(0, 100), ylim=(len(table) - 0.5, -0.5))
    axes.grid(False)
    figure.legend(loc="outside upper center", ncols=len(table.columns))
    return figure
