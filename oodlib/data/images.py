"""An ordered set of images, from files or from a torch Dataset."""

import hashlib
import os
import unicodedata
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from oodlib._core.storage import StrPath
from oodlib._core.validation import check_range
from oodlib.data.files import FileReader, is_image_file, iter_files, scan_files
from oodlib.data.pixels import DEFAULT_DECODING, PUBLISHED_DECODING, Decoding, convert_to_rgb

# A PIL image, or the array or tensor that a user's Dataset yields.
ImageLike = Any


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """A lazily decoded sequence of images with ids and labels, usable as a torch Dataset.

    Indexing returns ``(image, label)``, with label -1 if ``labels`` is None.

    Attributes:
        ids: An id for each image. For files, the path relative to the root directory.
        read: Maps an id to its image.
        fingerprint: Maps an id to a SHA-256 digest of the image's content.
        labels: Class indices, shape ``(n_images,)``, or None.
        classes: The class names in index order, if known.
        get_group: Maps an id to its group (patient, video, source image) or None. The images of a
            group are not independent, so they stay in one split.
        decoding: The settings for decoding files to pixels.
        transform: The ``transform`` of the source Dataset, if any.
        ignored_files: The files in the root directory that are not images.
    """

    ids: Sequence[str]
    read: Callable[[str], ImageLike]
    fingerprint: Callable[[str], bytes]
    labels: np.ndarray | None = None
    classes: Sequence[str] = ()
    get_group: Callable[[str], str | None] | None = None
    decoding: Decoding = DEFAULT_DECODING
    transform: Callable[[ImageLike], ImageLike] | None = None
    ignored_files: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[ImageLike, int]:
        return self.read(self.ids[index]), -1 if self.labels is None else int(self.labels[index])

    def __repr__(self) -> str:
        return f"Images({len(self)} images, {len(self.classes)} classes)"

    def digests(self) -> list[bytes]:
        """Hash the current content of each image, in parallel.

        Returns:
            One SHA-256 digest per image.
        """
        blocks = [self.ids[start : start + 256] for start in range(0, len(self), 256)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            hashed = pool.map(lambda block: [self.fingerprint(name) for name in block], blocks)
            return [digest for block in hashed for digest in block]

    def pictures(self) -> list[ImageLike]:
        """Decode all images into memory, in parallel.

        Returns:
            The images, in order.

        Raises:
            ValueError: A file cannot be decoded.
        """
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(self.read, self.ids))

    def faults(self) -> dict[str, str]:
        """Decode every image, and report the failures.

        Returns:
            The error message of each unreadable image, by id.
        """

        def get_error(name: str) -> str:
            try:
                self.read(name)
            except ValueError as error:
                return str(error)
            return ""

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            errors = zip(self.ids, pool.map(get_error, self.ids), strict=True)
            return {name: message for name, message in errors if message}

    def checksum(self) -> str:
        """Hash the content of all images, in order.

        Returns:
            A hexadecimal SHA-256 digest.
        """
        return hashlib.sha256(b"".join(self.digests())).hexdigest()

    def take(self, indices: Iterable[int]) -> Self:
        """Select images by index.

        Args:
            indices: The indices to select, in output order.

        Returns:
            The selected images with their labels.
        """
        rows = list(indices)
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, ids=[self.ids[row] for row in rows], labels=labels)

    def with_decoding(self, decoding: Decoding) -> Self:
        """Change how files are decoded.

        Args:
            decoding: The new settings.

        Returns:
            A copy that uses ``decoding``, or ``self`` if the images are not untransformed files.
        """
        if not isinstance(self.read, FileReader):
            return self
        return replace(self, read=replace(self.read, decoding=decoding), decoding=decoding)

    def of_classes(self, classes: Sequence[str]) -> Self:
        """Select the images of some classes.

        Args:
            classes: The class names to keep, in their new index order.

        Returns:
            The selected images, relabelled.

        Raises:
            ValueError: The images are unlabelled, or a name in ``classes`` is unknown.
        """
        label_by_name = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in classes if name not in label_by_name]:
            raise ValueError(f"invalid classes: the images have no class {unknown[0]!r}")
        renumbered = np.full(len(self.classes), -1)
        renumbered[[label_by_name[name] for name in classes]] = range(len(classes))
        labels = renumbered[self._require_labels()]
        return replace(self, labels=labels, classes=classes).take(np.flatnonzero(labels >= 0))

    def few_shot(self, shots: int, seed: int) -> Self:
        """Sample the same number of images from each class, without replacement.

        A class's sample is independent of the other classes. For one seed, a smaller sample is a
        subset of a larger one.

        Args:
            shots: The number of images per class.
            seed: The random seed.

        Returns:
            The sampled images, ordered by class.

        Raises:
            ValueError: The images are unlabelled, or ``shots`` is below 1 or above a class's size.
        """
        labels, indices = self._require_labels(), []
        for label, name in enumerate(self.classes):
            rows = np.flatnonzero(labels == label)
            check_range(f"shots for class {name!r}", shots, 1, len(rows))
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            indices += rng.permutation(rows)[:shots].tolist()
        return self.take(indices)

    def first_of_each(self, count: int) -> Self:
        """Select the first images of each class.

        Args:
            count: The maximum number of images per class.

        Returns:
            The selected images, in their original order.
        """
        labels = np.asarray(self.labels)
        order = np.argsort(labels, kind="stable")
        rank_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        return self.take(np.sort(order[rank_in_class < count]))

    def _require_labels(self) -> np.ndarray:
        if self.labels is None or not self.classes:
            raise ValueError("the images have no classes; use one subdirectory per class")
        return self.labels

    def edited(self, edit: Callable[[ImageLike], ImageLike], tag: str | None = None) -> Self:
        """Apply a function to each image when it is read.

        Args:
            edit: Maps an image to its transformed copy.
            tag: A string that identifies ``edit`` and all its settings, and changes whenever they
                do. With it, digests derive from the source digests and the tag, which is faster
                than the default of hashing the transformed pixels.

        Returns:
            The transformed images, with the same ids and labels.
        """
        read = partial(_read_edited, self.read, edit)
        if tag is None:
            return replace(self, read=read, fingerprint=partial(hash_read_pixels, read))
        return replace(self, read=read, fingerprint=partial(_hash_tagged, self.fingerprint, tag))


