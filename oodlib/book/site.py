"""Execute the notebooks with papermill and build the static site from the results.

``OUT/executed`` keeps each executed notebook with a digest of its inputs, ``OUT/source`` is what
Jupyter Book reads, and ``OUT/html`` is the site. No tracked file is written.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jupytext
import nbformat
from filelock import FileLock

from oodlib._core.hashing import hash_environment, hash_file_metadata, hash_files
from oodlib._core.storage import get_book_root, get_data_root, write_atomically
from oodlib._core.validation import check_choice
from oodlib.book.execution import (
    count_cores,
    execute_notebook,
    get_parameters_source,
    run_concurrently,
)
from oodlib.book.findings.claims import format_scoreboard

_MAX_JOBS = 4  # a job may use 4 GB of memory
_MARKER = ".oodlib-build"
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_NOT_EXECUTED = (
    "> **Not executed in this build.** Run `oodlib book` without `--only` to see results."
)
_OUT_OF_DATE = (
    "> **Out of date.** These results come from an earlier build, with other code, data or scale. "
    "Run `oodlib book` without `--only` to update them."
)


def build_site(
    out: Path,
    scale: str = "demo",
    only: Sequence[str] | None = None,
    root: Path | None = None,
    jobs: int | None = None,
) -> Path:
    """Build the book whose sources are in ``root``, and return the directory of the site.

    ``jobs`` notebooks execute concurrently: by default up to 4 at demo scale, and otherwise 1.
    """
    root, out = root or get_book_root(), out.expanduser().absolute()
    scripts = {script.stem: script for script in sorted((root / "notebooks").glob("*.py"))}
    for name in only or ():
        check_choice("--only", name, scripts)
    _prepare_output_directory(out, root)
    with FileLock(out / ".lock"):
        code = hash_environment()
        inputs = _hash_inputs(scripts, scale, code)
        requested = [script for name, script in scripts.items() if not only or name in only]
        stale = [page for path in requested if (page := _load_if_stale(path, out, scale, inputs))]
        # Longest jobs first, for load balancing: experiments, then pages with many cells.
        stale.sort(key=lambda page: (not page.parameters, -len(page.notebook.cells)))
        if jobs is None:
            jobs = max(1, min(count_cores(), _MAX_JOBS, len(stale))) if scale == "demo" else 1
        list(run_concurrently(partial(_execute_page, out=out, jobs=jobs), stale, jobs))
        _render_html(root, out, scripts.values(), code, inputs)
    return out / "html"


def _prepare_output_directory(out: Path, root: Path) -> None:
    """Create ``out``, or check that the directories to be replaced come from a previous build."""
    if out.resolve().is_relative_to((root / "book").resolve()):
        raise ValueError(f"--out must not be in the book's source directory, got {out}")
    existing = [name for name in ("executed", "source", "html") if (out / name).exists()]
    if existing and not (out / _MARKER).exists():
        raise ValueError(f"{out / existing[0]} is not from an earlier build; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()


class _Page(NamedTuple):
    name: str
    notebook: Any
    parameters: dict[str, str]
    input_digest: str


def _hash_inputs(scripts: Mapping[str, Path], scale: str, code: str) -> dict[str, str]:
    """Return, for each notebook, a digest of everything that it may read."""
    if not scripts:
        return {}
    root = next(iter(scripts.values())).parents[1]
    records = hash_files(root, [*root.glob("book/runs/**/*"), *root.glob("book/published/*")])
    data = scale if scale == "demo" else scale + hash_file_metadata([get_data_root()])
    digests = {}
    for name, script in scripts.items():
        notebook = jupytext.read(script)
        executes_notebooks = any("execute_notebook" in cell.source for cell in notebook.cells)
        sources = hash_files(root, scripts.values() if executes_notebooks else [script])
        key = [sources, code, records, data if get_parameters_source(notebook) else None]
        digests[name] = hashlib.sha256(repr(key).encode()).hexdigest()
    return digests


def _load_if_stale(script: Path, out: Path, scale: str, digests: dict[str, str]) -> _Page | None:
    """Return the page to execute, or None if its executed copy is up to date."""
    notebook, inputs = jupytext.read(script), digests[script.stem]
    is_experiment = get_parameters_source(notebook) is not None
    target = out / "executed" / f"{script.stem}.ipynb"
    if target.exists() and nbformat.read(target, 4).metadata.get("oodlib_inputs") == inputs:
        _log_progress(f"{script.stem}: unchanged")
        return None
    return _Page(script.stem, notebook, {"scale": scale} if is_experiment else {}, inputs)


def _execute_page(page: _Page, out: Path, jobs: int) -> None:
    _log_progress(f"{page.name}: executing")
    start_time, running_path = time.monotonic(), out / "executed" / f"{page.name}.running.ipynb"
    running_path.parent.mkdir(exist_ok=True)
    nbformat.write(page.notebook, running_path)
    try:
        execute_notebook(running_path, page.parameters, out, jobs)
    except ChildProcessError as error:
        raise ChildProcessError(f"notebook {page.name} {error}") from None
    executed = _clean_notebook(nbformat.read(running_path, 4))
    _merge_parameters(executed, page.parameters)
    executed.metadata["oodlib_inputs"] = page.input_digest
    with write_atomically(running_path.with_name(f"{page.name}.ipynb")) as temporary_path:
        nbformat.write(executed, temporary_path)
    running_path.unlink()
    _log_progress(f"{page.name}: done in {time.monotonic() - start_time:.0f} s")


def _log_progress(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # a single write, so that threads do not interleave


def _clean_notebook(notebook: Any) -> Any:
    """Remove progress bars, local paths and the jupytext pairing, which must not be published."""
    for key in ("papermill", "jupytext", "widgets"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        for key in ("papermill", "execution"):
            cell.metadata.pop(key, None)
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_progress_output(output)]
    return notebook


def _merge_parameters(notebook: Any, parameters: Mapping[str, str]) -> None:
    """Move injected values into the parameters cell, so that a reader's edits take effect."""
    for cell in list(notebook.cells):
        if "injected-parameters" in cell.metadata.get("tags", ()):
            notebook.cells.remove(cell)
        elif "parameters" in cell.metadata.get("tags", ()):
            for name, value in parameters.items():
                pattern = rf'^{name} = "[^"]*"'
                cell.source = re.sub(pattern, f'{name} = "{value}"', cell.source, flags=re.M)


