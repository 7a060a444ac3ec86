"""Sweeps of a small notebook: locally, and on Slurm if enabled."""

import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_image

from oodlib import metrics, runs
from oodlib._core.storage import get_book_root
from oodlib.book import sweep
from oodlib.cli import main

HEADER = (get_book_root() / "notebooks/detectors.py").read_text("utf-8").partition("# %%")[0]
NOTEBOOK = """
# %% tags=["parameters"]
seed = 0  # such as seed=1
note = ""
out = None
overwrite = False

# %%
import time
from pathlib import Path
import numpy as np, pandas as pd
from oodlib import runs

with open("started", "a") as log:
    print(seed, file=log)
while Path(f"stall-{seed}").exists():
    time.sleep(0.1)
assert not Path(f"fail-{seed}").exists(), "injected failure"
roles = [("id", np.arange(4.0) + seed), ("ood", np.arange(4.0))]
scores = pd.concat(runs.score_rows("m", r, r, [r + i for i in "abcd"], s) for r, s in roles)
run = runs.Run("toy", dict(scale="demo", seed=seed, out=out, overwrite=overwrite))
run.save({"scores": scores}, device="cpu", checksums={}, results={})
"""


@pytest.fixture(autouse=True)
def toy_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toy.py").write_text(HEADER + NOTEBOOK)


def list_started_seeds():
    return sorted(Path("started").read_text().split()) if Path("started").exists() else []


def read_table():
    return pd.read_csv("runs/sweeps/toy/sweep.csv")


def test_only_the_failed_run_is_reported_and_retried(capsys):
    command = ["sweep", "toy.py", "-p", "seed", "0,4", "-r", "note", "=a,b", "--jobs", "2"]
    Path("fail-4").touch()
    assert main(command) == 1
    assert "AssertionError: injected failure" in capsys.readouterr().err
    assert read_table().status.tolist() == ["done", "failed"]
    Path("fail-4").unlink()
    assert main(command) == main(command) == 0
    assert list_started_seeds() == ["0", "4", "4"]
    assert read_table()[["p.seed", "auroc", "fpr95_id"]].values.tolist() == [[0, 0.5, 1], [4, 1, 0]]
    assert set(read_table()["p.note"]) == {"'=a,b"}


@pytest.mark.parametrize("value", ["photos", "other, photos", ["photos"], "list.csv"])
def test_run_name_depends_on_input_data(value, monkeypatch):
    def get_name():
        [point] = sweep.list_points("toy.py", {"note": [value]}, Path("photos/out"))
        return point.directory.name

    write_image(Path("photos/a.png"), 0)
    Path("list.csv").write_text("path\nphotos/a.png")
    first = get_name()
    write_image(Path("photos/out/result.png"), 0)
    assert get_name() == first
    write_image(Path("photos/a.png"), 1)
    assert (second := get_name()) != first
    monkeypatch.setattr(sweep, "hash_environment", lambda: "edited")
    assert get_name() != second


def test_edited_table_is_not_replaced(capsys):
    assert main(["sweep", "toy.py"]) == 0
    Path("runs/sweeps/toy/sweep.csv").write_text("annotated")
    assert main(["sweep", "toy.py", "-p", "seed", "1"]) == 1
    assert "sweep.csv was edited" in capsys.readouterr().err and list_started_seeds() == ["0"]
    assert Path("runs/sweeps/toy/sweep.csv").read_text() == "annotated"


def test_run_name_depends_on_parameters_and_code():
    def list_names(**grid):
        return [point.directory.name for point in sweep.list_points("toy.py", grid, Path("out"))]

    first = list_names(seed=[1, 2, 1], note=["a"])
    assert len(first) == 2 and first[1:] == list_names(note=["a"], seed=[2])
    Path("toy.py").write_text(f"{HEADER}# %% [markdown]\n# More words.\n{NOTEBOOK}")
    assert list_names(seed=[1, 2], note=["a"]) == first
    Path("toy.py").write_text(f"{HEADER}{NOTEBOOK}more_code = 1\n")
    assert not set(list_names(seed=[1, 2], note=["a"])) & set(first)
    assert sweep.parse_values("1, 1e-3,True,None,nan,a.b") == [1, 0.001, True, None, "nan", "a.b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("toy.py -p sead 1", "did you mean 'seed'"),
        ("toy.py -p seed 1,,2", "empty value"),
        ("toy.py -p seed 1 -p seed 2", "twice"),
        ("toy.py -p out a,b", "--out"),
        ("toy.py -y [1]", "must be a mapping"),
        ("toy.py --slurm gpu", "sbatch's options"),
        ("toy.py --jobs 0", "at least 1"),
        (
            "toy.py -p seed {0} -p note {0}".format(",".join(map(str, range(40)))),
            "at most 1000, got 1600",
        ),
        ("locoop_findings", "not an experiment"),
        ("nope", "neither a file"),
    ],
    ids=lambda text: text[:24],
)
def test_invalid_sweep_fails_before_any_run(arguments, message, capsys):
    assert main(["sweep", *arguments.split()]) == 1
    assert message in capsys.readouterr().err and not list_started_seeds()


def test_stream_is_compared_with_its_paired_id_scores():
    scores = runs.recorded("detectors", "resnet50").scores.query("method in ['oodd', 'knn']")
    table = pd.DataFrame(sweep._summarise_scores(scores)).set_index(["method", "ood_set"])
    for method, rows in scores.fillna({"against": "dtd", "shuffle": 0}).groupby("method"):
        expected = [
            metrics.auroc(
                stream.query("role == 'id' and against == 'dtd'").score,
                stream.query("dataset == 'dtd'").score,
            )
            for _, stream in rows.groupby("shuffle")
        ]
        assert table.auroc[method, "dtd"] == pytest.approx(np.mean(expected))


@pytest.mark.skipif(
    not (os.environ.get("OODLIB_TEST_SLURM") and shutil.which("sbatch")),
    reason="submits Slurm jobs; set OODLIB_TEST_SLURM=1 to enable",
)
def test_slurm_sweep_resumes_after_a_cancelled_job():
    command = ["sweep", "toy.py", "-p", "seed", "1,2,3", "--slurm", "time=5"]
    second = sweep.list_points("toy.py", {"seed": [2]}, Path("runs/sweeps/toy"))[0]

    def kill_job():
        while "2" not in list_started_seeds():
            time.sleep(0.2)
        subprocess.run(["scancel", second.get_job_path("job").read_text()], check=True)

    Path("stall-2").touch()
    threading.Thread(target=kill_job, daemon=True).start()
    assert main(command) == 1
    assert read_table().status.tolist() == ["done", "failed", "done"]
    Path("stall-2").unlink()
    assert main(command) == 0
    assert (
        list_started_seeds() == ["1", "2", "2", "3"] and read_table().auroc.is_monotonic_increasing
    )