def load_benchmark_files(
    root: Path, ids: Sequence[str], labels: np.ndarray | None = None, classes: Sequence[str] = ()
) -> Images:
    """Return files under ``root``, decoded as in published work: without colour management."""
    reader = FileReader(root.absolute(), PUBLISHED_DECODING)
    return Images(ids, reader, reader.hash_image, labels, classes, decoding=reader.decoding)


def read_files(
    root: Path,
    names: Sequence[str],
    class_names: Sequence[str] = (),
    groups: Sequence[str] = (),
    decoding: Decoding = DEFAULT_DECODING,
) -> Images:
    """Return a user's files under ``root``, with an image for each page.

    ``class_names`` and ``groups`` hold one value for each file. Names that differ only in letter
    case or Unicode normalisation are merged into one class, under the first spelling.
    """
    ids, reader = scan_files(root, names, decoding)
    group_by_file = dict(zip(names, groups, strict=False))

    def get_group(image_id: str) -> str | None:
        name = reader.get_file_name(image_id)
        if group := group_by_file.get(name):
            return normalise_name(group)
        return reader.hash_image(name).hex() if image_id in reader.pages else None

    images = Images(ids, reader, reader.hash_image, get_group=get_group, decoding=decoding)
    if not class_names:
        return images
    spellings = {normalise_name(name): name for name in reversed(dict.fromkeys(class_names))}
    merged_names = [spellings[normalise_name(name)] for name in class_names]
    classes, labels = np.unique(merged_names, return_inverse=True)
    file_indices = np.cumsum([reader.get_file_name(image_id) == image_id for image_id in ids]) - 1
    return replace(images, labels=labels[file_indices], classes=classes.tolist())


def infer_bit_depth(images: Images) -> Images:
    """Return ``images`` with one inferred ``bit_depth`` for all files, unless it is already set."""
    if images.decoding.bit_depth or not isinstance(images.read, FileReader):
        return images
    return images.with_decoding(replace(images.decoding, bit_depth=images.read.infer_bit_depth()))


def normalise_name(name: str) -> str:
    """Return the form in which class and group names are compared."""
    # macOS stores an accent as a separate code point.
    return unicodedata.normalize("NFC", name).casefold().strip()


def from_folder(folder: StrPath, labelled: bool = True, bit_depth: int | None = None) -> Images:
    """Load every image under a directory.

    Hidden and system files are skipped. A warning lists the other files that are not images.

    Args:
        folder: The root directory. Its subdirectories are classes, numbered in sorted order.
            Without subdirectories, the images are unlabelled.
        labelled: If False, subdirectories are searched but do not define classes.
        bit_depth: The significant bits of 16-bit files that declare none. By default, the smallest
            of 8, 10, 12, 14 and 16 that fits all of them.

    Returns:
        The images sorted by path, one for each page of a multi-page file.

    Raises:
        FileNotFoundError: ``folder`` is not a directory.
        ValueError: ``folder`` contains no images, or has both class subdirectories and top-level
            images, or ``bit_depth`` is not from 1 to 16.
    """
    images = scan_directory(folder, labelled, bit_depth)
    if ignored := images.ignored_files:
        examples = ", ".join(map(repr, ignored[:5])) + ", ..." * (len(ignored) > 5)
        warnings.warn(
            f"{len(ignored):,} files in {folder} are not images: {examples}", stacklevel=2
        )
    return images


