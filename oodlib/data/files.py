"""Discovery of image files, and a reader for their pages."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from oodlib.data import pixels
from oodlib.data.pixels import Decoding

_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw")
# Pillow would read only the preview of a raw file.
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys(_RAW_SUFFIXES, "camera raw"),
    **dict.fromkeys((".dcm", ".dicom"), "DICOM"),
    ".jxl": "JPEG XL",
}
_IMAGE_SUFFIXES = {
    *_JPEG_SUFFIXES,
    *_UNSUPPORTED_FORMATS,
    *(".png", ".apng", ".bmp", ".dib", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic"),
    *(".heif", ".hif", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".jp2", ".j2k", ".jpx", ".tga"),
    *(".pcx", ".psd", ".qoi", ".sgi", ".fits"),
}
_SYSTEM_PREFIXES = (
    *(".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini", "Icon\r"),
)


@dataclass(frozen=True)
class FileReader:
    """The ``Images.read`` callable for untransformed files under ``root``.

    Attributes:
        pages: The file and page index of each id that belongs to a multi-page file.
        undeclared_depth_ids: The 16-bit images whose scale ``decoding.bit_depth`` sets.
    """

    root: Path
    decoding: Decoding = pixels.DEFAULT_DECODING
    pages: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    undeclared_depth_ids: tuple[str, ...] = ()

    def __call__(self, image_id: str) -> Image.Image:
        name, page = self.pages.get(image_id, (image_id, None))
        suffix = _get_suffix(name)
        try:
            if suffix in _UNSUPPORTED_FORMATS:
                raise ValueError(f"{_UNSUPPORTED_FORMATS[suffix]} is not supported; export a PNG")
            return pixels.decode_file(self.root / name, page, self.decoding)
        except Exception as error:  # Pillow's plug-ins raise many types on a corrupt file
            format_name = suffix[1:].upper() if suffix in _IMAGE_SUFFIXES else "image"
            raise ValueError(
                f"cannot read the {format_name} file {self.root / image_id}: {error}"
            ) from error

    def get_file_name(self, image_id: str) -> str:
        """Return the path, relative to ``root``, of the file that contains an image."""
        return self.pages[image_id][0] if image_id in self.pages else image_id

    def hash_image(self, image_id: str) -> bytes:
        """Return a SHA-256 digest of the file's content and the id's page suffix, if any."""
        name = self.get_file_name(image_id)
        with open(os.path.join(self.root, name), "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(image_id.removeprefix(name).encode())
        return digest.digest()

    def infer_bit_depth(self) -> int | None:
        """Return the smallest bit depth that fits every 16-bit image of undeclared depth."""
        bit_depth = 0
        for image_id in self.undeclared_depth_ids:
            name, page = self.pages.get(image_id, (image_id, 0))
            with suppress(Exception):  # decoding reports the error later
                bit_depth = max(bit_depth, pixels.measure_bit_depth(self.root / name, page))
            if bit_depth == 16:
                break
        return bit_depth or None


def scan_files(
    root: Path, names: Iterable[str], decoding: Decoding
) -> tuple[list[str], FileReader]:
    """Return an id for each page of these files, and their reader.

    The first page's id is the file name. Later pages are ``NAME#2``, ``NAME#3`` and so on.
    """
    ids, pages, undeclared_depth_ids = [], {}, []
    for name in names:
        headers = _read_headers(root, name)
        for number, (page, has_undeclared_depth) in enumerate(headers, start=1):
            ids.append(name if number == 1 else f"{name}#{number}")
            if len(headers) > 1:
                pages[ids[-1]] = name, page
            if has_undeclared_depth:
                undeclared_depth_ids.append(ids[-1])
    reader = FileReader(root.absolute(), decoding, pages)
    return ids, replace(reader, undeclared_depth_ids=tuple(undeclared_depth_ids))


def iter_files(directory: Path) -> Iterator[Path]:
    """Yield the files at any depth, in sorted order, without hidden and system files."""
    with os.scandir(directory) as entries:
        # A slash marks a directory. Strings use less memory than paths in a large directory.
        names = sorted(
            entry.name + "/" * entry.is_dir()
            for entry in entries
            if not entry.name.startswith(_SYSTEM_PREFIXES)
        )
    for name in names:
        if name.endswith("/"):
            yield from iter_files(directory / name)
        else:
            yield directory / name


def iter_image_files(directory: Path) -> Iterator[Path]:
    """Yield the files at any depth that have an image's extension."""
    return (path for path in iter_files(directory) if _get_suffix(path.name) in _IMAGE_SUFFIXES)


def is_image_file(path: Path) -> bool:
    """Return whether a file has an image's extension or, failing that, an image's signature."""
    if _get_suffix(path.name) in _IMAGE_SUFFIXES:
        return True
    if path.is_file():
        with suppress(Exception), pixels.open_image(path, pixels.SIGNED_FORMATS):
            return True
    return False


def _get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _read_headers(root: Path, name: str) -> list[tuple[int, bool]]:
    """Return each page's index, and whether its bit depth is undeclared."""
    suffix = _get_suffix(name)
    if suffix not in _JPEG_SUFFIXES and suffix not in _UNSUPPORTED_FORMATS:
        # Decoding reports any error later.
        with suppress(Exception), pixels.open_image(root / name) as image:
            headers = []
            for page in pixels.list_pages(image):
                if image.format == "TIFF":  # TIFF pages may differ in sample type
                    image.seek(page)
                headers.append((page, pixels.has_undeclared_depth(image)))
            return headers
    return [(0, False)]
