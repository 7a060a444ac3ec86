"""Eight ImageNet-C-style corruptions, at its five severities."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from oodlib.data.images import Images
from oodlib.data.transforms import apply_jpeg, create_image_generator

_IMAGE_SIZE = 224  # the severities are calibrated for this size


def corrupt(images: Images, seed: int = 0) -> Images:
    """Apply one random ImageNet-C-style corruption to each image, at a random severity.

    Args:
        images: The source images.
        seed: Combined with each image's content to seed its corruption.

    Returns:
        The corrupted images, cropped and resized to 224 x 224 pixels.
    """
    return images.edited(partial(_corrupt_image, seed=seed), tag=f"corrupt {seed}")


def _corrupt_image(image: Image.Image, seed: int) -> Image.Image:
    rng = create_image_generator(image, seed)
    corruption, severities = list(CORRUPTIONS.values())[rng.integers(len(CORRUPTIONS))]
    return corruption(ImageOps.fit(image, (_IMAGE_SIZE,) * 2), rng.choice(severities).item(), rng)


def _wrap_array_function(function: Callable[..., np.ndarray]) -> Callable[..., Image.Image]:
    """Convert a function of arrays with values in [0, 1] to a function of PIL images."""

    def corrupt_image(image: Image.Image, severity: float, rng: np.random.Generator) -> Image.Image:
        pixels = function(np.asarray(image) / 255, severity, rng)
        return Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8))

    return corrupt_image


@_wrap_array_function
def _add_gaussian_noise(pixels: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(pixels, sigma)


@_wrap_array_function
def _add_shot_noise(pixels: np.ndarray, photons: float, rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(pixels * photons) / photons


@_wrap_array_function
def _add_impulse_noise(pixels: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random(pixels.shape) < rate, rng.integers(2, size=pixels.shape), pixels)


@_wrap_array_function
def _reduce_contrast(pixels: np.ndarray, factor: float, rng: Any) -> np.ndarray:
    return factor * pixels + (1 - factor) * pixels.mean(axis=(0, 1))


def _adjust_brightness(image: Image.Image, offset: float, rng: Any) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    value = value.point(lambda level: min(255, round(level + 255 * offset)))
    return Image.merge("HSV", (hue, saturation, value)).convert("RGB")


def _apply_blur(image: Image.Image, sigma: float, rng: Any) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(sigma))


def _apply_pixelation(image: Image.Image, scale: float, rng: Any) -> Image.Image:
    downscaled = image.resize((int(_IMAGE_SIZE * scale),) * 2, Image.Resampling.BOX)
    return downscaled.resize(image.size, Image.Resampling.BOX)


CORRUPTIONS: dict[str, tuple[Callable[..., Image.Image], Sequence[float]]] = {
    "Gaussian noise": (_add_gaussian_noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "shot noise": (_add_shot_noise, (60, 25, 12, 5, 3)),
    "impulse noise": (_add_impulse_noise, (0.03, 0.06, 0.09, 0.17, 0.27)),
    "Gaussian blur": (_apply_blur, (1, 2, 3, 4, 6)),
    "contrast": (_reduce_contrast, (0.4, 0.3, 0.2, 0.1, 0.05)),
    "brightness": (_adjust_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "pixelation": (_apply_pixelation, (0.6, 0.5, 0.4, 0.3, 0.25)),
    "JPEG": (lambda image, quality, rng: apply_jpeg(image, quality), (25, 18, 15, 10, 7)),
}
