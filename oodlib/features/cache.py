"""The feature cache: one row per image, identified by the image's content.

``CACHE/features/KEY_DIGEST/`` belongs to one pipeline, and holds a segment for each request with
new rows. A segment has ``digests.npy`` and, for each column (embeddings, logits, a layer),
``COLUMN.npy`` and ``COLUMN.checksums``, which is 0 for a row that is not yet on disk. A killed
process therefore loses only seconds of work, a corrupt row is recomputed, and readers need no lock.

Under ``torchrun`` a segment's rows are sharded among the processes, and each shard has a lock. A
process computes its own shard, then any other that is still missing, so none depends on another.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np
import xxhash
from filelock import BaseFileLock, FileLock

from oodlib._core.processes import count_processes, get_process_rank
from oodlib._core.storage import get_cache_root, write_atomically
from oodlib.features.arrays import stack_blocks

_CHECKPOINT_SECONDS = 5
_COPY_BYTES = 2**26
# Recomputing this fraction keeps a new set in one segment, which is mapped instead of copied.
_MAX_RECOMPUTED_FRACTION = 0.01

Batches = Iterable[tuple[np.ndarray, Mapping[str, np.ndarray]]]


def load_cached_columns(
    key: str,
    digests: Sequence[bytes],
    names: Sequence[str],
    compute: Callable[[np.ndarray], Batches],
) -> dict[str, np.ndarray]:
    """Return read-only columns from the cache, computing and storing any missing rows.

    Args:
        key: Identifies the computation.
        digests: The 32-byte content digest of each row's input.
        names: The columns to return.
        compute: Takes the indices of missing rows, and yields ``(indices, columns)`` batches.

    Returns:
        For each name, an array with one row per digest.

    Raises:
        OSError: The cache is not writable, or was modified during the call.
    """
    directory = get_cache_root() / "features" / _hash_bytes(key.encode())
    request = _Request(directory, np.frombuffer(b"".join(digests), "V32"), names)
    if request.find_rows():
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / "lock", poll_interval=0.005)
        with lock:
            if not (directory / "recipe.txt").exists():
                with write_atomically(directory / "recipe.txt") as path:
                    path.write_text(key, "utf-8")
            segments = request.assign_segments()
        for segment in segments:
            segment.fill_rows(request.missing_names, compute, lock)
        if request.find_rows():
            raise OSError(f"{directory} changed while it was being written; run again")
    with suppress(OSError):  # records the last use, unless the cache is read-only
        os.utime(directory)
    return {name: request.read_column(name) for name in names}


class _Column:
    """One column of a segment. A writer holds the pipeline directory's lock."""

    def __init__(self, directory: Path, name: str, row_count: int) -> None:
        self.path = directory / f"{quote(name, safe='')}.npy"
        self.checksum_path = self.path.with_suffix(".checksums")
        self._row_count = row_count
        self._unsaved_checksums: dict[int, int] = {}

    def open_values(self) -> np.memmap | None:
        """Return the memory map, or None if the file is missing or truncated."""
        try:
            values = np.lib.format.open_memmap(self.path, mode="r")
        except (FileNotFoundError, ValueError, EOFError):
            return None
        return values if len(values) == self._row_count else None

    def verify_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the mask of these rows that are on disk and intact."""
        checksums, values = self._read_checksums()[rows], self.open_values()
        if values is None:
            return np.zeros(len(rows), bool)
        content = np.asarray(values).reshape(len(values), -1)
        pairs = zip(rows.tolist(), checksums.tolist(), strict=True)
        return np.array([bool(c) and c == _hash_row(content[row]) for row, c in pairs], bool)

    def write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Write rows. They become valid only after :meth:`save_checksums`."""
        if (stored := self.open_values()) is None:
            self.path.unlink(missing_ok=True)  # a new file, as a reader may have mapped this one
            shape = (self._row_count, *values.shape[1:])
            stored = np.lib.format.open_memmap(self.path, "w+", values.dtype, shape)
        # Write through a file, not the memory map: a full disk then raises OSError, not SIGBUS.
        with self.path.open("r+b") as file:
            for row, value in zip(rows.tolist(), values, strict=True):
                file.seek(stored.offset + row * value.nbytes)
                file.write(content := value.tobytes())
                self._unsaved_checksums[row] = _hash_row(content)

    def save_checksums(self) -> None:
        """Atomically commit the checksums of the rows written so far."""
        if self._unsaved_checksums:
            checksums = self._read_checksums()
            checksums[list(self._unsaved_checksums)] = list(self._unsaved_checksums.values())
            with write_atomically(self.checksum_path) as path:
                path.write_bytes(checksums.tobytes())
            self._unsaved_checksums.clear()

    def _read_checksums(self) -> np.ndarray:
        """Return one checksum per row, or zeros if the file is missing or truncated."""
        with suppress(FileNotFoundError):
            if len(checksums := np.fromfile(self.checksum_path, "<u4")) == self._row_count:
                return checksums
        return np.zeros(self._row_count, "<u4")


