import json
import os
import subprocess

import numpy as np
import pandas as pd
import pytest

from oodlib import detectors, evaluation, runs
from oodlib._core.storage import get_book_root
from oodlib.reporting import plots
from oodlib.reporting.display_names import VOS_METHODS, get_display_name

SCORES = runs.score_rows("msp", "dtd", "ood", ["=1+1.jpg", "b"], np.array([0.25, 0.5]))
RECORDS = sorted(get_book_root().glob("book/runs/*/*/run.json"))


def save_record(out, tables=None, figures=None, **parameters):
    run = runs.Run("toy", {"scale": "demo", "seed": 0, "out": out and str(out)} | parameters)
    tables = tables or {"scores": SCORES}
    return run.save(tables, device="cpu", checksums={}, results={"accuracy": 0.5}, figures=figures)


def test_record_round_trip(tmp_path):
    record = runs.load(save_record(tmp_path / "r", figures={"plot": plots.create_figure(1)[0]}))
    pd.testing.assert_frame_equal(record.scores, SCORES)
    assert record.info["parameters"] == {"scale": "demo", "seed": 0}
    assert record.info["format"] == 1 and record.info["results"] == {"accuracy": 0.5}
    assert (record.folder / "figures/plot.png").stat().st_size > 0


def test_arrays_are_stored_verified_and_replaced(tmp_path):
    run = runs.Run("toy", {"scale": "demo", "out": str(tmp_path)})
    details = {"device": "cpu", "checksums": {}, "results": {}}
    run.save({"scores": SCORES}, arrays={"prompts": {"coop": np.eye(2)}}, **details)
    np.testing.assert_array_equal(runs.load(tmp_path).arrays["prompts"]["coop"], np.eye(2))
    file = tmp_path / "prompts.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"1")
    with pytest.raises(ValueError, match="prompts.safetensors is corrupt"):
        runs.load(tmp_path)
    run = runs.Run("toy", {"scale": "demo", "out": str(tmp_path), "overwrite": True})
    run.save({"scores": SCORES}, **details)
    assert not file.exists()


def test_default_directory_depends_on_parameters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert save_record(None) == save_record(None) != save_record(None, seed=1)


def test_different_or_committed_record_requires_overwrite(tmp_path):
    untracked, in_book, tracked = (tmp_path / n for n in ("untracked", "book/runs/toy/a", "repo/r"))
    for directory in (untracked, in_book, tracked):
        save_record(directory)
    for command in (["init"], ["add", "."]):
        subprocess.run(["git", "-C", tracked.parent, *command], check=True, capture_output=True)
    with pytest.raises(ValueError, match="other parameters"):
        save_record(untracked, seed=1)
    for directory in (in_book, tracked):
        with pytest.raises(ValueError, match="committed"):
            save_record(directory)
    assert runs.load(save_record(in_book, seed=1, overwrite=True)).info["parameters"]["seed"] == 1


def test_rerun_removes_stale_tables_and_keeps_user_files(tmp_path):
    save_record(tmp_path, {"scores": SCORES, "controls": SCORES})
    (tmp_path / "notes.txt").write_text("mine")
    save_record(tmp_path)
    names = {path.name for path in tmp_path.glob("*.*")}
    assert names == {"notes.txt", "run.json", "scores.parquet"}


def test_user_scores_file_is_not_replaced(tmp_path):
    (tmp_path / "scores.parquet").write_text("mine")
    with pytest.raises(ValueError, match="not a record's"):
        save_record(tmp_path)


def test_failed_save_keeps_the_previous_record(tmp_path):
    save_record(tmp_path)
    with pytest.raises(AttributeError):
        save_record(tmp_path, {"scores": SCORES.head(1), "broken": None})
    assert len(runs.load(tmp_path).scores) == 2 and len(list(tmp_path.glob("*.*"))) == 2


