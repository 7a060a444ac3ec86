"""Data and cache directories, and atomic writes."""

__lazy_modules__ = ["psutil"]

import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import psutil

SCALES = ("demo", "subset", "full")
SECONDS_PER_DAY = 24 * 60 * 60
_TEMPORARY_PREFIX = ".partial-"

StrPath = str | os.PathLike[str]


def get_data_root() -> Path:
    """Return the dataset directory: ``OODLIB_DATA``, or the user's data directory."""
    return _resolve_directory("OODLIB_DATA", platformdirs.user_data_dir("oodlib"))


def get_cache_root() -> Path:
    """Return the cache directory: ``OODLIB_CACHE``, or the user's cache directory."""
    return _resolve_directory("OODLIB_CACHE", platformdirs.user_cache_dir("oodlib"))


def _resolve_directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


@contextmanager
def write_atomically(target: StrPath, clean: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to ``target`` on success.

    With ``clean``, which lists the directory, the temporary files of killed writers are removed.
    """
    target = Path(target).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    if clean:
        remove_abandoned_files(target.parent)
    prefix = f"{_get_host_prefix()}{os.getpid()}-"
    staging_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        temporary_path = staging_directory / target.name
        yield temporary_path
        if temporary_path.is_dir() and target.is_dir():
            # A rename cannot replace a non-empty directory.
            target.rename(staging_directory / f"{target.name}.old")
        temporary_path.replace(target)
    finally:
        shutil.rmtree(staging_directory)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files of :func:`write_atomically` whose writer was killed.

    Whether a writer on another host is alive is unknown, so its files are kept for a day.
    """
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):  # another process may finish or remove it meanwhile
            if owner := re.match(rf"{_get_host_prefix()}(\d+)-", path.name):
                is_abandoned = not psutil.pid_exists(int(owner[1]))
            else:
                is_abandoned = time.time() - path.stat().st_mtime > SECONDS_PER_DAY
            if is_abandoned:
                shutil.rmtree(path)


def _get_host_prefix() -> str:
    return f"{_TEMPORARY_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"


def get_book_root() -> Path:
    """Return the directory of the book's sources, in the installed wheel or the checkout."""
    package = Path(__file__).parents[1]
    return package / "_book" if (package / "_book").is_dir() else package.parent
