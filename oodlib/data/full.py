"""The ``full`` scale: OpenOOD v1.5's image lists, in OpenOOD's directory layout."""

import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import ClassVar

import numpy as np

from oodlib._core.storage import get_data_root, write_atomically
from oodlib._core.validation import check_choice
from oodlib.data.files import iter_image_files
from oodlib.data.images import Images, load_benchmark_files

_LIST_DIRECTORY = "benchmark_imglist"
_LIST_ARCHIVE_ID = "1lI1j0_fDDvjIt9JlWAw09X8ks-yrR_H1"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class FullSet:
    """A dataset whose splits are listed in ``benchmark_imglist/imagenet/SPLIT_NAME.txt``.

    Attributes:
        directory: The image directory, relative to the data root.
        archive_id: The Google Drive id of OpenOOD's copy, if the licence allows one.
        instructions: Manual download instructions otherwise, with a ``{directory}`` placeholder.
    """

    name: str
    description: str
    terms: str
    size: str
    directory: str
    archive_id: str = ""
    instructions: str = ""
    list_name: str = ""
    splits: Sequence[str] = ("test",)
    classes: Callable[[], Sequence[str]] = tuple
    scale: ClassVar[str] = "full"

    def list_files(self, split: str | None = None) -> list[str]:
        splits = self.splits if split is None else [split]
        return [name for split in splits for name in self._read_list(split)[0]]

    def find_invalid_files(
        self, split: str | None = None, verify_checksums: bool = False
    ) -> list[str]:
        """Return the missing or empty files. The lists have no checksums to verify."""
        root, files = get_data_root(), self.list_files(split)
        return [name for name in files if not _has_content(os.path.join(root, name))]

    def load(self, split: str) -> Images:
        files, labels = self._read_list(split)
        classes = self.classes()
        return load_benchmark_files(
            get_data_root(), files, np.array(labels) if classes else None, classes
        )

    def download_files(self) -> None:
        """Download the lists and, if the licence allows it, the images."""
        if not all(self._get_list_path(split).exists() for split in self.splits):
            _unpack_archive(_LIST_ARCHIVE_ID, get_data_root())
        self._ensure_images()

    def _ensure_images(self) -> None:
        if not self.find_invalid_files():
            return
        directory = get_data_root() / self.directory
        if not self.archive_id:
            raise FileNotFoundError(self.instructions.format(directory=directory))
        _unpack_archive(self.archive_id, directory)

    def _check_split(self, split: str) -> None:
        check_choice(f"split of {self.name}", split, self.splits)

    def _get_list_path(self, split: str) -> Path:
        self._check_split(split)
        name = f"{split}_{self.list_name or self.name}.txt"
        return get_data_root() / _LIST_DIRECTORY / "imagenet" / name

    def _read_list(self, split: str) -> tuple[list[str], list[int]]:
        path, parent = self._get_list_path(split), PurePosixPath(self.directory).parent
        if not path.exists():  # report the list itself as the missing file
            return [path.relative_to(get_data_root()).as_posix()], [-1]
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        try:
            pairs = [line.rsplit(maxsplit=1) for line in lines if line]
            files, labels = zip(
                *((f"{parent}/{name}", int(label)) for name, label in pairs), strict=True
            )
        except ValueError:
            raise ValueError(f"{path} must contain lines of the form 'path label'") from None
        # The list assumes a flat validation directory; torchvision uses class subdirectories.
        classes = self.classes()
        if classes and (get_data_root() / files[0]).with_name(classes[labels[0]]).is_dir():
            paths = map(PurePosixPath, files)
            files = tuple(
                f"{p.parent}/{classes[i]}/{p.name}" for p, i in zip(paths, labels, strict=True)
            )
        return list(files), list(labels)


@dataclass(frozen=True)
class UnlistedSet(FullSet):
    """Every image under ``directory``, for a dataset that has no OpenOOD list.

    The image count must match ``size``, unless a user-supplied list defines the dataset instead.
    """

    def find_invalid_files(
        self, split: str | None = None, verify_checksums: bool = False
    ) -> list[str]:
        """Return the empty files, or the directory if its image count differs from ``size``."""
        if invalid_files := super().find_invalid_files(split, verify_checksums):
            return invalid_files
        count = f"{len(self.list_files(split)):,} images"
        if count == self.size or self._get_list_path(self.splits[0]).exists():
            return []
        return [f"{self.directory}, which contains {count} instead of {self.size}"]

    def list_files(self, split: str | None = None) -> list[str]:
        if self._get_list_path(split or self.splits[0]).exists():
            return super().list_files(split)
        root, directory = get_data_root(), get_data_root() / self.directory
        # The archive is deleted after extraction, so its presence means an interrupted one.
        is_complete = directory.is_dir() and not _get_archive_path(self.archive_id).exists()
        paths = iter_image_files(directory) if is_complete else []
        return sorted(path.relative_to(root).as_posix() for path in paths) or [self.directory]

    def load(self, split: str) -> Images:
        return load_benchmark_files(get_data_root(), self.list_files(split))

    def download_files(self) -> None:
        """Download the images."""
        self._ensure_images()


def _get_archive_path(archive_id: str) -> Path:
    return get_data_root() / ".downloads" / f"{archive_id}.zip"


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _unpack_archive(archive_id: str, directory: Path) -> None:
    import gdown  # GPU images lack it, and ignore __lazy_modules__

    archive = _get_archive_path(archive_id)
    archive.parent.mkdir(parents=True, exist_ok=True)
    try:
        gdown.download(id=archive_id, output=str(archive), resume=True, timeout=_TIMEOUT_SECONDS)
    except gdown.exceptions.DownloadError as error:
        raise OSError(
            f"Google Drive refused the download: {error}\nTry later, or unzip "
            f"https://drive.google.com/uc?id={archive_id} into {directory}"
        ) from error
    cleaned: set[Path] = set()
    try:
        with zipfile.ZipFile(archive) as members:
            for member in members.infolist():
                target = directory / member.filename
                if not Path(os.path.normpath(target)).is_relative_to(directory):
                    raise ValueError(f"{archive} member {member.filename} is outside {directory}")
                if not member.is_dir():
                    with write_atomically(target, clean=target.parent not in cleaned) as temporary:
                        cleaned.add(target.parent)
                        temporary.write_bytes(members.read(member))
    except zipfile.BadZipFile as error:
        archive.unlink()
        raise OSError(f"{archive} is corrupt ({error}); run the command again") from error
    archive.unlink()
