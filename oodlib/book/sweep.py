"""Parameter sweeps: a grid of papermill runs, local or on Slurm, gathered into one table.

In the output directory, ``RUN/`` is a run's record, and ``jobs/`` holds the executed notebooks and
the Slurm logs. A run is named by a digest of its parameters, the code and its input data.
"""

__lazy_modules__ = ["submitit"]

import ast
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import pandas as pd
import submitit
from filelock import FileLock

from oodlib import evaluation, runs
from oodlib._core.hashing import hash_environment, hash_file_metadata, hash_files
from oodlib._core.storage import get_book_root, get_cache_root, get_data_root, write_atomically
from oodlib._core.validation import check_choice, check_range, split_list
from oodlib.book.execution import execute_notebook, get_parameters_source, run_concurrently
from oodlib.data.csv_manifest import escape_formula, from_csv

MAX_RUNS = 1000  # Slurm's default limit on the size of a job array
_POLL_SECONDS = 5
_METRICS = ("auroc", "fpr95_id")


@dataclass(frozen=True)
class Point:
    """One run of a sweep. It starts in ``cwd``, so that relative paths keep their meaning."""

    notebook: Any
    parameters: dict[str, Any]
    directory: Path
    cwd: Path

    def get_job_path(self, suffix: str) -> Path:
        return self.directory.parent / "jobs" / f"{self.directory.name}.{suffix}"

    @property
    def is_finished(self) -> bool:
        """Whether the run has an intact record."""
        try:
            return bool(runs.load(self.directory))
        except (FileNotFoundError, ValueError):
            return False

    @property
    def error_message(self) -> str:
        """The reason why the run has no record."""
        if self.get_job_path("fault").exists():
            return self.get_job_path("fault").read_text("utf-8")
        return f"was cancelled or killed; any logs are in {self.get_job_path('').parent}"

    def execute_run(self, jobs: int = 1) -> None:
        """Execute the notebook unless it has finished, and store the error message if it fails."""
        with FileLock(self.get_job_path("lock")):  # another sweep may run the same point
            if self.is_finished:
                return
            with write_atomically(notebook_path := self.get_job_path("ipynb")) as temporary_path:
                nbformat.write(self.notebook, temporary_path)
            parameters = self.parameters | {"out": str(self.directory), "overwrite": True}
            try:
                execute_notebook(notebook_path, parameters, self.cwd, jobs)
                message = "" if self.is_finished else "wrote no run record to its parameter out"
            except ChildProcessError as error:
                message = str(error)
            if message:
                with write_atomically(self.get_job_path("fault")) as temporary_path:
                    temporary_path.write_text(message, "utf-8")


def parse_values(text: str) -> list[Any]:
    """Parse a comma list, converting each value as papermill's ``-p`` does."""
    if not (words := split_list(text)) or "" in words:
        raise ValueError(f"-p must not have an empty value, got {text!r}")
    return [_parse_value(word) for word in words]


def list_points(notebook: str, grid: Mapping[str, Sequence[Any]], out: Path) -> list[Point]:
    """Return every combination of the grid's values, for a notebook of the book or a file."""
    source = _read_notebook(notebook)
    declared = _list_parameters(source)
    if not {"out", "overwrite"} <= set(declared):
        raise ValueError(f"{notebook} is not an experiment: it has no parameters out and overwrite")
    for name in grid:
        if name in ("out", "overwrite"):
            raise ValueError(f"a sweep sets {name} itself; --out sets its directory")
        check_choice(f"a parameter of {notebook}", name, declared)
    check_range("the number of runs", math.prod(map(len, grid.values())), 0, MAX_RUNS)

    code = _get_code(source)
    out, code_digest = out.expanduser().absolute(), hash_environment()
    hash_inputs = cache(lambda paths: hash_file_metadata(paths, excluded=[out, get_cache_root()]))
    points = {}
    for values in product(*grid.values()):
        parameters = dict(zip(grid, values, strict=True))
        data_digest = hash_inputs(_find_input_paths(source, parameters))
        key = [code, code_digest, data_digest, parameters]
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode())
        name = f"{Path(notebook).stem}-{digest.hexdigest()[:12]}"
        points[name] = Point(source, parameters, out / name, Path.cwd())
    return list(points.values())


