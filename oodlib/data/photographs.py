"""Openly licensed photographs that scikit-image ships, for figures that may be published."""

from functools import partial

import skimage.data
from PIL import Image

from oodlib.data.images import Images, hash_read_pixels

CREDIT = (
    "Photographs from scikit-image: cat by Stéfan van der Walt, espresso by Rachel Michetti, "
    "retina by Mikael Häggström and gravel by CC0Textures (all CC0); "
    "galaxies by NASA (public domain)."
)
PORTRAIT_CREDIT = (
    "Photographs from scikit-image: cat by Stéfan van der Walt and espresso by Rachel Michetti "
    "(CC0); rocket by SpaceX and astronaut by NASA (public domain)."
)
_LOADERS = {
    "cat": "chelsea",
    "espresso": "coffee",
    "galaxies": "hubble_deep_field",
    "retina": "retina",
    "gravel": "gravel",
    "rocket": "rocket",
    "astronaut": "astronaut",
}


def load_photographs() -> Images:
    """Return two ImageNet-class photographs (cat, espresso) and three OOD ones."""
    return _load_images(["cat", "espresso", "galaxies", "retina", "gravel"])


def load_object_photographs() -> Images:
    """Return four photographs of a foreground object, whose ids are the class names."""
    return _load_images(["cat", "espresso", "rocket", "astronaut"])


def _load_images(names: list[str]) -> Images:
    return Images(names, _read_image, partial(hash_read_pixels, _read_image))


def _read_image(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, _LOADERS[name])()).convert("RGB")
