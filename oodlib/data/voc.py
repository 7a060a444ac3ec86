"""Selection of single-class PASCAL VOC images, with their boxes."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from oodlib._core.storage import get_data_root
from oodlib.data.formats import read_voc_objects
from oodlib.data.images import Images

_DISPLAY_NAMES = {
    "diningtable": "dining table",
    "pottedplant": "potted plant",
    "tvmonitor": "TV monitor",
}


class Annotation(NamedTuple):
    """An image's (width, height), class names, and (left, top, right, bottom) boxes."""

    size: tuple[int, int]
    names: list[str]
    boxes: np.ndarray


def read_annotation(image_id: str) -> Annotation:
    """Return the VOC annotation of ``image_id``."""
    size, objects = read_voc_objects(get_data_root() / image_id)
    return Annotation(size, objects.names, objects.boxes)


def select_single_class(images: Images, count: int) -> tuple[Images, list[str], list[Annotation]]:
    """Return the first ``count`` single-class images, their class names and annotations."""
    candidates = ((row, read_annotation(name)) for row, name in enumerate(images.ids))
    selected = dict(islice(((row, a) for row, a in candidates if len(set(a.names)) == 1), count))
    class_names = [_DISPLAY_NAMES.get(item.names[0], item.names[0]) for item in selected.values()]
    return images.take(selected), class_names, list(selected.values())
