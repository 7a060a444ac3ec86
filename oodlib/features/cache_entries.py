"""The entries of the cache, for ``oodlib cache list`` and ``prune``."""

import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from oodlib._core.storage import SECONDS_PER_DAY, get_cache_root, remove_abandoned_files
from oodlib._core.validation import check_range

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.safetensors)?")


class CacheEntry(NamedTuple):
    """The features of one pipeline, or one training checkpoint."""

    path: Path
    description: str
    byte_count: int
    unused_days: float


def list_entries() -> list[CacheEntry]:
    """Return the entries, starting with the most recently used. Other files are not listed."""
    entries = []
    for path in (*get_cache_root().glob("features/*"), *get_cache_root().glob("training/*")):
        if _ENTRY_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another process may be changing it
                files = [file for file in (path, *path.rglob("*")) if file.is_file()]
                last_use = max(item.stat().st_mtime for item in (path, *files))
                byte_count = sum(file.stat().st_size for file in files)
                unused_days = max(0, time.time() - last_use) / SECONDS_PER_DAY
                entries.append(CacheEntry(path, _describe_entry(path), byte_count, unused_days))
    return sorted(entries, key=lambda entry: entry.unused_days)


def prune_entries(min_unused_days: float) -> list[CacheEntry]:
    """Remove and return the entries that have not been used for ``min_unused_days`` days."""
    check_range("--days", min_unused_days)
    entries = [entry for entry in list_entries() if entry.unused_days >= min_unused_days]
    for entry in entries:
        if entry.path.is_dir():
            shutil.rmtree(entry.path)
        else:
            entry.path.unlink()
    for directory in (get_cache_root() / "training", *get_cache_root().glob("features/*/*/")):
        remove_abandoned_files(directory)
    return entries


def _describe_entry(path: Path) -> str:
    """Return the entry's type and, for features, the model name."""
    if not path.is_dir():
        return "training checkpoint"
    try:
        name = json.loads((path / "recipe.txt").read_bytes().partition(b"\n")[0])[0]
    except (OSError, ValueError):
        return "features"
    return f"features: {name or 'custom module'}"
