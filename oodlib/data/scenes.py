"""The ``demo`` scale: coloured glyphs on crops of scikit-learn's two sample photographs."""

__lazy_modules__ = ["matplotlib", "sklearn.datasets"]

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images

from oodlib._core.validation import check_choice
from oodlib.data.boxes import Annotated, Objects
from oodlib.data.images import Images, hash_read_pixels

GLYPHS = {
    **{"aeroplane": "✈", "anchor": "⚓", "cat": "🐱", "envelope": "✉"},
    **{"scissors": "✂", "star": "★", "telephone": "☎", "umbrella": "☂"},
    **{"cow": "🐮", "heart": "♥", "knight": "♞", "monkey": "🐵"},
    **{"note": "♫", "skull": "☠", "snowflake": "❄", "snowman": "☃"},
    "nothing": "",
}
_IMAGE_SIZE = 224


@dataclass(frozen=True)
class DemoSet:
    """Synthetic scenes, rendered deterministically on access. ``per_class`` sizes each split."""

    name: str
    description: str
    classes: tuple[str, ...]
    per_class: Mapping[str, int]
    scale: ClassVar[str] = "demo"
    terms: ClassVar[str] = "generated, on photographs under CC BY 2.0"

    @property
    def size(self) -> str:
        return f"{len(self.list_files()):,} images"

    def list_files(self, split: str | None = None) -> list[str]:
        if split is not None:
            check_choice(f"split of {self.name}", split, self.per_class)
        return [
            f"{split_name}/{glyph}/{index:03}"
            for split_name, count in self.per_class.items()
            if split in (None, split_name)
            for glyph in self.classes
            for index in range(count)
        ]

    def find_invalid_files(
        self, split: str | None = None, verify_checksums: bool = False
    ) -> list[str]:
        return []

    def load(self, split: str) -> Images:
        ids = self.list_files(split)
        labels = np.repeat(np.arange(len(self.classes)), self.per_class[split])
        fingerprint = partial(hash_read_pixels, _render_image)
        return Images(ids, _render_image, fingerprint, labels, self.classes)

    def load_annotated(self, split: str) -> Annotated:
        """Return the scenes with the bounding box of each glyph."""
        images = self.load(split)
        # Interleave the classes, so that contiguous slices are balanced.
        order = np.arange(len(images)).reshape(len(self.classes), -1).T.ravel()
        images = images.take(order)
        objects = [
            Objects.from_rows([(name.split("/")[1], _render_scene(name)[1], False)])
            for name in images.ids
        ]
        return Annotated(images, objects, self.classes)

    def download_files(self) -> None:
        """Do nothing: the scenes are synthetic."""


def _render_image(name: str) -> Image.Image:
    return _render_scene(name)[0]


def _render_scene(name: str) -> tuple[Image.Image, list[float]]:
    """Return the scene and its glyph's bounding box, seeded by ``name``."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    font_file, photographs = _load_assets()
    photograph = photographs[rng.integers(len(photographs))]
    size = int(rng.integers(100, 300))
    left, top = (int(rng.integers(extent - size)) for extent in photograph.size)
    scene = photograph.resize((_IMAGE_SIZE, _IMAGE_SIZE), box=(left, top, left + size, top + size))

    hue, (x, y) = rng.integers(360), rng.integers(85, _IMAGE_SIZE - 85, size=2).tolist()
    glyph = GLYPHS[name.split("/")[1]]
    font = ImageFont.truetype(font_file, int(rng.integers(120, 170)))
    layout: dict[str, Any] = {"anchor": "mm", "stroke_width": 2}
    colour = f"hsl({hue}, 90%, 60%)"
    ImageDraw.Draw(scene).text((x, y), glyph, fill=colour, font=font, stroke_fill="black", **layout)
    box = np.add(font.getbbox(glyph, **layout), [x, y, x, y])
    return scene, box.clip(0, _IMAGE_SIZE).tolist()


@cache
def _load_assets() -> tuple[Path, list[Image.Image]]:
    font_file = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    return font_file, [Image.fromarray(pixels) for pixels in load_sample_images().images]
