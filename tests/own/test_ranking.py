"""From image directories to a saved detector, and from that file to predictions."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tracemalloc

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import timm
import torch
from helpers import create_clusters, create_tiny_open_clip
from PIL import Image
from safetensors.torch import save_file

import oodlib
from oodlib import Features, data, detectors, metrics, own, runs, shipping
from oodlib._core.storage import get_book_root
from oodlib.cli import main
from oodlib.detectors import _serialization

HOSTILE = "<b>$x$"
COLOURS = {HOSTILE: (200, 60, 60), "=cmd": (60, 200, 60), "Zoë b": (60, 60, 200)}


def write_set(directory, colours, count, seed):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            coarse = rng.normal(colour, 25, (6, 6, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(coarse).resize((48, 48)).save(directory / name / f"={index}+1 <i>.png")
    return directory


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Folders, weights, and the results of one run of the notebook on them."""
    root = tmp_path_factory.mktemp("own")
    write_set(root / "train", COLOURS, 25, 0)
    write_set(root / "test", dict(list(COLOURS.items())[::2]), 30, 1)
    write_set(root / HOSTILE, {"": (200, 200, 200)}, 12, 2)
    with Image.open(root / "train" / HOSTILE / "=3+1 <i>.png") as image:
        image.save(root / "test" / HOSTILE / "copy.TIFF")
    (root / "test" / HOSTILE / "broken.jpg").write_text("no picture")
    for name, seed in (("weights", 0), ("others", 1)):
        torch.manual_seed(seed)
        model = timm.create_model("test_resnet", num_classes=5, zero_init_last=False)
        state = {f"module.{key}": value for key, value in model.state_dict().items()}
        save_file(state, root / f"{name}.safetensors")
    parameters = {"train": "train", "test": "test", "ood": [str(root / HOSTILE)], "out": "results"}
    parameters |= {"model": "test_resnet", "weights": "weights.safetensors"}
    parameters |= {"skip_unreadable": True, "audit": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OODLIB_CACHE", str(root / "cache"))
        notebook = nbformat.read(get_book_root() / "notebooks/own_data.ipynb", 4)
        papermill.execute_notebook(notebook, None, parameters, cwd=root, progress_bar=False)
    return root


def run_score_command(capfd, *arguments):
    status = main(["score", *map(str, arguments)])
    printed = capfd.readouterr()
    return pd.read_csv(io.StringIO(printed.out)) if status == 0 else None, printed.err


def test_selection_and_reporting_use_disjoint_splits(root):
    scores = runs.load(root / "results").scores
    board = pd.read_csv(root / "results/leaderboard.csv", index_col="method")
    assert sorted(board.index) == sorted(own.METHODS.split(","))
    for part, column in (("pick", "picking_auroc"), ("report", "auroc")):
        for method, rows in scores[scores.part == part].groupby("method"):
            expected = metrics.auroc(rows.score[rows.role == "id"], rows.score[rows.role == "ood"])
            assert board.at[method, column] == pytest.approx(expected)
    assert scores.groupby("id").part.nunique().max() == 1
    assert list(board.index[board.winner]) == [board.picking_auroc.idxmax()]
    assert (board.auroc_low <= board.auroc).all() and board.tied_with_best.any()


def test_cli_scores_match_the_notebook(root, capfd):
    detector, weights = root / "results/detector.safetensors", root / "weights.safetensors"
    _, error = run_score_command(capfd, detector, root / "test", "--weights", weights)
    assert "broken.jpg" in error
    actual, error = run_score_command(
        capfd, detector, root / "test", "--weights", weights, "--skip-unreadable"
    )
    assert list(actual) == ["path", "score", "in_distribution"] and "skipped: 1" in error
    expected = (
        pd.read_csv(root / "results/scores.csv").query("set == 'test'").merge(actual, on="path")
    )
    assert len(expected) == 60 and (expected.part == "calibrate").sum() == 19
    np.testing.assert_allclose(expected.score_x, expected.score_y, 1e-3, 1e-5)
    others = expected[expected.part != "calibrate"]  # one of those lies exactly on the threshold
    assert others.in_distribution_x.equals(others.in_distribution_y)

    one, _ = run_score_command(
        capfd, detector, root / HOSTILE / "=1+1 <i>.png", "--weights", weights
    )
    assert one.path.tolist() == ["./=1+1 <i>.png"] and not one.in_distribution[0]


def test_report_escapes_names_and_is_self_contained(root):
    page = (root / "results/report.html").read_text("utf-8")
    assert "&lt;b&gt;$x$" in page and HOSTILE not in page and "<i>" not in page
    assert page.count("<img") == page.count('src="data:image/') >= 2 and "http:" not in page
    assert "unreadable: 1; the same image: 1" in page
    assert str(root) not in page + (root / "results/run.json").read_text()
    assert runs.load(root / "results").info["parameters"]["train"].startswith("path:")
    assert len({path.stat().st_mode for path in (root / "results").iterdir()}) == 1
    assert str(root).encode() not in (root / "results/detector.safetensors").read_bytes()
    for name in ("scores", "problems"):
        words = pd.read_csv(root / f"results/{name}.csv").select_dtypes(exclude=["number", "bool"])
        assert not words.stack().str.match(r"[=+\-@]").any()
    audit = runs.load(root / "results").tables["audit"]
    assert len(audit) == 9 and audit.value.between(0, 1).all() and audit.value.nunique() > 1


def test_invalid_detector_file_error_names_the_cause(root, tmp_path, capfd, monkeypatch):
    good, images = root / "results/detector.safetensors", root / HOSTILE
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-20])
    torch.save({}, tmp_path / "weights.pth")
    train, id_features, _ = create_clusters()
    detectors.create("knn").fit(train).save(tmp_path / "raw")
    detectors.create("knn").fit(train).calibrate(id_features).save(tmp_path / "arrays")
    foreign = detectors.load(good)
    foreign.backbone_["origin"] = {"loader": "timm", "name": "local-dir:/somewhere"}
    foreign.save(tmp_path / "foreign")
    with monkeypatch.context() as future:
        future.setattr(_serialization, "FORMAT", 99)
        foreign.save(tmp_path / "newer")
    cases = {
        "pass that file too": [good, images],
        "other weights": [good, images, "--weights", root / "others.safetensors"],
        "can run code": [good, images, "--weights", tmp_path / "weights.pth"],
        "does not fit": [good, images, "--weights", good],
        "no directory or image": [good, tmp_path / "nowhere"],
        "damaged": [tmp_path / "cut", images],
        "upgrade oodlib": [tmp_path / "newer", images],
        "no threshold": [tmp_path / "raw", images],
        "names no backbone": [tmp_path / "arrays", images],
        "not one of timm's": [tmp_path / "foreign", images],
    }
    for message, arguments in cases.items():
        actual, error = run_score_command(capfd, *arguments)
        assert actual is None and message in error