def test_corrupt_file_or_newer_format_raises(tmp_path):
    info = runs.load(save_record(tmp_path)).info
    SCORES.head(1).to_parquet(tmp_path / "scores.parquet")
    with pytest.raises(ValueError, match="scores.parquet is corrupt"):
        runs.load(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(info | {"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        runs.load(tmp_path)


def test_format_1_record_loads():
    record = runs.load(get_book_root() / "tests/stored/record-1")
    assert record.scores.score.tolist() == [0.25, 0.5]
    assert record.info["results"] == {"accuracy": 0.5}


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.parent.name)
def test_book_records_are_intact_and_not_demo_scale(path):
    record = runs.load(path.parent)
    assert record.info["parameters"]["scale"] != "demo"
    assert np.isfinite(record.scores.score).all()


def test_book_resnet_records_have_every_detector():
    records = runs.recorded("detectors", "resnet50"), runs.recorded("gorilla", "resnet18-seed-0")
    records += (runs.recorded("beyond", "vos"),)
    assert {name for record in records for name in record.scores.method} >= set(detectors.names())


def test_book_zero_shot_record_matches_reference_implementation():
    # Reference AUROCs on the same images, from open_clip's preprocessing and text tower.
    sets = ["inat_plants", "sun", "miniplaces", "dtd", "imagenet21k"]
    expected = [[95.8, 93.9, 92.7, 85.8, 76.1], [98.0, 94.9, 92.1, 85.3, 78.4]]
    scores = runs.recorded("locoop", "1000-classes-1-shot-seed-1").scores
    aurocs = evaluation.bootstrap_metric(scores[scores.method.isin(["mcm", "gl-mcm"])])[0].unstack()
    np.testing.assert_allclose(100 * aurocs.loc[["mcm", "gl-mcm"], sets], expected, atol=0.5)


@pytest.mark.parametrize("backbone", ["dino", "dinov2"])
def test_book_oco_records_have_the_published_methods_on_both_benchmarks(backbone):
    record = runs.recorded("oco", f"{backbone}-seed-1")
    shifted = pd.concat([record.scores, record.tables["streams"]]).query("role == 'shifted'")
    for rows in (record.scores, shifted):
        assert set(runs.published("oco").method) <= set(rows.method.map(get_display_name))


def test_book_vos_record_has_every_method_and_sufficient_map50():
    record = runs.recorded("vos", "voc-seed-1")
    baselines = {"msp", "odin", "mahalanobis", "energy", "gram"}
    assert set(record.scores.method) == baselines | set(VOS_METHODS) - {"plain"}
    assert min(result["map50"] for result in record.info["results"]["variants"].values()) > 0.45
    assert set(record.scores.id) < set(record.tables["images"].id)


def save_with_extras(out, path_parameters=(), **parameters):
    parameters |= {"scale": "demo", "out": str(out)}
    run = runs.Run("toy", parameters, ["scores.csv"], path_parameters)
    extras = {"scores.csv": lambda path: path.write_text("computed")}
    arrays = {"model": {"weight": np.ones(1)}}
    details = {"device": "cpu", "checksums": {}, "results": {}}
    return run.save({"scores": SCORES}, arrays=arrays, extras=extras, **details)


def test_tilde_expands_to_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    detectors.create("msp").save("~/detector.safetensors")
    save_with_extras("~/record")
    assert detectors.load("~/detector.safetensors").name == "msp" and runs.load("~/record")
    assert os.listdir(tmp_path) == ["home"]


def test_edited_file_requires_overwrite(tmp_path):
    save_with_extras(tmp_path)
    save_with_extras(tmp_path)
    (tmp_path / "scores.csv").write_text("reviewed")
    with pytest.raises(ValueError, match="scores.csv that was edited"):
        save_with_extras(tmp_path)
    assert (tmp_path / "scores.csv").read_text() == "reviewed"
    save_with_extras(tmp_path, overwrite=True)
    assert (tmp_path / "scores.csv").read_text() == "computed"


def test_user_file_with_a_record_file_name_is_not_replaced(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="model.safetensors that is not a record's"):
        save_with_extras(tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_record_stores_only_digests_of_paths(tmp_path):
    paths = {"train": "patient_42/train", "ood": ["~/client_7"], "other": str(tmp_path)}
    text = (save_with_extras(tmp_path, ["train"], **paths, model="vit") / "run.json").read_text()
    assert not any(name in text for name in ("patient_42", "client_7", tmp_path.name))
    assert '"model": "vit"' in text
    with pytest.raises(ValueError, match="other parameters"):
        save_with_extras(tmp_path, ["train"], **paths | {"train": "patient_43/train"}, model="vit")
