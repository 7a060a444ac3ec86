"""The ``demo`` dermoscopy dataset: synthetic lesions, some with ink or a colour chart."""

import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from oodlib.data.artefacts import Marked
from oodlib.data.images import Images, hash_read_pixels
from oodlib.data.scenes import DemoSet

_IMAGE_SIZE = 128
_COLOURS = {
    ("ink", "purple"): (95, 55, 150),
    ("ink", "red"): (200, 45, 70),
    ("chart", "orange"): (235, 135, 40),
    ("chart", "blue"): (30, 140, 205),
}
# Six of every ten scenes are artefact-free.
_ANNOTATIONS = [*[("none", "")] * 6, *_COLOURS]


@dataclass(frozen=True)
class DemoLesions(DemoSet):
    """Synthetic lesions. Malignant ones are darker on average, with a more irregular border."""

    terms: ClassVar[str] = "generated"

    def load(self, split: str) -> Images:
        return _attach_renderer(super().load(split), output_index=0)

    def load_marked(self) -> Marked:
        """Return the scenes with their artefact annotations and lesion masks."""
        images = self.load("all")
        artefacts, colours = np.array([_get_annotation(name) for name in images.ids]).T
        masks = _attach_renderer(images, output_index=1)
        return Marked(images, artefacts, colours, np.array(images.ids), masks)


def _attach_renderer(images: Images, output_index: int) -> Images:
    """Return ``images`` rendered as scenes (``output_index=0``) or as lesion masks (1)."""

    def render_image(name: str) -> Image.Image:
        return _render_scene(name)[output_index]

    return replace(images, read=render_image, fingerprint=partial(hash_read_pixels, render_image))


def _get_annotation(name: str) -> tuple[str, str]:
    return _ANNOTATIONS[int(name[-3:]) % len(_ANNOTATIONS)]


def _render_scene(name: str) -> tuple[Image.Image, Image.Image]:
    """Return the scene and the lesion mask, seeded by ``name``."""
    rng, is_malignant = np.random.default_rng(zlib.crc32(name.encode())), "malignant" in name
    scene = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), _perturb_rgb(rng, (205, 170, 155), 22))
    mask = Image.new("RGB", scene.size)

    angles = np.linspace(0, 2 * np.pi, 24)
    radii = rng.uniform(12, 32) * (1 + rng.normal(0, 0.2 if is_malignant else 0.05, len(angles)))
    offsets = radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    outline = (_IMAGE_SIZE / 2 + offsets).ravel().tolist()
    lesion_colour = _perturb_rgb(rng, (115, 70, 55) if is_malignant else (165, 105, 75), 18)
    ImageDraw.Draw(scene).polygon(outline, lesion_colour)
    ImageDraw.Draw(mask).polygon(outline, "white")

    canvas, annotation, angle = ImageDraw.Draw(scene), _get_annotation(name), rng.uniform(0, 360)
    # Distractors (freckles, blood spots, hairs), so that artefacts are not trivially detectable.
    for spot in rng.uniform(0, _IMAGE_SIZE, (rng.integers(12), 2)).tolist():
        canvas.circle(spot, rng.uniform(1, 4), _perturb_rgb(rng, (170, 115, 100), 45))
    for endpoints in rng.uniform(-20, _IMAGE_SIZE + 20, (rng.integers(5), 4)).tolist():
        canvas.line(endpoints, _perturb_rgb(rng, (90, 70, 60), 25))
    if annotation[0] == "ink":
        bounds = [15, 15, _IMAGE_SIZE - 15, _IMAGE_SIZE - 15]
        end_angle = angle + rng.uniform(45, 100)
        canvas.arc(bounds, angle, end_angle, _perturb_rgb(rng, _COLOURS[annotation], 8), 5)
    elif annotation[0] == "chart":
        centre = _IMAGE_SIZE / 2 + 70 * np.array([np.cos(angle), np.sin(angle)])
        radius = rng.uniform(22, 32)
        canvas.circle(centre.tolist(), radius, _perturb_rgb(rng, _COLOURS[annotation], 8))
    blurred = np.asarray(scene.filter(ImageFilter.GaussianBlur(1)))
    noisy = blurred + rng.normal(0, 5, (_IMAGE_SIZE, _IMAGE_SIZE, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), mask


def _perturb_rgb(rng: np.random.Generator, rgb: tuple[int, ...], sigma: float) -> tuple[int, ...]:
    perturbed = np.array(rgb) + rng.normal(0, sigma) + rng.normal(0, sigma / 3, 3)
    return tuple(perturbed.clip(0, 255).astype(int).tolist())