def run_points(
    points: Sequence[Point], jobs: int = 1, slurm: Mapping[str, str] | None = None
) -> bool:
    """Run the unfinished points, log each outcome, and return whether all have finished.

    With ``slurm``, a mapping of ``sbatch`` options, they are submitted as a job array.
    """
    pending = [point for point in points if not point.is_finished]
    _log_progress(f"{len(points):,} runs, of which {len(points) - len(pending):,} are finished")
    for point in pending:
        point.get_job_path("fault").unlink(missing_ok=True)
    completed = (
        run_concurrently(partial(Point.execute_run, jobs=jobs), pending, jobs)
        if slurm is None
        else _run_on_slurm(pending, slurm)
    )
    failed = 0
    for number, point in enumerate(completed, start=1):
        outcome = "done" if point.is_finished else point.error_message
        failed += outcome != "done"
        _log_progress(f"[{number}/{len(pending)}] {json.dumps(point.parameters)}: {outcome}")
    if failed:
        _log_progress(f"{failed:,} did not finish; repeat the command to retry only those")
    return not failed


def gather_results(points: Sequence[Point]) -> pd.DataFrame:
    """Return one row per run, method and OOD set. A run without results gets one status row."""
    rows = []
    for point in points:
        # The prefix avoids collisions between parameter names and result columns.
        labels = {f"p.{name}": _format_value(value) for name, value in point.parameters.items()}
        is_finished = point.is_finished
        labels |= {"run": point.directory.name, "status": "done" if is_finished else "failed"}
        results = _summarise_scores(runs.load(point.directory).scores) if is_finished else []
        rows += [labels | row for row in results or [{}]]
    return pd.DataFrame(rows, dtype=object)


def check_table_is_unedited(out: Path) -> None:
    """Raise ``ValueError`` if ``sweep.csv`` is not as :func:`write_table` left it."""
    table, checksums = out / "sweep.csv", out / "jobs" / "table-checksums"
    known = checksums.read_text().split() if checksums.exists() else []
    if table.exists() and hash_files(out, [table]) not in known:
        raise ValueError(f"{table} was edited, or is not this sweep's; move it, and run again")


def write_table(points: Sequence[Point], out: Path) -> None:
    """Write the result of :func:`gather_results` to ``sweep.csv``, unless that was edited."""
    check_table_is_unedited(out)
    with write_atomically(out / "sweep.csv") as path:
        gather_results(points).to_csv(path, index=False)
        (out / "jobs").mkdir(exist_ok=True)
        with (out / "jobs" / "table-checksums").open("a") as checksums:
            print(hash_files(path.parent, [path]), file=checksums)


def _find_input_paths(notebook: Any, parameters: Mapping[str, Any]) -> tuple[Path, ...]:
    """Return what a run may read: the datasets, local modules, and paths in its parameters."""
    code = _get_code(notebook)
    modules = re.findall(r"^\s*(?:from|import)\s+(\w+)", code, re.MULTILINE)
    texts = [f"{name}{suffix}" for name in modules if name != "oodlib" for suffix in ("", ".py")]
    values = _get_literal_defaults(notebook) | dict(parameters)
    for name, value in values.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and name != "out":
                texts += [text, *split_list(text)]
    paths = [Path(os.path.expanduser(text)) for text in dict.fromkeys(texts) if text.strip("/ ")]
    paths = [path.absolute() for path in paths if os.path.exists(path)]
    for manifest in [path for path in paths if path.suffix.lower() in (".csv", ".tsv", ".txt")]:
        with suppress(ValueError, OSError):  # not a list of images, or the run will report it
            images: Any = from_csv(manifest, labelled=False, bit_depth=16)
            paths += [images.read.root / images.read.get_file_name(name) for name in images.ids]
    paths += [] if values.get("scale") == "demo" else [get_data_root()]
    reads_records = "runs.recorded(" in code
    return (*paths, *[get_book_root() / "book" / "runs"] * reads_records)


def _get_code(notebook: Any) -> str:
    return "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code").strip()