def _is_progress_output(output: Any) -> bool:
    return output.get("name") == "stderr" or _WIDGET_MIME_TYPE in output.get("data", {})


def _create_note_cell(text: str) -> Any:
    return nbformat.v4.new_markdown_cell(text, id="build-note")


def _render_html(
    root: Path, out: Path, scripts: Iterable[Path], code: str, digests: Mapping[str, str]
) -> None:
    source, site = out / "source", out / "html"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(root / "book", source / "book")
    (source / "notebooks").mkdir()
    for name in ("_config.yml", "_toc.yml"):
        shutil.copyfile(root / name, source / name)
    for script in scripts:
        file_name = f"{script.stem}.ipynb"
        executed, page = out / "executed" / file_name, source / "notebooks" / file_name
        if executed.exists():
            notebook = nbformat.read(executed, 4)
            if notebook.metadata.get("oodlib_inputs") != digests[script.stem]:
                notebook.cells.insert(1, _create_note_cell(_OUT_OF_DATE))
            nbformat.write(notebook, page)
        else:
            notebook = jupytext.read(script)
            notebook.cells.insert(1, _create_note_cell(_NOT_EXECUTED))
            nbformat.write(_clean_notebook(notebook), page)
    toc = (root / "_toc.yml").read_text("utf-8")
    findings = sorted(source.glob("notebooks/*_findings.ipynb"), key=lambda p: toc.find(p.stem))
    pages = {f"../notebooks/{page.name}": json.loads(page.read_bytes()) for page in findings}
    (source / "book" / "scoreboard.txt").write_text(format_scoreboard(pages), "utf-8")

    inputs, stamp = code + hash_files(source, source.rglob("*")), site / ".inputs"
    if stamp.exists() and stamp.read_text() == inputs:
        _log_progress("site: unchanged")
        return
    _log_progress("site: building")
    # Always a clean build: an incremental one omits the warnings of unchanged pages.
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    command = [*jupyter_book, "build", str(source), "--warningiserror", "--keep-going", "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        report = result.stderr.partition("Traceback (most recent")[0].strip() or result.stderr
        raise ChildProcessError(f"the site did not build:\n{report}")
    with write_atomically(site) as temporary_path:
        (source / "_build" / "html").rename(temporary_path)
        (temporary_path / stamp.name).write_text(inputs)
