import os
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import papermill
import pytest

from oodlib._core.storage import get_book_root
from oodlib.book.notebook import Parameters, render_source

SCRIPTS = sorted((get_book_root() / "notebooks").glob("*.py"))
DEFAULTS = {"scale": "demo", "seed": 0, "device": "auto", "out": None, "overwrite": False}


def check_parameters(**injected):
    namespace = {"detectors": "a module that the notebook imported"}
    namespace["parameters"] = parameters = Parameters(namespace)
    namespace |= DEFAULTS | {"rate": 0.1, "_i3": "IPython's history"} | injected
    return parameters.check_values(rate=float)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_pair_is_in_sync_and_stores_no_outputs(script):
    paired = nbformat.read(script.with_suffix(".ipynb"), 4)

    def get_inputs(notebook):
        return [(cell.source, cell.metadata.get("tags")) for cell in notebook.cells]

    assert get_inputs(paired) == get_inputs(jupytext.read(script)), "run: make sync"
    assert not any(cell.get("outputs") for cell in paired.cells), "run: make sync"
    assert paired.metadata.kernelspec.name == "python3"


def test_make_sync_uses_the_newer_file_clears_outputs_and_keeps_cell_ids(tmp_path):
    for name in ("Makefile", ".python-version", "jupytext.toml"):
        shutil.copy(get_book_root() / name, tmp_path)
    (directory := tmp_path / "notebooks").mkdir()
    script, notebook = (get_book_root() / f"notebooks/primer.{ext}" for ext in ("py", "ipynb"))
    original = {"py": script.read_text(), "ipynb": notebook.read_text()}
    executed = nbformat.read(notebook, 4)
    executed.cells[1].update(outputs=[nbformat.v4.new_output("stream")], execution_count=1)
    edited = {ext: text.replace("import numpy", "import cupy") for ext, text in original.items()}
    assert edited["py"] != original["py"]
    # For each notebook: its files, the suffix of the newer one, and the expected files.
    cases = {
        "unchanged": (original, "py", original),
        "executed": (original | {"ipynb": nbformat.writes(executed)}, "ipynb", original),
        "script_edited": (original | {"py": edited["py"]}, "py", edited),
        "notebook_edited": (original | {"ipynb": edited["ipynb"]}, "ipynb", edited),
    }
    for name, (files, newer, _) in cases.items():
        for ext, text in files.items():
            (path := directory / f"{name}.{ext}").write_text(text)
            os.utime(path, (0, 1e9 + 60 * (ext == newer)))
    command = ["make", "sync", "READY=", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    for name, (*_, expected) in cases.items():
        assert {ext: (directory / f"{name}.{ext}").read_text() for ext in expected} == expected


def test_rendered_source_keeps_only_the_summary_of_a_docstring():
    def get_one():
        """Summary.

        Returns:
            One.
        """
        return 1

    def get_two():
        """Short."""
        return 2

    lines = render_source(get_one, get_two).data.splitlines()
    assert lines[2:4] == ['    """Summary."""', "    return 1"]
    assert lines[6:8] == ['    """Short."""', "    return 2"]


def test_beyond_output_directory_depends_on_the_record(tmp_path):
    notebook = nbformat.read(get_book_root() / "notebooks/beyond.ipynb", 4)
    end = next(i for i, cell in enumerate(notebook.cells) if "runs.Run(" in cell.source)
    notebook.cells = notebook.cells[: end + 1]
    notebook.cells[-1].source += "\nrun.folder.mkdir(parents=True)"
    for seed in (1, 2):
        record = str(get_book_root() / f"book/runs/oco/dinov2-seed-{seed}")
        papermill.execute_notebook(notebook, None, {"record": record}, cwd=tmp_path)
    assert len(list((tmp_path / "runs/beyond").iterdir())) == 2


def test_valid_parameters_are_returned():
    injected = {"seed": 3, "rate": 1, "out": "here"}
    assert check_parameters(**injected) == DEFAULTS | injected


@pytest.mark.parametrize(
    ("injected", "message"),
    [
        ({"sead": 1}, "did you mean 'seed'"),
        ({"detectors": "msp"}, "parameter name must be one of .* got 'detectors'"),
        ({"overwrite": "false"}, "-p overwrite False"),
        ({"overwrite": 0}, "must be bool"),
        ({"seed": True}, "must be int"),
        ({"seed": 1.5}, "must be int"),
        ({"seed": -1}, "seed must be at least 0, got -1"),
        ({"rate": "1e-3x"}, "must be float"),
        ({"out": 2027}, "-r out VALUE"),
        ({"scale": "Subset"}, "must be one of"),
    ],
)
def test_invalid_parameter_raises(injected, message):
    with pytest.raises(ValueError, match=message):
        check_parameters(**injected)


def test_scale_defaults_apply_only_to_unset_parameters():
    namespace = {}
    parameters = Parameters(namespace)
    namespace |= DEFAULTS | {"scale": "subset", "views": 0, "shots": None}
    parameters.apply_scale_defaults(views=(2, 8, 0), shots=(8, 1, 16))
    checked = parameters.check_values(views=int, shots=int)
    assert (checked["views"], checked["shots"], namespace["shots"]) == (0, 1, 1)


def test_check_can_be_rerun_after_later_cells():
    namespace = {}
    parameters = Parameters(namespace)
    namespace |= DEFAULTS
    parameters.check_values()
    namespace |= {"scores": [], "seed": 2}
    assert parameters.check_values()["seed"] == 2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"scael": "subset"}, "did you mean 'scale'"), ({"scale": "subset"}, "oodlib data get")],
)
def test_invalid_parameter_stops_papermill(parameters, message, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match=message):
        papermill.execute_notebook(
            get_book_root() / "notebooks/detectors.ipynb",
            tmp_path / "o.ipynb",
            parameters,
            cwd=tmp_path,
        )
