"""The Makefile's interpreter check, and the files that state the Python version."""

import shutil
import subprocess
import tomllib

import pytest

from oodlib._core.storage import get_book_root

ROOT = get_book_root()
VERSION = (ROOT / ".python-version").read_text().strip()


def write_interpreter(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {version}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def plan_make(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / name, tmp_path)

    def run_make(python):
        command = ["make", "--dry-run", "--no-print-directory", "lint", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run_make


def test_wrong_interpreter_gives_a_one_line_error(plan_make, tmp_path):
    result = plan_make(write_interpreter(tmp_path / "old", "3.11"))
    [line] = result.stderr.splitlines()
    assert result.returncode and f"Python {VERSION} is required" in line and "is 3.11" in line


@pytest.mark.parametrize(("venv_version", "is_recreated"), [("3.11", True), (VERSION, False)])
def test_venv_is_recreated_only_for_another_version(
    plan_make, tmp_path, venv_version, is_recreated
):
    write_interpreter(tmp_path / ".venv/bin/python", venv_version)
    (tmp_path / ".venv/.installed").touch()
    commands = plan_make(write_interpreter(tmp_path / "python", VERSION)).stdout
    assert ("venv --clear" in commands) == is_recreated and "--only-binary :all:" in commands


def test_python_version_is_consistent_and_the_lock_has_only_pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={VERSION}"
    assert f"python={VERSION}\n" in (ROOT / "environment.yml").read_text()
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    assert all(line.count("==") == 1 and "/" not in line for line in lines)
