"""The same objects composited into matching and mismatched contexts."""

import numpy as np

from oodlib.data import Images, transplant


def in_context(images: Images, per_class: int) -> dict[str, Images]:
    """Composite the centres of labelled images onto backgrounds of their class and of another.

    Both sets have the same foregrounds, backgrounds and seams; only the pairing differs.

    Args:
        images: Labelled images.
        per_class: How many images of each class to use.

    Returns:
        ``familiar_context``, where the background is the next image of the same class, and
        ``strange_context``, where the backgrounds are rotated by half the length of the set.
    """
    subset = images.first_of_each(per_class)
    subset = subset.take(np.argsort(np.asarray(subset.labels), kind="stable"))
    indices = np.arange(len(subset))
    for class_indices in np.split(indices, np.flatnonzero(np.diff(np.asarray(subset.labels))) + 1):
        class_indices[:] = np.roll(class_indices, -1)
    return {
        "familiar_context": transplant(subset, subset.take(indices)),
        "strange_context": transplant(subset, subset.take(np.roll(indices, len(indices) // 2))),
    }