def _get_literal_defaults(notebook: Any) -> dict[str, Any]:
    defaults = {}
    for node in ast.parse(get_parameters_source(notebook) or "").body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with suppress(ValueError):
                defaults[ast.unparse(target)] = ast.literal_eval(node.value)
    return defaults


def _run_on_slurm(points: Sequence[Point], options: Mapping[str, str]) -> Iterator[Point]:
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise FileNotFoundError("--slurm needs sbatch and squeue; run it on a login node")
    queued, jobs = _list_queued_jobs(), {}
    for point in points:  # reattach to the jobs that an interrupted sweep left in the queue
        if (path := point.get_job_path("job")).exists() and (job := path.read_text()) in queued:
            jobs[job] = point
    if new_points := [point for point in points if point not in jobs.values()]:
        executor = submitit.SlurmExecutor(new_points[0].get_job_path("").parent / "slurm")
        executor.update_parameters(job_name="oodlib", time=None, additional_parameters=options)
        try:
            submitted = executor.map_array(Point.execute_run, new_points)
        except submitit.core.utils.FailedJobError as error:
            raise ChildProcessError(f"Slurm rejected the jobs: {error}") from None
        for point, submission in zip(new_points, submitted, strict=True):
            jobs[submission.job_id] = point
            with write_atomically(point.get_job_path("job")) as temporary_path:
                temporary_path.write_text(submission.job_id)
    if jobs:
        _log_progress(f"waiting for the Slurm jobs {', '.join(jobs)}; Ctrl-C leaves them running")
    while jobs:
        time.sleep(_POLL_SECONDS)
        for job in sorted(jobs.keys() - _list_queued_jobs()):
            yield jobs.pop(job)


def _list_queued_jobs() -> set[str]:
    # submitit asks sacct, which a cluster without an accounting database lacks.
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise ChildProcessError(f"squeue failed: {result.stderr.strip()}")
    return set(result.stdout.split())


def _summarise_scores(scores: pd.DataFrame) -> list[dict[str, Any]]:
    if "part" in scores:  # own_data selects its method on the other rows, the validation split
        scores = scores[scores.part == "report"]
    # A gorilla record has several sets of artefacts within one dataset.
    scores = scores.assign(dataset=scores.get("set", scores.dataset))
    scores = scores.assign(unit=scores.get("unit", scores.id))
    results: dict[tuple[str, str], dict[str, Any]] = {}
    for name, metric in product(scores.dataset[scores.role == "ood"].unique(), _METRICS):
        rows = scores[(scores.role == "id") | (scores.dataset == name)]
        replicates = evaluation.bootstrap_metric(rows, metric).droplevel("dataset")
        bounds = evaluation.compute_bounds_by_method(rows, metric)
        summary = evaluation.widen_intervals(evaluation.summarise_replicates(replicates), bounds)
        for method, (value, low, high) in zip(summary.index, summary.to_numpy(), strict=True):
            labels = {"method": escape_formula(method), "ood_set": escape_formula(name)}
            row = results.setdefault((method, name), labels)
            row |= {metric: value, f"{metric}_low": low, f"{metric}_high": high}
    return [results[key] for key in sorted(results)]


def _read_notebook(notebook: str) -> Any:
    book_path = get_book_root() / "notebooks" / f"{notebook}.py"
    path = Path(notebook).expanduser() if Path(notebook).suffix else book_path
    if not path.is_file():
        raise FileNotFoundError(f"{notebook} is neither a file nor one of the book's notebooks")
    return jupytext.read(path)


def _list_parameters(notebook: Any) -> list[str]:
    # papermill's inspect_notebook misses a line that contains a second "=".
    nodes = ast.walk(ast.parse(get_parameters_source(notebook) or ""))
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def _parse_value(word: str) -> Any:
    if re.fullmatch(r"[+-]?\d+", word):
        return int(word)
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", word):
        return float(word)
    return {"True": True, "False": False, "None": None}.get(word, word)


def _format_value(value: Any) -> Any:
    if isinstance(value, str | list | dict):
        return escape_formula(value if isinstance(value, str) else json.dumps(value))
    return value


def _log_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
