"""The ``subset`` scale: files listed from public git repositories at pinned commits."""

import csv
import gzip
import hashlib
import io
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tqdm import tqdm

from oodlib._core.storage import get_data_root, remove_abandoned_files, write_atomically
from oodlib._core.validation import check_choice
from oodlib.data.images import Images, load_benchmark_files

LIST_DIRECTORY = Path(__file__).with_name("lists")
_FILES_PER_REQUEST = 500


class FileRecord(NamedTuple):
    """One row of a dataset's file list. ``blob`` is a prefix of the file's git object id."""

    file: str
    label: str
    split: str
    repo: str
    commit: str
    path: str
    size: int
    blob: str


@dataclass(frozen=True)
class SubsetSet:
    """A dataset that ``LIST_DIRECTORY/NAME.csv.gz`` describes."""

    name: str
    description: str
    terms: str
    scale: ClassVar[str] = "subset"

    @cached_property
    def rows(self) -> list[FileRecord]:
        with gzip.open(self.list_path, "rt", encoding="utf-8", newline="") as file:
            _header, *lines = csv.reader(file)
        return sorted(FileRecord._make([*line[:6], int(line[6]), line[7]]) for line in lines)

    @property
    def list_path(self) -> Path:
        """The file list. Columns after those of :class:`FileRecord` are image annotations."""
        return LIST_DIRECTORY / f"{self.name}.csv.gz"

    @cached_property
    def classes(self) -> list[str]:
        """The class names of all splits, so that every split uses the same indices."""
        return sorted({row.label for row in self.rows})

    @property
    def size(self) -> str:
        return f"{len(self.rows):,} files, {sum(row.size for row in self.rows) / 1e6:,.0f} MB"

    def list_files(self, split: str | None = None) -> list[str]:
        return [row.file for row in self._select_rows(split)]

    def find_invalid_files(
        self, split: str | None = None, verify_checksums: bool = False
    ) -> list[str]:
        """Return the missing or wrongly sized files, and optionally those with a wrong checksum."""
        root = str(get_data_root())
        return [
            row.file
            for row in self._select_rows(split)
            if not _is_intact(root, row, verify_checksums)
        ]

    def load(self, split: str) -> Images:
        rows, index = self._select_rows(split), {name: i for i, name in enumerate(self.classes)}
        files, labels = [row.file for row in rows], np.array([index[row.label] for row in rows])
        return load_benchmark_files(get_data_root(), files, labels, self.classes)

    def download_files(self) -> None:
        """Download only the files that are missing or corrupt."""
        invalid_files, pending = (
            set(self.find_invalid_files(verify_checksums=True)),
            defaultdict(list),
        )
        for row in self.rows:
            if row.file in invalid_files:
                pending[row.repo, row.commit].append(row)
        for directory in {(get_data_root() / name).parent for name in invalid_files}:
            remove_abandoned_files(directory)
        total = sum(row.size for rows in pending.values() for row in rows)
        with tqdm(desc=self.name, total=total, unit="B", unit_scale=True, disable=not total) as bar:
            for (repo, commit), rows in pending.items():
                download_files(repo, commit, rows, bar)

    def _select_rows(self, split: str | None) -> list[FileRecord]:
        rows = [row for row in self.rows if split in (None, row.split)]
        if not rows:
            check_choice(f"split of {self.name}", split, sorted({row.split for row in self.rows}))
        return rows


def _is_intact(root: str, row: FileRecord, verify_checksums: bool) -> bool:
    path = os.path.join(root, row.file)
    try:
        if os.stat(path).st_size != row.size:
            return False
    except FileNotFoundError:
        return False
    return not verify_checksums or _has_listed_checksum(Path(path).read_bytes(), row)


def _has_listed_checksum(content: bytes, row: FileRecord) -> bool:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest().startswith(row.blob)


def download_files(repo: str, commit: str, rows: list[FileRecord], bar: "tqdm[Any]") -> None:
    """Download ``rows`` through a partial clone: the commit's tree, then only their blobs."""
    with tempfile.TemporaryDirectory(prefix="oodlib-") as clone:

        def run_git(*arguments: str, lines: Iterable[str] = ()) -> bytes:
            process = subprocess.run(
                ["git", "--git-dir", clone, "-c", "maintenance.auto=false", *arguments],
                input="".join(f"{line}\n" for line in lines).encode(),
                capture_output=True,
                env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
            )
            if process.returncode:
                raise OSError(
                    f"git could not fetch {repo} at {commit[:12]}; run the command again to "
                    f"resume.\n{process.stderr.decode(errors='replace').strip()}"
                )
            return process.stdout

        run_git("init", "--bare", "--object-format=sha1")
        run_git("remote", "add", "origin", f"https://github.com/{repo}")
        fetch = ("fetch", "--no-tags", "--no-write-fetch-head", "--filter=blob:none")
        run_git(*fetch, "--depth=1", "origin", commit)
        entries = run_git("ls-tree", "-r", "-z", commit).split(b"\0")[:-1]
        pairs = (entry.split(b"\t", 1) for entry in entries)
        blob_by_path = {path: info.split()[2].decode() for info, path in pairs}
        if missing := [row.path for row in rows if row.path.encode() not in blob_by_path]:
            raise FileNotFoundError(f"{repo} at {commit[:12]} has no file {missing[0]}")

        for start in range(0, len(rows), _FILES_PER_REQUEST):
            batch = rows[start : start + _FILES_PER_REQUEST]
            blobs = [blob_by_path[row.path.encode()] for row in batch]
            config = ("-c", "fetch.negotiationAlgorithm=noop")
            run_git(*config, *fetch, "--stdin", "origin", lines=blobs)
            stream = io.BytesIO(run_git("cat-file", "--batch", lines=blobs))
            for row in batch:
                content = stream.read(int(stream.readline().split()[2]) + 1)[:-1]
                if not _has_listed_checksum(content, row):
                    raise ValueError(f"{row.path} in {repo} does not match its listed checksum")
                with write_atomically(get_data_root() / row.file, clean=False) as temporary:
                    temporary.write_bytes(content)
                bar.update(row.size)
