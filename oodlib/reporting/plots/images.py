"""Figures made of images."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image, ImageOps

from oodlib.data.images import Images
from oodlib.reporting.plots.theme import ID_COLOUR, SHADES, WIDTH, create_figure

# The VOS paper's colours. The line differs too, for those who cannot tell them apart.
_PREDICTION_STYLES: dict[bool, dict[str, Any]] = {
    True: {"edgecolor": ID_COLOUR, "linestyle": "-", "label": "accepted as a known object (ID)"},
    False: {"edgecolor": "#008a3e", "linestyle": "--", "label": "rejected as unknown (OOD)"},
}


def plot_gallery(sets: Mapping[str, Images], columns: int = 5) -> Figure:
    """Plot a row of evenly spaced images from each set."""
    figure, grid = create_figure(
        WIDTH / (columns + 1) * len(sets), len(sets), columns, squeeze=False
    )
    for row, (name, images) in zip(grid, sets.items(), strict=True):
        for axes, index in zip(
            row, np.linspace(0, len(images) - 1, columns, dtype=int), strict=True
        ):
            axes.imshow(ImageOps.fit(images[index][0], (200, 200)))
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(
            textwrap.fill(name.replace("_", " "), 12), rotation=0, ha="right", va="center"
        )
    return figure


def plot_patch_masks(
    images: Images, captions: Sequence[str], masks: Mapping[str, np.ndarray]
) -> Figure:
    """Plot each image's central square, with a row for each set of masks. True is greyed out."""
    size = WIDTH / (len(images) + 0.25)
    figure, grid = create_figure(0.3 + size * len(masks), len(masks), len(images), squeeze=False)
    for row, (name, by_image) in zip(grid, masks.items(), strict=True):
        for axes, image_id, mask in zip(row, images.ids, by_image, strict=True):
            axes.imshow(ImageOps.fit(images.read(image_id), (224, 224)), extent=(0, 1, 0, 1))
            overlay = np.multiply.outer(mask, [0.55, 0.55, 0.55, 0.82])
            axes.imshow(overlay, extent=(0, 1, 0, 1), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(name, size="small")
    for axes, caption in zip(grid[0], captions, strict=True):
        axes.set_title(textwrap.fill(caption, 16), size="small")
    return figure


def plot_segments(
    images: Images, masks: np.ndarray, headings: Sequence[str], notes: Sequence[Sequence[str]]
) -> Figure:
    """Plot a row for each image: its central square, its segments, and a note on each segment.

    ``masks`` is (images, segments, rows, columns); a pixel goes to the segment with the largest.
    """
    figure, grid = create_figure(
        1.9 * len(images), len(images), 3, width_ratios=[1, 1, 1.25], squeeze=False
    )
    for row, name, parts, heading, lines in zip(
        grid, images.ids, masks, headings, notes, strict=True
    ):
        image = ImageOps.fit(images.read(name), (224, 224))
        smooth = [
            Image.fromarray(part).resize(image.size, Image.Resampling.BILINEAR) for part in parts
        ]
        colours = [to_rgb(SHADES[index % len(SHADES)]) for index in range(len(parts))]
        tint = np.array(colours)[np.array(smooth).argmax(axis=0)]
        row[0].imshow(image)
        row[1].imshow(0.6 * tint + 0.4 * np.asarray(image.convert("L"))[..., None] / 255)
        row[0].set_title(heading, loc="left", size="small").set_in_layout(False)
        handles = [
            Patch(color=colour, label=line) for colour, line in zip(colours, lines, strict=True)
        ]
        row[2].legend(
            handles=handles, loc="center left", fontsize=min(9, 80 / len(handles)),
            handlelength=1, labelspacing=0.25, borderpad=0, borderaxespad=0,
        ).set_in_layout(False)  # fmt: skip
        row[1].set_title(" ", size="small")  # reserves space for the heading, which may be wide
        for axes in row:
            axes.set_axis_off()
    return figure


def plot_detections(images: Images, boxes_by_heading: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot a row of the images for each table of boxes, coloured by its column ``accepted``."""
    pil_images = images.pictures()
    aspect_ratios = [image.width / image.height for image in pil_images]
    height = min(2.5, (WIDTH - 0.5) / sum(aspect_ratios)) + 0.08
    figure, grid = create_figure(
        0.4 + height * len(boxes_by_heading),
        len(boxes_by_heading),
        len(images),
        width_ratios=aspect_ratios,
        squeeze=False,
    )
    for row, (heading, boxes) in zip(grid, boxes_by_heading.items(), strict=True):
        for axes, image_id, image in zip(row, images.ids, pil_images, strict=True):
            axes.imshow(image)
            axes.set(xticks=[], yticks=[])
            for box in boxes[boxes.id == image_id].to_dict("records")[::-1]:
                style, corner = _PREDICTION_STYLES[box["accepted"]], (box["left"], box["top"])
                size = box["right"] - box["left"], box["bottom"] - box["top"]
                axes.add_patch(Rectangle(corner, *size, fill=False, edgecolor="white", lw=2.6))
                axes.add_patch(Rectangle(corner, *size, fill=False, linewidth=1.6, **style))
                axes.text(
                    *corner, box["name"] if box["accepted"] else "OOD", color="white", size=7,
                    va="top", clip_on=True, bbox={"color": style["edgecolor"], "pad": 0.8},
                )  # fmt: skip
        row[0].set_ylabel(heading, size="small")
    handles = [Patch(fill=False, linewidth=1.6, **style) for style in _PREDICTION_STYLES.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, fontsize="small")
    return figure
