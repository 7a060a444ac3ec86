"""Colour-based segmentation of ink, colour charts and lesions in dermoscopic images."""

import numpy as np
from scipy import ndimage
from skimage import color, filters, morphology

from oodlib._core.validation import check_choice
from oodlib.gorilla.counterfactuals import normalise_alpha

# Each ink's direction from the skin colour in CIELAB, and the detection threshold along it.
_INKS = {
    "purple": ((0, 0.3, -0.95), 8),
    "green": ((0, -0.8, -0.6), 8),
    "red": ((0, 0.97, -0.25), 10),
    "black": ((-0.9, 0, -0.45), 12),
}
_MIN_CHART_CONTRAST = 16


def ink_cover(pixels: np.ndarray, lesion: np.ndarray, colour: str) -> np.ndarray:
    """Segment ink of one colour, with a soft mask that preserves its texture and edges.

    Args:
        pixels: (size, size, 3) uint8.
        lesion: (size, size) boolean mask of the lesion, which is excluded.
        colour: ``purple``, ``green``, ``red`` or ``black``.

    Returns:
        (size, size) alpha mask: 0 off the ink, and with a mean of 1 on it.

    Raises:
        ValueError: ``colour`` is unknown.
    """
    check_choice("colour", colour, _INKS)
    direction, threshold = _INKS[colour]
    skin = segment_skin(pixels, lesion)
    if not skin.any():
        return np.zeros(lesion.shape)
    projection = color.rgb2lab(pixels) @ direction
    # High-pass filter: illumination has a lower spatial frequency than ink.
    projection[~skin] = np.median(projection[skin])
    coarse = ndimage.zoom(projection, 32 / len(projection), order=1)
    background = ndimage.median_filter(coarse, 15, mode="reflect")
    strength = projection - ndimage.zoom(background, len(projection) / 32, order=1)
    markers = _remove_small_components((strength > threshold) & skin, min_area=0.001)
    if colour == "black":  # hairs and rulers are also black, but thinner
        markers = ndimage.binary_opening(markers, morphology.disk(max(1, len(markers) // 100)))
    ink = ndimage.binary_propagation(markers, mask=(strength > threshold / 2) & skin)
    if not ink.any():
        return np.zeros(lesion.shape)
    # Above its typical strength ink is opaque, and a larger colour shift would only saturate.
    return normalise_alpha(ink * strength.clip(max=np.quantile(strength[ink], 0.6)))


def chart_cover(pixels: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    """Segment colour charts: convex regions that contrast with the skin around the lesion.

    Args:
        pixels: (size, size, 3) uint8.
        lesion: (size, size) boolean mask of the lesion, which is excluded.

    Returns:
        (size, size) alpha mask: 1 on a chart, and 0 elsewhere.
    """
    lab, skin = color.rgb2lab(pixels), segment_skin(pixels, lesion)
    border = skin & (ndimage.distance_transform_edt(~lesion) < 0.1 * len(pixels))
    if not border.any():
        return np.zeros(lesion.shape)
    # Lightness is down-weighted, because shading also changes it.
    contrast = np.linalg.norm((lab - np.median(lab[border], axis=0)) * [0.5, 1, 1], axis=2)
    footprint = morphology.disk(max(1, len(pixels) // 64))
    opened = ndimage.binary_opening((contrast > _MIN_CHART_CONTRAST) & skin, footprint)
    charts = morphology.convex_hull_object(_remove_small_components(opened, min_area=0.01))
    return (charts & ~lesion).astype(float)


def lesion_mask(pixels: np.ndarray) -> np.ndarray:
    """Segment the lesion as the most central dark region, for datasets without masks.

    Args:
        pixels: (size, size, 3) uint8.

    Returns:
        (size, size) boolean mask.
    """
    size = len(pixels)
    blue = ndimage.gaussian_filter(pixels[..., 2].astype(float), size / 100)
    radius = np.hypot(*np.indices(blue.shape) / size - 0.5)
    dark = (blue < filters.threshold_otsu(blue[radius < 0.35])) & (radius < 0.48)
    labels, _ = ndimage.label(dark)
    centrality = np.bincount(labels.ravel(), (dark * np.exp(-((radius / 0.15) ** 2))).ravel())
    return np.asarray(ndimage.binary_fill_holes(dark & (labels == centrality.argmax())))


def segment_skin(pixels: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    """Return the mask of all pixels but the lesion, the lens's vignette and a margin round both."""
    dark = pixels.max(axis=2) < 60
    corners = np.zeros_like(dark)
    corners[:: len(dark) - 1, :: len(dark) - 1] = True
    excluded = lesion | ndimage.binary_propagation(corners & dark, mask=dark)
    return np.asarray(~ndimage.binary_dilation(excluded, iterations=max(1, len(dark) // 40)))


def _remove_small_components(mask: np.ndarray, min_area: float) -> np.ndarray:
    """Return the connected components that occupy at least ``min_area`` of the image."""
    labels, _ = ndimage.label(mask)
    return np.asarray(mask & (np.bincount(labels.ravel())[labels] >= min_area * mask.size))
