"""Estimates as HTML tables and as text."""

import html
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from IPython.display import HTML

from oodlib.reporting.display_names import get_display_name

TABLE_KEY = (
    "<b>Bold</b> is best; <u>underlined</u> ties with it. Brackets hold 95% confidence intervals."
)


def render_estimates(
    columns: Mapping[str, pd.DataFrame], caption: str = "", missing: str = "not run"
) -> HTML:
    """Return summaries side by side as an HTML table, in per cent.

    Args:
        columns: A summary under each heading. The first gives the order of the rows.
        caption: Plain text above the table.
        missing: The text for a row that a summary lacks.

    Returns:
        The table, with the best result in bold and those tied with it underlined.
    """
    names = dict.fromkeys(name for column in columns.values() for name in column.index)
    cells = [
        {name: _format_cell(row) for name, row in column.iterrows()} for column in columns.values()
    ]
    rows = [(name, [column.get(name, html.escape(missing)) for column in cells]) for name in names]
    key = TABLE_KEY if any("rank" in column for column in columns.values()) else ""
    return _render_table(columns, rows, f"{html.escape(caption)} {key}")


def render_text_table(table: pd.DataFrame, caption: str = "") -> HTML:
    """Return a table of text as HTML, in the style of :func:`render_estimates`.

    Args:
        table: Its cells are escaped.
        caption: Plain text above the table.

    Returns:
        The table.
    """
    rows = [(name, [html.escape(str(cell)) for cell in row]) for name, row in table.iterrows()]
    return _render_table(table.columns, rows, html.escape(caption))


def _render_table(
    headings: Iterable[str], rows: Sequence[tuple[object, list[str]]], caption: str
) -> HTML:
    header = "".join(f"<th>{html.escape(heading)}</th>" for heading in ["", *headings])
    body = "".join(
        f"<tr><th>{html.escape(get_display_name(name))}</th>"
        + "".join(f"<td>{cell}</td>" for cell in cells)
        + "</tr>"
        for name, cells in rows
    )
    return HTML(
        f'<div class="results tex2jax_ignore mathjax_ignore"><p>{caption}</p>'
        f"<div><table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div></div>"
    )


def format_speedups(timings: pd.DataFrame) -> str:
    """Return timings as a Markdown table.

    Args:
        timings: A row for each ``path``, with the seconds of the ``baseline`` and ``ours``.

    Returns:
        The table, with each ratio.
    """
    lines = ["| | The paper's way | Ours | Faster by |", "|---" * 4 + "|"]
    lines += [
        f"| {row['path']} | {row['baseline']:.3g} s | {row['ours']:.3g} s "
        f"| **{row['baseline'] / row['ours']:.0f}×** |"
        for _, row in timings.iterrows()
    ]
    return "\n".join(lines)


def format_estimate(row: "pd.Series[float]", signed: bool = False) -> str:
    """Return an estimate with its interval, in per cent.

    Args:
        row: ``value``, ``low`` and ``high``, as fractions.
        signed: Show a plus sign, as for a difference.

    Returns:
        Text such as ``91.2 [90.1, 92.3]``.
    """
    value, low, high = (format_percent(row[key], signed) for key in ("value", "low", "high"))
    return f"{value} [{low},\N{NO-BREAK SPACE}{high}]"


def _format_cell(row: "pd.Series[float]") -> str:
    if np.isnan(row["value"]):
        return "undefined"
    value = format_percent(row["value"])
    if row.get("rank") == 1:
        value = f"<b>{value}</b>"
    elif row.get("tied"):
        value = f"<u>{value}</u>"
    if np.isnan(row.get("low", np.nan)):
        return value
    return f"{value} <small>[{format_percent(row['low'])}, {format_percent(row['high'])}]</small>"


def format_percent(fraction: float, signed: bool = False) -> str:
    """Return a fraction in per cent, to one decimal.

    Args:
        fraction: The value.
        signed: Show a plus sign, as for a difference.

    Returns:
        Text without the per cent sign.

    Example:
        >>> format_percent(0.9124)
        '91.2'
    """
    return format(100 * fraction, "+z.1f" if signed else "z.1f").replace("-", "\N{MINUS SIGN}")
