"""The Invisible Gorilla experiment at ``full`` scale, on small copies of the official layouts."""

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
from helpers import run_git, write_image
from PIL import Image

from oodlib import gorilla, runs
from oodlib._core.storage import get_book_root
from oodlib.cli import main
from oodlib.data import artefact_sets
from oodlib.data.catalogue import find_dataset

LISTS = {
    ("none", ""): "Training data/training_data.txt",
    ("ink", "red"): "Ink_annotations/red.txt",
    ("ink", "purple"): "Ink_annotations/purple.txt",
    ("chart", "orange"): "Colour_chart/below_10p_coverage/orange.txt",
    ("chart", "blue"): "Colour_chart/below_10p_coverage/white.txt",
}


@pytest.fixture
def isic(tmp_path, monkeypatch):
    """Create two isic-cli download directories, and a local mock of the authors' repository."""
    directory, repo = tmp_path / "data/isic", tmp_path / "hub/owner/name"
    synthetic = find_dataset("lesions").load_marked().take([*range(40), *range(120, 160)])
    lines, rows = dict.fromkeys(artefact_sets._ISIC_LISTS, ""), []
    for index, key in enumerate(zip(synthetic.artefacts, synthetic.colours, strict=True)):
        name, (image, label) = f"ISIC_{index:07}", synthetic.images[index]
        (collection := directory / ("70", "212")[index % 2]).mkdir(parents=True, exist_ok=True)
        image.resize((200, 150)).save(collection / f"{name}.jpg")
        # The real lists contain duplicates, and paths from the authors' file system.
        lines[f"annotations/{LISTS[key]}"] += f"../../data/2020/train/{name}.jpg\n" * 2
        rows.append([name, ("Benign", "Malignant")[label], f"IL_{index // 2}", f"IP_{index // 4}"])
    lines["annotations/Ink_annotations/black.txt"] = "ISIC_0000000.jpg\nISIC_0000006.jpg\n"
    table = pd.DataFrame(rows, columns=["isic_id", "diagnosis_1", "lesion_id", "patient_id"])
    table.loc[2, "diagnosis_1"] = "Indeterminate"
    table[::2].to_csv(directory / "70/metadata.csv", index=False)
    legacy_table = table[1::2].assign(benign_malignant=table.diagnosis_1.str.lower())
    legacy_table.drop(columns=["diagnosis_1", "patient_id"]).to_csv(
        directory / "212/metadata.csv", index=False
    )

    for name, text in (lines | {"download_ISIC_datasets.sh": "# collections"}).items():
        (repo / "data/ISIC" / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / "data/ISIC" / name).write_text(text)
    for command in (["init"], ["config", "uploadpack.allowFilter", "true"], ["add", "."]):
        run_git(repo, *command)
    run_git(repo, "commit", "-m", "lists")
    monkeypatch.setattr(
        artefact_sets, "_ISIC_LIST_SOURCE", ("owner/name", run_git(repo, "rev-parse", "HEAD"))
    )
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{(tmp_path / 'hub').as_uri()}/.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    with pytest.raises(FileNotFoundError, match="oodlib data get isic_archive"):
        gorilla.study("isic", "full")
    assert main(["data", "get", "isic_archive"]) == 0
    return directory


def write_mvtec(root, name):
    directory, seeds = root / "mvtec_anomaly_detection" / name, iter(range(1000))
    defects = {
        "pill": "contamination crack faulty_imprint scratch",
        "metal_nut": "bent flip scratch",
    }
    counts = dict.fromkeys([*defects[name].split(), "good", "combined"], 5) | {"color": 25}
    for kind, count in counts.items():
        for index in range(count):
            write_image(directory / f"test/{kind}/{index:03}.png", next(seeds))
            if kind == "good":
                write_image(directory / f"train/good/{index:03}.png", next(seeds))
                continue
            mask = Image.new("L", (96, 72))
            mask.paste(255, (20, 20, 40 + index, 40))
            (directory / "ground_truth" / kind).mkdir(parents=True, exist_ok=True)
            mask.save(directory / f"ground_truth/{kind}/{index:03}_mask.png")
    return directory


