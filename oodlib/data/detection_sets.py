"""Catalogue entries with bounding-box annotations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from oodlib._core.storage import get_data_root
from oodlib.data import formats
from oodlib.data.boxes import Annotated, Objects
from oodlib.data.full import FullSet
from oodlib.data.images import Images, load_benchmark_files
from oodlib.data.pixels import PUBLISHED_DECODING
from oodlib.data.subset import SubsetSet


@dataclass(frozen=True)
class BoxedSubset(SubsetSet):
    """A subset with one annotation file per image, and no image-level labels."""

    read_objects: Callable[[Path], Objects]

    def load(self, split: str) -> Images:
        files = [name for name in self.list_files(split) if name.endswith(".jpg")]
        return load_benchmark_files(get_data_root(), files)

    def load_annotated(self, split: str) -> Annotated:
        """Return the images of ``split`` with their boxes."""
        root = get_data_root()
        objects = {name: self.read_objects(root / name) for name in self.load(split).ids}
        return formats.load_annotated(root, objects)


def read_voc_objects(image: Path) -> Objects:
    """Return the objects of an image in VOC's directory layout."""
    return formats.read_voc_objects(image)[1]


def read_bdd_objects(image: Path) -> Objects:
    """Return the objects of a BDD100K subset image, from rows of a label and four coordinates."""
    rows = np.loadtxt(image.parents[1] / "boxes" / f"{image.stem}.txt").reshape(-1, 5)
    return Objects.from_rows((formats.BDD_CLASSES[int(label)], box, False) for label, *box in rows)


@dataclass(frozen=True)
class BoxedFullSet(FullSet):
    """An official detection dataset, which requires a manual download.

    Attributes:
        sources: For each split, the image directory and then the annotation files, relative to
            ``directory``.
        reader: Parses those paths.
    """

    sources: Mapping[str, Sequence[str]] = field(default_factory=dict)
    reader: Callable[..., Annotated] = formats.read_coco

    def __post_init__(self) -> None:
        object.__setattr__(self, "splits", tuple(self.sources))

    def list_files(self, split: str | None = None) -> list[str]:
        if split is None:
            return [name for key in self.splits for name in self.list_files(key)]
        self._check_split(split)
        images, *lists = (PurePosixPath(self.directory, name) for name in self.sources[split])
        if missing := [str(name) for name in lists if not (get_data_root() / name).exists()]:
            return missing
        return [f"{images}/{name}" for name in self.load(split).ids]

    def load(self, split: str) -> Images:
        return self.load_annotated(split).images

    def load_annotated(self, split: str) -> Annotated:
        """Return the images of ``split`` with their boxes."""
        self._check_split(split)
        paths = tuple(get_data_root() / self.directory / name for name in self.sources[split])
        mtimes = tuple(path.stat().st_mtime_ns for path in paths[1:])
        return _read_cached(self.reader, paths, mtimes)

    def download_files(self) -> None:
        """Raise with download instructions if files are missing."""
        self._ensure_images()


def read_voc_lists(devkit: Path, *lists: Path) -> Annotated:
    """Return the images of split lists such as ``VOC2007/ImageSets/Main/test.txt``."""
    years = [int(path.parents[2].name.removeprefix("VOC")) for path in lists]
    return formats.read_voc(devkit, lists[0].stem, years)


@lru_cache(maxsize=4)
def _read_cached(
    reader: Callable[..., Annotated], paths: tuple[Path, ...], mtimes: tuple[int, ...]
) -> Annotated:
    # Verification and loading both parse the annotations, which takes many seconds for BDD100K.
    # mtimes is only part of the cache key.
    annotated = reader(*paths)
    return replace(annotated, images=annotated.images.with_decoding(PUBLISHED_DECODING))
