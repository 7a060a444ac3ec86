"""Notebook execution with papermill, in subprocesses so that several can run concurrently."""

__lazy_modules__ = ["joblib", "papermill", "traitlets.config"]

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import nbformat
import papermill
from joblib import cpu_count
from traitlets.config import Config

from oodlib._core.validation import check_range

_KERNEL_ENVIRONMENT = {
    # Another "python3" kernel on the machine must not shadow this environment's.
    "JUPYTER_PATH": str(Path(sys.prefix, "share", "jupyter")),
}


def count_cores() -> int:
    """Return the number of CPUs available to this process, within any container quota."""
    return int(cpu_count())


def execute_notebook(path: Path, parameters: Mapping[str, Any], cwd: Path, jobs: int = 1) -> None:
    """Execute a notebook in place, with ``1 / jobs`` of the CPU cores.

    A failure raises ``ChildProcessError``, which names the cell and the exception.
    """
    threads = {"OMP_NUM_THREADS": str(max(1, count_cores() // jobs))} if jobs > 1 else {}
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__, path.absolute()],
        input=json.dumps(parameters),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if jobs > 1 else None,  # their progress bars would interleave
        text=True,
        cwd=cwd,
        env=threads | os.environ | _KERNEL_ENVIRONMENT,
    )
    if status := result.returncode:
        raise ChildProcessError(result.stdout.strip() or f"was terminated (exit status {status})")


def run_concurrently[Task](
    function: Callable[[Task], None], tasks: Sequence[Task], jobs: int
) -> Iterator[Task]:
    """Run ``jobs`` tasks at a time and yield each on completion. An error cancels the queue."""
    check_range("jobs", jobs, 1)
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(function, task): task for task in tasks}
        for future in as_completed(futures):
            future.result()
            yield futures[future]
    finally:
        pool.shutdown(cancel_futures=True)


def get_parameters_source(notebook: nbformat.NotebookNode) -> str | None:
    """Return the source of the cell tagged ``parameters``, or None if there is none."""
    tagged = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    return next((cell.source for cell in tagged), None)


def _run_papermill(path: str, parameters: dict[str, Any]) -> str:
    """Execute the notebook; return an error message, or an empty string on success."""
    try:
        papermill.execute_notebook(
            path, path, parameters, stderr_file=sys.stderr,
            config=Config({"KernelManager": {"transport_encryption": "required"}}),
            progress_bar={"desc": Path(path).stem, "disable": None, "leave": False},
        )  # fmt: skip
    except papermill.PapermillExecutionError as error:
        return (
            f"failed in cell [{error.exec_count}]: {error.ename}: {error.evalue}\n"
            f"The traceback is in {path}"
        )
    except Exception as error:  # such as a kernel that died, usually out of memory
        return f"failed: {error}"
    return ""


if __name__ == "__main__":
    # The kernel inherits stdout; redirect it, so that the parent reads only the error message.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(message := _run_papermill(sys.argv[1], json.load(sys.stdin)), file=report, flush=True)
    sys.exit(bool(message))