def run_full(tmp_path, **parameters):
    """Execute the notebook with the paper's recipe, at a reduced size."""
    notebook = nbformat.read(get_book_root() / "notebooks/gorilla.ipynb", 4)
    small = {"side": 64, "epochs": 2, "external_epochs": 1, "grid": 1, "twins": 6}
    parameters = {"scale": "full", "out": str(tmp_path / "record")} | small | parameters
    papermill.execute_notebook(notebook, None, parameters, cwd=tmp_path, progress_bar=False)
    record = runs.load(tmp_path / "record")
    actual = record.info["parameters"]
    assert (actual["pretrained"], actual["optimiser"], actual["rate"]) == (
        False,
        "sgd",
        0.001,
    )
    return record, record.tables["sets"].set_index("set")


def test_isic_runs_from_official_annotations(isic, tmp_path):
    record, sets = run_full(tmp_path, skip="reject-class,outlier-exposure,odin,corp,tapuud")
    real = sets[sets.benchmark.str.startswith("real")]
    assert dict(zip(real.index, zip(real.group, real.images, strict=True), strict=True)) == {
        "real chart, grey": ("dissimilar", 8),
        "real chart, orange": ("similar", 8),
        "real ink, black": ("dissimilar", 1),  # also in the artefact-free list
        "real ink, purple": ("dissimilar", 7),  # an eighth image is in two ink lists
        "real ink, red": ("similar", 8),
    }
    assert sum(record.info["results"]["images"].values()) == 48 - 2
    assert {"laid ink", "recoloured chart"} <= set(sets.benchmark)
    scores = record.scores
    projected = scores[scores.method == "mahalanobis+projection"]
    assert "real ink, red" in set(projected["set"])
    assert not set(projected.id) & set(scores.id[scores["set"].str.startswith("real chart")])


def test_isic_groups_by_patient_and_validates_metadata(isic):
    marked = find_dataset("isic_archive").load_marked()
    units = {name[-11:-4]: unit for name, unit in zip(marked.images.ids, marked.units, strict=True)}
    assert [units[f"{i:07}"] for i in (1, 3, 4, 5)] == ["IP_0", "IP_0", "IP_1", "IP_1"]

    path = isic / "70/metadata.csv"
    text = path.read_text()
    path.write_text(text.replace(",", ", ").replace("\n", "\r\n"), "utf-8-sig")
    assert np.array_equal(find_dataset("isic_archive").load_marked().units, marked.units)
    path.write_text(text.replace(",", ";"))
    with pytest.raises(ValueError, match="with commas between"):
        find_dataset("isic_archive").load_marked()
    path.unlink()
    with pytest.raises(FileNotFoundError, match="has a row for ISIC_0000000"):
        find_dataset("isic_archive").load_marked()
    (isic / "212/ISIC_0000001.jpg").unlink()
    assert find_dataset("isic_archive").find_invalid_files() == ["isic/ISIC_0000001.jpg"]


@pytest.mark.parametrize(
    ("task", "model", "classes", "groups"),
    [
        ("pill", "resnet18", 5, {"red": ("similar", 12), "yellow": ("dissimilar", 6)}),
        ("metal-nut", "test_vit", 4, {"black": ("similar", 8), "blue": ("dissimilar", 8)}),
    ],
)
def test_mvtec_runs_from_official_layout(tmp_path, task, model, classes, groups):
    name = task.replace("-", "_")
    assert main(["data", "get", f"mvtec_{name}"]) == 1
    directory = write_mvtec(tmp_path / "data", name)
    methods = "mahalanobis,mbm,knn,lof,gram,msp,realnvp"
    record, sets = run_full(tmp_path, task=task, model=model, methods=methods)
    assert {row.colour: (row.group, row.images) for row in sets.itertuples()} == groups
    assert record.tables["predictions"].label.nunique() == classes
    assert sum(record.info["results"]["images"].values()) == 5 * classes + 5
    assert sets.to_region.notna().all() and set(methods.split(",")) <= set(record.scores.method)
    (directory / "ground_truth/color/001_mask.png").unlink()
    assert main(["data", "check", f"mvtec_{name}"]) == 1
