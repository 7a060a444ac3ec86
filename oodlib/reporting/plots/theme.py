"""The style of all figures: one colour per method, and a width that suits a phone."""

from collections.abc import Iterable
from typing import Any

import seaborn as sns
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib_inline.backend_inline import set_matplotlib_formats

from oodlib.reporting.display_names import CLIP_FAMILIES, FAMILIES

WIDTH = 5.5
# From Okabe and Ito's and Paul Tol's colour-blind safe palettes. Methods are always named too.
ID_COLOUR, OOD_COLOUR, INK = "#0072b2", "#e69f00", "#333333"
_HUES = ("#0072b2", "#d55e00", "#aa4499", "#117733", "#332288", "#882255", "#c48800", "#555555")
# Light enough for black labels, in stacked bars and segmentations.
SHADES = (
    *("#56b4e9", "#e69f00", "#cc79a7", "#009e73", "#f0e442"),
    *("#6a5acd", "#d55e00", "#bbbbbb", "#99dd99", "#884422"),
)
_FAMILY_COLOURS = dict(zip(FAMILIES, _HUES, strict=True))
_METHOD_COLOURS = (
    {
        name: to_hex(tuple(channel + (1 - channel) * 0.04 * index for channel in to_rgb(hue)))  # type: ignore[arg-type]
        for family, hue in _FAMILY_COLOURS.items()
        for index, name in enumerate(FAMILIES[family])
    }
    | {
        name: hue
        for family, hue in zip(CLIP_FAMILIES.values(), (INK, *_HUES[:3]), strict=True)
        for name in family
    }
)


def use_theme() -> None:
    """Set the book's style. Figures have a white background, which is legible on a dark page."""
    set_matplotlib_formats("retina")
    settings = {
        "figure.constrained_layout.use": True,
        "figure.dpi": 100,
        "savefig.dpi": 200,
        "grid.color": "#e6e6e6",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.parse_math": False,  # a $ in a file or class name is just text
    }
    sns.set_theme("notebook", "whitegrid", "colorblind", "DejaVu Sans", rc=settings)


def create_figure(height: float, *grid: int, **sharing: Any) -> tuple[Figure, Any]:
    """Return a figure of the book's width, and its axes. It is displayed only if it ends a cell."""
    figure = Figure((WIDTH, height))
    return figure, figure.subplots(*grid, **sharing)


def get_colour(method: str) -> str:
    """Return a method's shade of its family's hue."""
    return _METHOD_COLOURS.get(method, INK)


def add_family_legend(figure: Figure, methods: Iterable[str]) -> None:
    """Add a legend of these methods' families under the figure."""
    shown = set(methods)
    handles = [
        Line2D([], [], color=hue, marker="s", linestyle="", label=family)
        for family, hue in _FAMILY_COLOURS.items()
        if shown & set(FAMILIES[family])
    ]
    if handles:
        figure.legend(
            handles=handles, loc="outside lower center", ncols=4, handletextpad=0, columnspacing=0.6
        )
