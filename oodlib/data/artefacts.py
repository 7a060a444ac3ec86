"""Images with per-image artefact annotations."""

__lazy_modules__ = ["sklearn.model_selection"]

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from oodlib.data.images import Images

FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class Marked:
    """A dataset whose artefact-free images are in-distribution (ID) and whose others are OOD.

    Attributes:
        images: The labelled images. An image with an artefact and no class has label -1.
        artefacts: ``none``, ``ink``, ``chart`` or ``stain``, shape ``(n_images,)``.
        colours: The name of each artefact's colour, shape ``(n_images,)``.
        units: Each image's group (patient or lesion), shape ``(n_images,)``. Cross-validation
            and the bootstrap never split a group.
        masks: Segmentation masks, white on the lesion, heart or defect; None if unavailable.
    """

    images: Images
    artefacts: np.ndarray
    colours: np.ndarray
    units: np.ndarray
    masks: Images | None = None

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: Iterable[int]) -> Self:
        """Select images by index.

        Args:
            indices: The indices to select, in output order.

        Returns:
            The selected images with their annotations and masks.
        """
        rows = list(indices)
        masks = None if self.masks is None else self.masks.take(rows)
        annotations = self.artefacts[rows], self.colours[rows], self.units[rows]
        return type(self)(self.images.take(rows), *annotations, masks)

    def fold(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Split the artefact-free images by stratified, grouped five-fold cross-validation.

        Args:
            seed: Seeds 0 to 4 select the folds of one partition, 5 to 9 those of the next.

        Returns:
            The training indices, shape ``(n_train,)``, and the test indices, ``(n_test,)``.
        """
        assert self.images.labels is not None
        repeat, fold = divmod(seed, FOLD_COUNT)
        clean = np.flatnonzero(self.artefacts == "none")
        # Permute the group ids: shuffle=True breaks stratification in some scikit-learn versions.
        _, groups = np.unique(self.units[clean], return_inverse=True)
        groups = np.random.default_rng(repeat).permutation(len(groups))[groups]
        splits = StratifiedGroupKFold(FOLD_COUNT).split(clean, self.images.labels[clean], groups)
        train, test = list(splits)[fold]
        return clean[train], clean[test]
