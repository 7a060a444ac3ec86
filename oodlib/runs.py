"""Run records: an experiment's scores, with the provenance needed to reproduce them."""

import hashlib
import json
import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.numpy
from filelock import FileLock

from oodlib._core.processes import count_processes, get_process_rank
from oodlib._core.storage import StrPath, get_book_root, remove_abandoned_files, write_atomically
from oodlib._core.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
# Exists while a record's files are being renamed, so that a run killed meanwhile can be repeated.
_UNFINISHED_MARKER = ".unfinished"
_PACKAGES = (
    *("torch", "torchvision", "torchcodec", "timm", "open_clip_torch", "faster-coco-eval"),
    *("numpy", "scikit-learn", "pandas", "pillow"),
)


@dataclass(frozen=True)
class Record:
    """The contents of a finished run's directory.

    Attributes:
        folder: The directory that the record was loaded from.
        info: The content of ``run.json``.
        tables: Each parquet file, by stem. ``scores`` is always present.
        arrays: The arrays of each safetensors file, such as learned prompts, by stem.
    """

    folder: Path
    info: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    arrays: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)

    @property
    def scores(self) -> pd.DataFrame:
        """One row per image and method: ``method``, ``dataset``, ``role``, ``id``, ``score``."""
        return self.tables["scores"]


