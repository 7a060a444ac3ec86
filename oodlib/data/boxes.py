"""Images with bounding-box annotations."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from oodlib.data.images import Images


class Objects(NamedTuple):
    """The annotated objects of one image.

    Attributes:
        names: The class name of each object.
        boxes: (left, top, right, bottom) in pixels, shape ``(n_objects, 4)``.
        ignored: Whether evaluation ignores each object, such as a crowd, shape ``(n_objects,)``.
    """

    names: list[str]
    boxes: np.ndarray
    ignored: np.ndarray

    @classmethod
    def from_rows(cls, annotations: Iterable[tuple[str, Sequence[float], bool]]) -> Self:
        """Create from (name, box, ignored) tuples, dropping the boxes of zero area."""
        rows = list(annotations)
        boxes = np.array([box for _, box, _ in rows], np.float32).reshape(len(rows), 4)
        if not np.isfinite(boxes).all():
            raise ValueError(f"boxes must be finite, got {boxes[~np.isfinite(boxes)][0]}")
        objects = cls([row[0] for row in rows], boxes, np.array([row[2] for row in rows], bool))
        return objects.apply_mask(np.min(boxes[:, 2:] - boxes[:, :2], axis=1) > 0)

    def apply_mask(self, mask: Iterable[bool]) -> Self:
        """Return the objects for which ``mask`` is true."""
        rows = np.flatnonzero(list(mask))
        return type(self)([self.names[row] for row in rows], self.boxes[rows], self.ignored[rows])


@dataclass(frozen=True, eq=False, repr=False)
class Annotated:
    """An object-detection dataset: images with bounding boxes.

    Attributes:
        images: The images.
        objects: For each image, its objects' class ``names``, ``boxes`` and ``ignored`` flags.
            Boxes are (left, top, right, bottom) in pixels, shape ``(n_objects, 4)``.
        classes: The class names, in index order.
    """

    images: Images
    objects: Sequence[Objects]
    classes: Sequence[str]

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"Annotated({len(self)} images, {len(self.classes)} classes)"

    def labels(self, row: int) -> np.ndarray:
        """Return the class indices of one image's objects.

        Args:
            row: The index of the image.

        Returns:
            Indices into ``classes``, shape ``(n_objects,)``.
        """
        return np.array([self.classes.index(name) for name in self.objects[row].names], np.int64)

    def counts(self) -> dict[str, int]:
        """Count the boxes of each class.

        Returns:
            The number of boxes by class name, including ignored boxes.
        """
        box_counts = Counter(name for objects in self.objects for name in objects.names)
        return {name: box_counts[name] for name in self.classes}

    def take(self, indices: Iterable[int]) -> Self:
        """Select images by index.

        Args:
            indices: The indices to select, in output order.

        Returns:
            The selected images with their objects.
        """
        rows = list(indices)
        return replace(self, images=self.images.take(rows), objects=[self.objects[r] for r in rows])

    def of_classes(self, classes: Sequence[str]) -> Self:
        """Restrict the annotations to some classes.

        Args:
            classes: The class names to keep, in their new index order.

        Returns:
            The same images, with only the objects of ``classes``.
        """
        filtered = [
            item.apply_mask(name in classes for name in item.names) for item in self.objects
        ]
        return replace(self, objects=filtered, classes=list(classes))

    def without(self, classes: Sequence[str]) -> Images:
        """Select the images that have no object of some classes, for use as an OOD set.

        Args:
            classes: The class names to exclude.

        Returns:
            The remaining images, without annotations.

        Raises:
            ValueError: A name in ``classes`` is not a class of this dataset.
        """
        if unknown := [name for name in classes if name not in self.classes]:
            raise ValueError(f"invalid classes: the dataset has no class {unknown[0]!r}")
        is_disjoint = (set(classes).isdisjoint(objects.names) for objects in self.objects)
        return self.images.take(np.flatnonzero(list(is_disjoint)))

    def digests(self) -> list[bytes]:
        """Hash each image together with its class names and boxes.

        Returns:
            One SHA-256 digest per image.
        """
        return [
            hashlib.sha256(digest + repr(objects.names).encode() + objects.boxes.tobytes()).digest()
            for digest, objects in zip(self.images.digests(), self.objects, strict=True)
        ]

    def checksum(self) -> str:
        """Hash all images and their objects, in order.

        Returns:
            A hexadecimal SHA-256 digest.
        """
        return hashlib.sha256(b"".join(self.digests())).hexdigest()
