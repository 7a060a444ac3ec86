"""Thumbnails with captions, as HTML, in which a browser renders a name in any script."""

import base64
import io
from collections.abc import Mapping
from pathlib import PurePosixPath

import jinja2
import numpy as np
from IPython.display import HTML
from PIL import Image

from oodlib.own.collection import Collection

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("oodlib.own", "."), autoescape=True)
_THUMBNAIL_SIZE = 200, 200
_SAMPLE_COUNT = 5


def show_samples(collection: Collection) -> HTML:
    """Return five evenly spaced images of each set."""
    rows_by_set = collection.table.groupby("set", sort=False).indices
    return render_galleries(
        collection,
        {
            str(name): dict.fromkeys(
                np.asarray(rows)[np.linspace(0, len(rows) - 1, _SAMPLE_COUNT, dtype=int)], ""
            )
            for name, rows in rows_by_set.items()
        },
    )


def render_galleries(collection: Collection, notes: Mapping[str, Mapping[int, str]]) -> HTML:
    """Return, under each heading, the images of these rows with their notes and file names."""

    def describe_image(row: int, note: str) -> dict[str, str]:
        image = collection.images[row][0].copy()
        image.thumbnail(_THUMBNAIL_SIZE, Image.Resampling.BICUBIC)
        image.save(file := io.BytesIO(), "JPEG", quality=85)
        name = get_file_name(collection.table.path.iloc[row])
        return {"name": name, "note": note, "jpeg": base64.b64encode(file.getvalue()).decode()}

    galleries = {
        heading: [describe_image(row, note) for row, note in items.items()]
        for heading, items in notes.items()
    }
    return HTML(TEMPLATES.get_template("gallery.html").render(galleries=galleries))


def get_file_name(path: str) -> str:
    """Return a path without its directories, whose names may be private."""
    return PurePosixPath(path).name