def test_saved_detector_keeps_preprocessing_layer_and_head(root, tmp_path):
    weights = root / "weights.safetensors"
    backbone = shipping.open_backbone("test_resnet", weights)
    backbone = backbone.with_preprocessing({"input_size": (3, 40, 40), "mean": (0.1, 0.2, 0.3)})
    images = data.from_folder(root / "train")
    every = oodlib.extract(backbone, images, layers={"mean": ["layer1"]})
    every = every.with_head(oodlib.fit_head(every))
    for detector in (detectors.create("energy"), detectors.create("knn", layer="layer1")):
        detector.fit(every.take(np.s_[::2])).calibrate(every.take(np.s_[1::2]))
        detector.save(tmp_path / "d.safetensors")
        actual = shipping.load(tmp_path / "d.safetensors", weights).score(images)
        np.testing.assert_allclose(actual, detector.score(every), 1e-3, 1e-4)


def test_scoring_memory_is_constant(root, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "_CHUNK_SIZE", 16)
    shipped = shipping.load(root / "results/detector.safetensors", root / "weights.safetensors")
    for index in range(5):
        shutil.copytree(root / "train", tmp_path / "many" / str(index))
    tracemalloc.start()
    held = [tracemalloc.get_traced_memory()[0] for _ in shipped.score_files(tmp_path / "many")]
    tracemalloc.stop()
    assert len(held) == 24 and min(held[-6:]) - min(held[4:10]) < 120_000
    assert not (tmp_path / "cache").exists()


def test_calibration_refuses_training_rows(tmp_path):
    train, id_features, _ = create_clusters()
    mixed = Features(np.r_[id_features.embeddings, train.embeddings[7:8]])
    detectors.create("knn").fit(train).save(tmp_path / "d.safetensors")
    with pytest.raises(ValueError, match="fitted on 1 of the held-out images, such as '100'"):
        detectors.load(tmp_path / "d.safetensors").calibrate(mixed)
    whole_numbers = Features(np.indices((12, 12, 12)).reshape(3, -1).T - 6.0)
    assert len(set(whole_numbers.fingerprints)) == len(whole_numbers)


def rank_methods(root, backbone, sets, methods, options=None):
    chosen = own.choose(methods, options)
    collection = own.gather({name: data.from_folder(root / path) for name, path in sets.items()})
    shared, features = own.extract_for(chosen, oodlib.load_backbone(backbone), collection)
    collection = collection.split(shared.embeddings, tpr=0.8)
    contest = own.rank(chosen, features, collection, tpr=0.8)
    return collection, contest, own.Report(collection, contest, 0.8).page()