class Run:
    """A run in progress, which :meth:`save` writes as a record.

    Create it before the experiment: it starts the timer and validates the output directory.

    Args:
        notebook: The name of the experiment.
        parameters: JSON values, including ``scale``. ``out`` is the output directory; by default
            it is under ``runs/NOTEBOOK`` and named by a digest of the parameters. Unless
            ``overwrite`` is set, only an uncommitted, unedited record with the same parameters
            is replaced.
        extras: The names of additional files that the run will write.
        path_parameters: The parameters whose values are paths. Records are shared, so these, and
            any absolute path, are stored only as digests.

    Attributes:
        parameters: The parameters as they are stored.
        folder: The output directory.

    Raises:
        ValueError: ``out`` is a file, or contains files that may not be overwritten.
    """

    def __init__(
        self,
        notebook: str,
        parameters: Mapping[str, Any],
        extras: Sequence[str] = (),
        path_parameters: Sequence[str] = (),
    ) -> None:
        self._extras = extras
        self._start_time, self._commit = time.monotonic(), _get_commit()
        self._notebook, self._overwrite = notebook, parameters.get("overwrite", False)
        # The output directory does not affect the results, and would leak a private path.
        stored = {k: v for k, v in parameters.items() if k not in ("out", "overwrite")}
        stored = {key: _mask_paths(value, key in path_parameters) for key, value in stored.items()}
        text = json.dumps(stored, sort_keys=True)
        self.parameters = json.loads(text)
        name = f"{stored['scale']}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        self.folder = Path(parameters.get("out") or Path("runs", notebook, name)).expanduser()
        if get_process_rank() == 0:  # a slower rank might see the record that rank 0 just wrote
            self._check_overwrite_allowed()

    def save(
        self,
        tables: Mapping[str, pd.DataFrame],
        *,
        device: object,
        checksums: Mapping[str, Any],
        results: Mapping[str, Any],
        figures: Mapping[str, "Figure"] | None = None,
        arrays: Mapping[str, dict[str, np.ndarray]] | None = None,
        extras: Mapping[str, Callable[[Path], object]] | None = None,
    ) -> Path:
        """Write the record. With several processes, only rank 0 writes.

        Args:
            tables: Tables by name, including ``scores``; each becomes ``NAME.parquet``.
            device: The device that the run used.
            checksums: Digests of the run's inputs, such as weights and datasets.
            results: Results other than scores, as JSON values.
            figures: Figures by name; each becomes ``figures/NAME.png``.
            arrays: Dictionaries of arrays by name; each becomes ``NAME.safetensors``.
            extras: For each additional file name, a function that writes it to a given path.

        Returns:
            The output directory.

        Raises:
            ValueError: The directory contains files that may not be overwritten.
        """
        if get_process_rank():
            return self.folder
        self._extras = [
            *self._extras,
            *(extras or ()),
            *(f"{name}.parquet" for name in tables),
            *(f"figures/{name}.png" for name in figures or ()),
            *(f"{name}.safetensors" for name in arrays or ()),
        ]
        # No file is renamed until all are written, and run.json is renamed last.
        with self._lock_directory() as stale, ExitStack() as stack:
            files: dict[str, Path] = {}

            def add_file(name: str) -> Path:
                path = stack.enter_context(write_atomically(self.folder / name))
                return files.setdefault(name, path)

            info_path = stack.enter_context(write_atomically(self.folder / "run.json"))
            for name, table in tables.items():
                _write_table(table, add_file(f"{name}.parquet"))
            for name, figure in (figures or {}).items():
                figure.savefig(add_file(f"figures/{name}.png"))
            for name, content in (arrays or {}).items():
                add_file(f"{name}.safetensors").write_bytes(safetensors.numpy.save(content))
            for name, write in (extras or {}).items():
                write(add_file(name))
            info = {
                "format": FORMAT,
                "notebook": self._notebook,
                "parameters": self.parameters,
                "results": results,
                "checksums": checksums,
                "commit": self._commit,
                "versions": _get_versions(),
                "device": str(device),
                "cpu_cores": os.cpu_count(),
                "processes": count_processes(),
                "finished": datetime.now(UTC).isoformat(timespec="seconds"),
                "wall_seconds": round(time.monotonic() - self._start_time, 1),
                "files": {name: _hash_file(path) for name, path in files.items()},
            }
            info_path.write_text(json.dumps(info, indent=2, allow_nan=False) + "\n", "utf-8")
            stale -= set(files)
            (self.folder / _UNFINISHED_MARKER).touch()
        return self.folder

    @contextmanager
    def _lock_directory(self) -> Iterator[set[str]]:
        """Lock the directory, and yield the previous record's files, to be deleted on exit."""
        # The lock file is not in the cache, which may be read-only, or in the record's directory.
        key = hashlib.sha256(os.fsencode(Path.home()) + os.fsencode(self.folder.resolve()))
        with FileLock(Path(tempfile.gettempdir(), f"oodlib-{key.hexdigest()[:32]}.lock")):
            self._check_overwrite_allowed()
            for directory in (self.folder, self.folder / "figures"):
                remove_abandoned_files(directory)
            yield (stale := set(_list_record_files(self.folder)))
            for name in [*stale, _UNFINISHED_MARKER]:
                (self.folder / name).unlink(missing_ok=True)

    def _check_overwrite_allowed(self) -> None:
        if self.folder.is_file():
            raise ValueError(f"out must be a directory, but {self.folder} is a file")
        has_info, unfinished = (
            (self.folder / n).exists() for n in ("run.json", _UNFINISHED_MARKER)
        )
        existing = [n for n in ("scores.parquet", *self._extras) if (self.folder / n).exists()]
        if self._overwrite or not (has_info or (existing and not unfinished)):
            return
        is_in_book = self.folder.resolve().parent.parent.parts[-2:] == ("book", "runs")
        if not has_info:
            conflict = f"a {existing[0]} that is not a record's"
        elif is_in_book or _run_git(self.folder, "ls-files", "run.json"):
            conflict = "a committed record"
        elif _read_info(self.folder)["parameters"] != self.parameters:
            conflict = "a record with other parameters"
        elif not unfinished and (edited := self._find_edited_files(existing)):
            conflict = f"a {edited[0]} that was edited or added after the run"
        else:
            return
        raise ValueError(
            f"out={self.folder} contains {conflict}; change out, or set overwrite=True"
        )

    def _find_edited_files(self, new_names: Sequence[str]) -> list[str]:
        checksums = _read_info(self.folder)["files"]
        paths = {
            name: self.folder / name for name in [*_list_record_files(self.folder), *new_names]
        }
        return [
            n for n, path in paths.items() if path.exists() and _hash_file(path) != checksums.get(n)
        ]


def score_rows(
    method: str, dataset: str, role: str, ids: Sequence[str], scores: np.ndarray
) -> pd.DataFrame:
    """Build the rows of a record's ``scores`` table for one method and dataset.

    Args:
        method: The name of the method.
        dataset: The name of the dataset.
        role: The role of the dataset, such as ``"id"`` or ``"ood"``.
        ids: The identifier of each image, of length n_images.
        scores: The score of each image, of shape (n_images,).

    Returns:
        A table with the columns ``method``, ``dataset``, ``role``, ``id`` and ``score``.
    """
    columns = {"method": method, "dataset": dataset, "role": role, "id": ids, "score": scores}
    return pd.DataFrame(columns)


# The empty table, for a run that records only timings.
NO_SCORES = score_rows("", "", "", [], np.zeros(0))