class _Segment:
    """A segment, and which of its rows hold the requested images."""

    def __init__(self, directory: Path, digests: np.ndarray, requested: np.ndarray) -> None:
        self.directory, self._row_count = directory, len(digests)
        # Each requested image's row in this segment, or -1.
        self.rows = _find_digests(requested, digests)

    def get_column(self, name: str) -> _Column:
        """Return the column ``name``, which need not exist on disk."""
        return _Column(self.directory, name, self._row_count)

    def fill_rows(
        self, names: Sequence[str], compute: Callable[[np.ndarray], Batches], lock: BaseFileLock
    ) -> None:
        """Compute and store the requested images that this segment lists but lacks."""
        columns, shard_count = {name: self.get_column(name) for name in names}, count_processes()
        rows, indices = np.unique(self.rows, return_index=True)
        indices = np.sort(indices[rows >= 0])
        for shard in np.roll(range(shard_count), -get_process_rank()):
            with FileLock(self.directory / f"lock-{shard}-of-{shard_count}"):
                shard_indices = indices[self.rows[indices] % shard_count == shard]
                masks = {n: c.verify_rows(self.rows[shard_indices]) for n, c in columns.items()}
                if len(missing := shard_indices[~np.all(list(masks.values()), axis=0)]):
                    # Another reader may have mapped the intact rows, so do not rewrite them.
                    intact = {name: shard_indices[mask] for name, mask in masks.items()}
                    self._write_batches(columns, compute(missing), intact, lock)

    def _write_batches(
        self,
        columns: Mapping[str, _Column],
        batches: Batches,
        intact_indices: Mapping[str, np.ndarray],
        lock: BaseFileLock,
    ) -> None:
        """Write the rows that are not already intact, saving checksums periodically."""
        is_needed = {n: ~np.isin(np.arange(len(self.rows)), i) for n, i in intact_indices.items()}
        next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
        try:
            for indices, batch in batches:
                with lock:
                    for name, column in columns.items():
                        mask = is_needed[name][indices]
                        column.write_rows(self.rows[indices[mask]], batch[name][mask])
                    if time.monotonic() >= next_checkpoint:
                        for column in columns.values():
                            column.save_checksums()
                        next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
        finally:
            with lock:
                for column in columns.values():
                    column.save_checksums()