def test_without_ood_images_classes_are_held_out(root, tiny_resnet):
    collection, contest, page = rank_methods(root, tiny_resnet, {"train": "train"}, "knn,msp")
    assert contest.basis == "classes" and "holding classes out" in page
    ood_rows = contest.scores[contest.scores.role == "ood"]
    classes = ood_rows.id.str.split("/").str[1].groupby(ood_rows.fold).unique()
    assert sorted(name for [name] in classes) == sorted(COLOURS)
    assert contest.picked["knn"] > 0.9
    assert len(contest.winner.detector.seen_) == len(collection.rows("fit"))


@pytest.mark.parametrize("ood", [{}, {"odd": HOSTILE}])
def test_flat_directory_is_one_class(root, tiny_resnet, ood):
    sets = {"train": "train/=cmd"} | ood
    _, contest, page = rank_methods(root, tiny_resnet, sets, "msp,knn,mahalanobis")
    assert list(contest.left_out) == ["msp"] and "Left out: msp needs logits" in page
    assert ("Nothing was ranked" in page) == (not ood) and len(contest.leaderboard()) == 2


@pytest.mark.parametrize("method", ["locoop", "oco"])
def test_trained_detectors_are_ranked_and_reloaded(
    root, method, tiny_resnet, tmp_path, monkeypatch
):
    def create_vit(name, **options):
        torch.manual_seed(0)
        return timm.create_model("test_vit", depth=1, **options)

    # Only the downloads are replaced: saving and loading go through the real loaders.
    monkeypatch.setattr("oodlib.features.dino.create_pretrained", create_vit)
    monkeypatch.setattr("open_clip.create_model", lambda *args, **options: create_tiny_open_clip())
    sets = {"train": "train", "odd": HOSTILE}
    collection, contest, _ = rank_methods(root, tiny_resnet, sets, method, {method: {"epochs": 2}})
    contest.winner.detector.save(tmp_path / "d.safetensors")
    images = collection.images.take(contest.verdicts.index)
    actual = shipping.load(tmp_path / "d.safetensors").score(images)
    np.testing.assert_allclose(actual, contest.verdicts.score, 1e-3)
    loader = contest.winner.detector.backbone_["origin"]["loader"]
    assert loader == {"locoop": "clip", "oco": "dino"}[method]
    assert len(set(actual)) > len(actual) / 2


def test_unsupported_methods_are_excluded(root, tiny_clip):
    _, contest, _ = rank_methods(root, tiny_clip, {"train": "train"}, "knn,gram,featurenorm")
    assert list(contest.left_out) == ["gram", "featurenorm"]


SAVE = """
import os, sys, pathlib, pandas as pd
from oodlib import runs
renames, replace = iter(range(99)), pathlib.Path.replace
pathlib.Path.replace = lambda *a: os._exit(9) if next(renames) == int(sys.argv[2]) else replace(*a)
run = runs.Run("own_data", {"scale": "demo", "out": sys.argv[1]}, ["report.html"])
extras = {"report.html": lambda path: path.write_text("whole")}
scores = pd.DataFrame({"score": [1.0]})
run.save({"scores": scores}, device="cpu", checksums={}, results={}, extras=extras)
"""


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_run_killed_during_save_can_be_repeated(tmp_path, renames):
    out = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", SAVE, out, str(renames)]).returncode == 9
    assert not (out / "run.json").exists()
    subprocess.run([sys.executable, "-c", SAVE, out, "-1"], check=True)
    assert sorted(os.listdir(out)) == ["report.html", "run.json", "scores.parquet"]
    assert set(json.loads((out / "run.json").read_text())["files"]) == {
        "report.html",
        "scores.parquet",
    }


def test_foreign_file_in_output_directory_is_kept(tmp_path):
    (tmp_path / "detector.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="detector.safetensors that is not a record's"):
        runs.Run("own_data", {"scale": "demo", "out": str(tmp_path)}, own.Report.FILES)


@pytest.mark.parametrize("max_bytes", [10, 300, 2000])
def test_extraction_resumes_after_a_write_fails(tiny_resnet, photos, max_bytes):
    expected = oodlib.extract(tiny_resnet, photos, cache=False).embeddings
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        with pytest.raises(OSError):
            oodlib.extract(tiny_resnet, photos, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    np.testing.assert_allclose(oodlib.extract(tiny_resnet, photos).embeddings, expected, atol=1e-5)


def test_notebooks_are_copied_out_and_edits_are_kept(tmp_path, capsys):
    assert main(["notebooks", str(tmp_path)]) == main(["notebooks", str(tmp_path)]) == 0
    assert {"own_data.ipynb", "own_data.py", "jupytext.toml"} <= set(os.listdir(tmp_path))
    (tmp_path / "own_data.py").write_text("edited")
    assert main(["notebooks", str(tmp_path)]) == 1 and "differs" in capsys.readouterr().err
    assert (tmp_path / "own_data.py").read_text() == "edited"
