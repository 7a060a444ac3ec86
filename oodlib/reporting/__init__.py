"""Display names, formatted tables and, in ``plots``, figures."""

from oodlib.reporting.display_names import get_display_name
from oodlib.reporting.tables import (
    format_estimate,
    format_percent,
    format_speedups,
    render_estimates,
    render_text_table,
)

__all__ = [
    "format_estimate",
    "format_percent",
    "format_speedups",
    "get_display_name",
    "render_estimates",
    "render_text_table",
]
