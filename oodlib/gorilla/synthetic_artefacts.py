"""Synthetic artefacts in random colours, which give OOD training data without annotation."""

import numpy as np
from PIL import Image, ImageDraw

from oodlib.detectors import normal_scores
from oodlib.features.container import Features
from oodlib.features.extraction import extract
from oodlib.features.probe import fit_head
from oodlib.gorilla.counterfactuals import Stack, recolour
from oodlib.gorilla.trained import Scorer


def scribbled(
    clean: Features, region: np.ndarray, seed: int = 0, discs: bool = False
) -> list[Features]:
    """Draw a random artefact on each image in two colours, and extract the features again.

    Args:
        clean: Features of square images, from :func:`oodlib.extract` with channel means.
        region: (3,) mean RGB of the region of interest.
        seed: For the shapes, opacities and colours.
        discs: Whether to draw discs instead of strokes.

    Returns:
        The features with colours near ``region``, and those with uniformly random colours.
    """
    assert clean.source is not None
    rng, alphas, pairs = np.random.default_rng(seed), [], []
    for image in clean.source.images.pictures():
        size, canvas = image.width, Image.new("L", image.size)
        vertices = rng.uniform(0.15, 0.85, 2) + rng.normal(0, 0.15, (4, 2))
        points = [tuple(point) for point in (size * vertices.clip(0.05, 0.95)).tolist()]
        width = round(size * rng.uniform(0.04, 0.1))
        if discs:
            ImageDraw.Draw(canvas).circle(points[0], 1.5 * width, 1)
        else:
            ImageDraw.Draw(canvas).line(points, 1, width, "curve")
        alphas.append(alpha := np.asarray(canvas) * rng.uniform(0.3, 1))
        colours = region + rng.normal(0, 30, 3), rng.uniform(20, 235, 3)
        pairs.append([recolour(np.asarray(image), alpha, colour) for colour in colours])
    layers = {"mean": list(clean.layers["mean"])}
    stacks = (Stack(clean.ids, pixels, alphas) for pixels in zip(*pairs, strict=True))
    return [extract(clean.source.backbone, stack.images(), layers=layers) for stack in stacks]


def scribble_probe(train: Features, region: np.ndarray, seed: int = 0) -> Scorer:
    """Fit a linear probe that separates clean images from those with synthetic artefacts.

    The probe reads the channel means of every extracted layer. A fifth of the images are held out
    to calibrate it.

    Args:
        train: Features of the training images; see :func:`scribbled`.
        region: (3,) mean RGB of the region of interest.
        seed: For the split and the artefacts.

    Returns:
        A function from features to (images,) normal scores, which are higher for ID images.
    """

    def concatenate_means(features: Features) -> np.ndarray:
        return np.hstack([features.layers["mean"][name] for name in train.layers["mean"]])

    is_held_out = np.random.default_rng(seed).permutation(len(train)) % 5 == 0
    clean = train.take(~is_held_out)
    rows = np.vstack([concatenate_means(f) for f in (clean, *scribbled(clean, region, seed))])
    std = rows.std(axis=0) + 1e-3 * rows.std()
    weight, _ = fit_head(Features(rows / std, labels=1 * (np.arange(len(rows)) < len(clean))))
    direction = (weight[1] - weight[0]) / std
    reference = concatenate_means(train.take(is_held_out)) @ direction
    return lambda features: normal_scores(concatenate_means(features) @ direction, reference)