def compact(scores: np.ndarray) -> np.ndarray:
    """Round the mantissas of scores, so that a record compresses better.

    At most one more pair in 10,000 becomes tied, so an AUROC changes by about 0.005 percentage
    points or less.

    Args:
        scores: An array of shape (n_images,).

    Returns:
        The rounded scores as float64, of the same shape.
    """

    def compute_tie_rate(values: np.ndarray) -> float:
        return float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum())

    mantissas, exponents = np.frexp(np.asarray(scores, float))
    max_tie_rate = compute_tie_rate(scores) + 1e-4
    roundings = (np.ldexp(np.ldexp(mantissas, n).round(), exponents - n) for n in range(13, 54, 2))
    return next(rounded for rounded in roundings if compute_tie_rate(rounded) <= max_tie_rate)


def load(folder: StrPath) -> Record:
    """Load a record, verifying the checksums of its tables and arrays.

    Args:
        folder: The directory that contains ``run.json``.

    Returns:
        The record.

    Raises:
        FileNotFoundError: A file of the record is missing.
        ValueError: A file is corrupt, or the record has an unsupported format.
    """
    directory = Path(folder).expanduser()
    info = _read_info(directory)

    def iter_verified(suffix: str) -> Iterator[Path]:
        for name, checksum in info["files"].items():
            if name.endswith(suffix):
                if _hash_file(path := directory / name) != checksum:
                    raise ValueError(f"{path} is corrupt, or belongs to another run")
                yield path

    tables = {path.stem: pd.read_parquet(path) for path in iter_verified(".parquet")}
    arrays = {p.stem: safetensors.numpy.load_file(p) for p in iter_verified(".safetensors")}
    return Record(directory, info, tables, arrays)


def recorded(notebook: str, name: str) -> Record:
    """Load one of the book's records, from ``book/runs/NOTEBOOK/NAME``.

    Args:
        notebook: The name of the experiment, such as ``"detectors"``.
        name: The name of the run, such as ``"resnet50"``.

    Returns:
        The record.

    Raises:
        FileNotFoundError: There is no such record.
    """
    return load(get_book_root() / "book" / "runs" / notebook / name)


def published(name: str) -> pd.DataFrame:
    """Load published results, from ``book/published/NAME.csv``.

    Args:
        name: The stem of the file, such as ``"oco"``.

    Returns:
        The results with their sources.

    Raises:
        FileNotFoundError: There is no such file.
    """
    return pd.read_csv(get_book_root() / "book" / "published" / f"{name}.csv")


def _mask_paths(value: Any, is_path: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_mask_paths(item, is_path) for item in value]
    if isinstance(value, dict):
        return {key: _mask_paths(item, is_path) for key, item in value.items()}
    if not (value and isinstance(value, str | os.PathLike)):
        return value
    if not (is_path or os.path.isabs(os.path.expanduser(value))):
        return value
    path = os.path.realpath(os.path.expanduser(value))
    return f"path:{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"


def _get_versions() -> dict[str, str]:
    """Return the versions in use. A run from source may lack some of the packages."""
    installed = {
        name: package.version for name in _PACKAGES for package in distributions(name=name)
    }
    return {"python": platform.python_version(), "oodlib": __version__} | installed


def _write_table(table: pd.DataFrame, path: Path) -> None:
    # Scores rarely repeat but their leading bytes do, so byte stream split beats a dictionary.
    floats = [str(name) for name, dtype in table.dtypes.items() if dtype.kind == "f"]
    table.to_parquet(
        path,
        index=False,
        compression="zstd",
        compression_level=12,
        use_dictionary=[str(name) for name in table if name not in floats],
        use_byte_stream_split=floats,
    )


def _read_info(directory: Path) -> dict[str, Any]:
    path = directory / "run.json"
    try:
        info: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is corrupt: {error}") from error
    if info.get("format") != FORMAT:
        raise ValueError(f"{path} has format {info.get('format')}, but this oodlib reads {FORMAT}")
    return info


def _list_record_files(directory: Path) -> list[str]:
    """Return the files that a previous record wrote. All other files belong to the user."""
    try:
        names = _read_info(directory)["files"]
    except (FileNotFoundError, ValueError):
        return []
    pattern = re.compile(r"\w+\.(parquet|safetensors|csv|html)|figures/\w+\.png")
    return [name for name in names if pattern.fullmatch(name)]


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _get_commit() -> str | None:
    """Return the commit, suffixed if the code has uncommitted changes; None in a wheel."""
    root = get_book_root()
    if not (root / ".git").exists():
        return None
    changed = _run_git(root, "status", "--porcelain", "oodlib", "notebooks")
    return _run_git(root, "rev-parse", "HEAD") + ("+changes" if changed else "")


def _run_git(directory: Path, *arguments: str) -> str:
    try:
        git = subprocess.run(["git", "-C", directory, *arguments], capture_output=True, text=True)
    except FileNotFoundError:  # without git, nothing is committed
        return ""
    return "" if git.returncode else git.stdout.strip()
