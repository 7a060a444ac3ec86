"""Colour counterfactuals: an artefact recoloured in its image, or composited onto a clean one."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from PIL import Image

from oodlib._core.hashing import hash_arrays
from oodlib.data.images import Images, hash_read_pixels

Colour = Sequence[float] | np.ndarray


def recolour(pixels: np.ndarray, cover: np.ndarray, colour: Colour) -> np.ndarray:
    """Shift the masked pixels so that their mean is ``colour``, preserving their texture.

    Args:
        pixels: (height, width, 3) uint8.
        cover: (height, width) alpha mask. The shift is scaled by it, so a mask whose nonzero
            values average less than 1 gives a partial shift.
        colour: The target RGB, from 0 to 255.

    Returns:
        (height, width, 3) uint8.
    """
    shift = np.asarray(colour) - pixels[cover > 0].mean(axis=0)
    return (pixels + cover[..., None] * shift).round().clip(0, 255).astype(np.uint8)


def select_alpha(alphas: Sequence[np.ndarray], allowed: np.ndarray, image_id: str) -> np.ndarray:
    """Return one alpha mask, clipped to the ``allowed`` pixels; all zeros if none overlaps them.

    A hash of ``image_id`` selects among the masks whose overlap is at least 90% of the maximum.
    """
    overlaps = np.array([allowed[alpha > 0].mean() for alpha in alphas])
    candidates = np.flatnonzero(overlaps >= 0.9 * overlaps.max())
    index = int(candidates[zlib.crc32(image_id.encode()) % len(candidates)])
    return normalise_alpha(alphas[index] * allowed)


def normalise_alpha(alpha: np.ndarray) -> np.ndarray:
    """Return the alpha mask, scaled so that its nonzero values have a mean of 1."""
    return (alpha / alpha[alpha > 0].mean() if alpha.any() else alpha).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Stack:
    """Square images in memory, each with the alpha mask of its artefact.

    Attributes:
        ids: The image ids.
        pixels: A (size, size, 3) uint8 array for each image.
        covers: A (size, size) alpha mask for each image; see :func:`recolour`.
        colour: If set, each artefact is recoloured to this RGB when its image is read.
        solid: Whether to fill the artefact with ``colour`` instead of preserving its texture.

    Example:
        >>> import numpy as np
        >>> from oodlib import gorilla
        >>> stack = gorilla.Stack(["grey"], [np.full((4, 4, 3), 128, np.uint8)], [np.eye(4)])
        >>> stack.areas().tolist()
        [0.25]
        >>> stack.painted(gorilla.INKS["red"]).colours().tolist()
        [[190.0, 60.0, 60.0]]
    """

    ids: Sequence[str]
    pixels: Sequence[np.ndarray]
    covers: Sequence[np.ndarray]
    colour: Colour | None = None
    solid: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> np.ndarray:
        pixels, alpha = self.pixels[row], self.covers[row]
        if self.colour is None:
            return pixels
        if self.solid:
            return np.where(alpha[..., None] > 0, np.round(self.colour).astype(np.uint8), pixels)
        return recolour(pixels, alpha, self.colour)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Select images by index.

        Args:
            rows: Integer indices.

        Returns:
            A stack of those images, in that order.
        """
        pixels, alphas = ([arrays[row] for row in rows] for arrays in (self.pixels, self.covers))
        return replace(self, ids=[self.ids[row] for row in rows], pixels=pixels, covers=alphas)

    def spread(self, count: int) -> Self:
        """Subsample the images at evenly spaced indices.

        Args:
            count: The maximum number of images.

        Returns:
            A stack of those images.
        """
        return self.take(np.linspace(0, len(self) - 1, min(count, len(self)), dtype=int))

    def painted(self, colour: Colour | None) -> Self:
        """Create colour counterfactuals of the images.

        Args:
            colour: The RGB of every artefact, or None for the original images.

        Returns:
            A stack with the same ids, which recolours each image when it is read.
        """
        return replace(self, colour=colour)

    def areas(self) -> np.ndarray:
        """Compute the fraction of each image that its artefact occupies.

        Returns:
            (images,) fractions.
        """
        return np.array([(alpha > 0).mean() for alpha in self.covers])

    def colours(self) -> np.ndarray:
        """Compute the mean RGB of each artefact.

        Returns:
            (artefacts, 3). Images with an empty mask are skipped.
        """
        means = [self[row][a > 0].mean(axis=0) for row, a in enumerate(self.covers) if a.any()]
        return np.reshape(means, (-1, 3))

    def images(self, labels: np.ndarray | None = None, classes: Sequence[str] = ()) -> Images:
        """Convert the stack for feature extraction or display.

        Args:
            labels: (images,) class indices, if known.
            classes: The class names.

        Returns:
            The images, recoloured if ``colour`` is set.
        """
        rows = {image_id: row for row, image_id in enumerate(self.ids)}

        def read_image(image_id: str) -> Image.Image:
            return Image.fromarray(self[rows[image_id]])

        def get_group(image_id: str) -> str:  # counterfactuals of one image share their original
            return hash_arrays(self.pixels[rows[image_id]])

        hash_images = partial(hash_read_pixels, read_image)
        return Images(self.ids, read_image, hash_images, labels, classes, get_group)