def scan_directory(directory: StrPath, labelled: bool, bit_depth: int | None) -> Images:
    """Return the result of :func:`from_folder`, without the warning about ``ignored_files``."""
    root = Path(directory).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"expected a directory, got {str(root)!r}")
    is_image = {path.relative_to(root).as_posix(): is_image_file(path) for path in iter_files(root)}
    names = sorted(name for name in is_image if is_image[name])
    if not names:
        raise ValueError(f"{root} contains no images")
    top_level_names = [name for name in names if "/" not in name]
    labelled = labelled and len(top_level_names) < len(names)
    if labelled and top_level_names:
        raise ValueError(
            f"{root} has class subdirectories, but {top_level_names[0]!r} is in none of them; "
            "move it into one"
        )
    class_names = [name.partition("/")[0] for name in names] if labelled else []
    images = read_files(root, names, class_names, decoding=Decoding(bit_depth=bit_depth))
    ignored_files = [name for name in is_image if not is_image[name]]
    return replace(infer_bit_depth(images), ignored_files=ignored_files)


def convert_to_images(source: Any, repeatable: bool = True) -> Images:
    """Return a directory, an image file, one image in memory or a Dataset as :class:`Images`."""
    if isinstance(source, Images):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            return infer_bit_depth(read_files(path.parent, [path.name]))
        return from_folder(path)
    return wrap_dataset([source] if _is_single_image(source) else source, repeatable)


def _is_single_image(source: Any) -> bool:
    """Return whether ``source`` is one image rather than a sequence of images."""
    if isinstance(source, Image.Image):
        return True
    if not str(getattr(source, "dtype", "")).endswith("uint8"):
        return False
    is_channels_first = not isinstance(source, np.ndarray) and len(source) in (1, 3, 4)
    return source.ndim == 2 or (source.ndim == 3 and (source.shape[2] <= 4 or is_channels_first))


def wrap_dataset(dataset: Any, repeatable: bool = True) -> Images:
    """Wrap a torch Dataset whose items are images or ``(image, label)`` pairs.

    With ``repeatable``, reading an item whose pixels have changed raises ``ValueError``.
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ValueError(f"images must be a path or a Dataset, got {type(dataset).__name__}")
    digests, labels = {}, []
    for index in range(len(dataset)):
        image, label = _split_item(dataset[index])
        digests[str(index)] = _hash_pixels(image)
        labels.append(label)

    def read_item(name: str) -> ImageLike:
        image, _ = _split_item(dataset[int(name)])
        if repeatable and _hash_pixels(image) != digests[name]:
            raise ValueError(
                f"item {name} of the dataset changes between reads, so it cannot be cached; "
                "remove the random augmentation or pass cache=False"
            )
        return image

    targets = None if any(label is None for label in labels) else np.asarray(labels)
    classes, transform = getattr(dataset, "classes", ()), _find_transform(dataset)
    ids = list(digests)
    return Images(ids, read_item, digests.__getitem__, targets, classes, transform=transform)


def _find_transform(dataset: Any) -> Callable[[ImageLike], ImageLike] | None:
    if callable(transform := getattr(dataset, "transform", None)):
        return transform
    if hasattr(dataset, "dataset"):  # a Subset
        return _find_transform(dataset.dataset)
    return _find_transform(dataset.datasets[0]) if hasattr(dataset, "datasets") else None


def hash_read_pixels(read: Callable[[str], ImageLike], name: str) -> bytes:
    """Return a digest of the pixels of ``read(name)``, for an image that has no file."""
    return _hash_pixels(read(name))


def _read_edited(
    read: Callable[[str], ImageLike], edit: Callable[[ImageLike], ImageLike], name: str
) -> ImageLike:
    return edit(read(name))


def _split_item(item: Any) -> tuple[ImageLike, Any]:
    image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
    return convert_to_rgb(image) if isinstance(image, Image.Image) else image, label


def _hash_pixels(image: ImageLike) -> bytes:
    pixels = np.asarray(image)
    if pixels.dtype.kind != "f" and pixels.dtype != np.uint8:
        raise ValueError(
            f"expected a PIL image or a uint8 or float tensor, got {type(image).__name__} "
            f"of {pixels.dtype}"
        )
    return hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()).digest()


def _hash_tagged(fingerprint: Callable[[str], bytes], tag: str, name: str) -> bytes:
    return hashlib.sha256(fingerprint(name) + tag.encode()).digest()