class _Request:
    """The location of each requested row of each column."""

    def __init__(self, directory: Path, digests: np.ndarray, names: Sequence[str]) -> None:
        self._directory, self._digests = directory, digests
        self._is_missing = {name: np.ones(len(digests), bool) for name in names}
        self._sources: dict[str, list[tuple[_Segment, np.ndarray]]] = {name: [] for name in names}

    @property
    def missing_names(self) -> list[str]:
        """The columns that have missing rows."""
        return [name for name, mask in self._is_missing.items() if mask.any()]

    def find_rows(self) -> list[str]:
        """Locate and verify the missing rows; return the columns that still lack some."""
        for segment in self._iter_segments():
            for name in self.missing_names:
                is_missing, is_listed = self._is_missing[name], segment.rows >= 0
                # Prefer a segment with every row to several partial ones.
                indices = np.flatnonzero(is_listed if is_listed.all() else is_listed & is_missing)
                indices = indices[segment.get_column(name).verify_rows(segment.rows[indices])]
                if len(indices) == len(is_missing):
                    self._sources[name].clear()
                if len(indices):
                    self._sources[name].append((segment, indices))
                    is_missing[indices] = False
            if not self.missing_names:
                break
        return self.missing_names

    def assign_segments(self) -> list[_Segment]:
        """Return segments that list all the missing rows, with a new one for any that none does."""
        names, segments = self.missing_names, []
        is_unlisted = np.any(list(self._is_missing.values()), axis=0)
        for segment in self._iter_segments():
            has_columns = all(segment.get_column(n).checksum_path.exists() for n in names)
            if has_columns and (is_unlisted & (segment.rows >= 0)).any():
                segments.append(segment)
                is_unlisted &= segment.rows < 0
        if is_unlisted.any():
            is_new_set = is_unlisted.mean() > 1 - _MAX_RECOMPUTED_FRACTION
            digests = self._digests if is_new_set else self._digests[is_unlisted]
            segments.append(self._create_segment(digests, names))
        return segments

    def read_column(self, name: str) -> np.ndarray:
        """Return a slice of one memory map if possible, and otherwise a copy."""
        sources = [
            (segment.get_column(name).open_values(), segment.rows, indices)
            for segment, indices in self._sources[name]
        ]
        values, rows, _ = sources[0]
        assert values is not None
        if len(sources) == 1 and (np.diff(rows) == 1).all():
            return values[rows[0] : rows[-1] + 1]
        row_count, row_sources = len(rows), np.empty(len(rows), int)
        for source_index, (_, _, indices) in enumerate(sources):
            row_sources[indices] = source_index

        def gather_block(block: np.ndarray) -> np.ndarray:
            result = np.empty((len(block), *values.shape[1:]), values.dtype)
            for source_index in np.unique(row_sources[block]):
                stored, stored_rows, _ = sources[source_index]
                mask = row_sources[block] == source_index
                result[mask] = np.asarray(stored)[stored_rows[block[mask]]]
            return result

        step = max(1, _COPY_BYTES // values[:1].nbytes)
        blocks = map(gather_block, np.split(np.arange(row_count), range(step, row_count, step)))
        return stack_blocks(blocks, (row_count, *values.shape[1:]), values.dtype)

    def _iter_segments(self) -> Iterable[_Segment]:
        """Yield the segments that list any requested image, starting with exactly this set's."""
        set_digest = _hash_bytes(self._digests.tobytes())
        paths = sorted(self._directory.glob("*/digests.npy"))
        for path in sorted(paths, key=lambda path: not path.parent.name.startswith(set_digest)):
            try:
                digests = np.load(path)
            except (FileNotFoundError, ValueError, EOFError):
                continue
            if path.parent.name.startswith(_hash_bytes(digests.tobytes())):
                segment = _Segment(path.parent, digests, self._digests)
                if (segment.rows >= 0).any():
                    yield segment

    def _create_segment(self, digests: np.ndarray, names: Sequence[str]) -> _Segment:
        """Create an empty segment for these digests and columns."""
        name = f"{_hash_bytes(digests.tobytes())}-{_hash_bytes(repr(sorted(names)).encode())[:8]}"
        segment = _Segment(self._directory / name, digests, self._digests)
        segment.directory.mkdir(exist_ok=True)
        for column in map(segment.get_column, names):
            column.checksum_path.touch()
        # When it writes to a file, np.save can miss a disk-full error.
        np.save(content := io.BytesIO(), digests)
        with write_atomically(segment.directory / "digests.npy") as path:
            path.write_bytes(content.getbuffer())
        return segment


def _find_digests(requested: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return the index of each requested digest among the stored ones, or -1."""
    if np.array_equal(requested, stored):  # repeated images then keep a row each
        return np.arange(len(stored))
    order = np.argsort(stored, kind="stable")
    rows = order[np.searchsorted(stored, requested, sorter=order).clip(max=len(stored) - 1)]
    return np.where(stored[rows] == requested, rows, -1)


def _hash_row(content: bytes | np.ndarray) -> int:
    """Return a nonzero 32-bit checksum, since 0 marks a missing row."""
    return xxhash.xxh3_64_intdigest(content) & 0xFFFFFFFF | 1


def _hash_bytes(content: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 digest."""
    return hashlib.sha256(content).hexdigest()[:32]
