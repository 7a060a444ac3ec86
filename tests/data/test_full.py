"""The ``full`` scale on a minimal copy of OpenOOD's layout. Downloads are mocked."""

import zipfile
from dataclasses import replace

import gdown
import numpy as np
import papermill
import pytest
from helpers import write_image, write_own_lists

import oodlib
from oodlib import data, locoop, oco, runs
from oodlib._core.storage import get_book_root
from oodlib.cli import main
from oodlib.data import catalogue, full

WNIDS = ["n01440764", "n01443537", "n01484850"]


def run_notebook(name, parameters, directory):
    parameters = parameters | {"scale": "full", "out": str(directory / "record")}
    notebook_path = get_book_root() / f"notebooks/{name}.ipynb"
    papermill.execute_notebook(notebook_path, directory / "out.ipynb", parameters)
    return runs.load(directory / "record")


@pytest.fixture
def data_root(tmp_path):
    root = tmp_path / "data"
    lists = root / "benchmark_imglist" / "imagenet"
    lists.mkdir(parents=True)
    seeds = iter(range(1000))

    def write_list(name, parent, labels):
        for path in labels:
            write_image(root / parent / path, next(seeds))
        lines = "".join(f"{path} {label}\r\n" for path, label in labels.items())
        (lists / f"{name}.txt").write_text(lines + "\n")

    large = "images_largescale"
    train_labels = {f"imagenet_1k/train/{WNIDS[i % 3]}/{i}.JPEG": i % 3 for i in range(12)}
    write_list("train_imagenet", large, train_labels)
    write_list("val_imagenet", large, {"imagenet_1k/val/v.JPEG": 0})
    write_list("test_imagenet", large, {f"imagenet_1k/val/{i}.JPEG": i % 3 for i in range(40)})
    for name in ("ssb_hard", "ninco", "inaturalist", "openimage_o"):
        write_list(f"test_{name}", large, {f"{name}/images/a {i}.jpg": -1 for i in range(3)})
    write_list("test_textures", "images_classic", {f"texture/banded/{i}.jpg": -1 for i in range(3)})
    for name in ("sun", "places"):  # the layout of Huang and Li's archives
        for index in range(4):
            write_image(root / large / name / "images" / f"{index}.jpg", next(seeds))
    for name in ("imagenet_v2", "imagenet_c", "imagenet_r"):
        write_list(f"test_{name}", large, {f"{name}/{i}/0.jpeg": i for i in range(3)})
    for index in range(5):
        write_image(root / f"coco/train2017/{index:012}.jpg", next(seeds))
    write_image(root / "images_classic/texture/bubbly/unlisted.jpg", next(seeds))
    write_own_lists(root, "sun_curated", "places_curated", "coco2017", "textures_all")
    return root


@pytest.fixture
def mock_drive(monkeypatch):
    archives = {}

    def download_archive(id, output, resume, timeout):
        assert 0 < timeout < 600
        if id not in archives:
            raise gdown.exceptions.FileURLRetrievalError("quota exceeded")
        with zipfile.ZipFile(output, "w") as archive:
            for name, content in archives[id].items():
                archive.writestr(name, content)

    monkeypatch.setattr(gdown, "download", download_archive)
    return archives


def test_validation_images_load_from_flat_or_class_directories(data_root):
    flat = data.benchmark("full").test
    checksum = flat.checksum()
    for name, label in zip(flat.ids, flat.labels, strict=True):
        directory = (data_root / name).with_name(WNIDS[label])
        directory.mkdir(exist_ok=True)
        (data_root / name).rename(directory / name.rpartition("/")[2])
    assert data.load("imagenet_1k", "test").checksum() == checksum


def test_missing_image_error_gives_download_command(data_root):
    (data_root / "images_classic/texture/banded/1.jpg").unlink()
    with pytest.raises(FileNotFoundError, match="banded/1.jpg. Run: oodlib data get textures$"):
        data.benchmark("full")


def test_get_extracts_lists_and_images(mock_drive, tmp_path):
    list_file = "benchmark_imglist/imagenet/test_ninco.txt"
    mock_drive[full._LIST_ARCHIVE_ID] = {list_file: "ninco/x/1.jpg -1"}
    mock_drive[catalogue.find_dataset("ninco").archive_id] = {"x/": "", "x/1.jpg": "pixels"}
    assert main(["data", "get", "ninco"]) == 0
    assert (tmp_path / "data/images_largescale/ninco/x/1.jpg").read_text() == "pixels"
    assert not list(tmp_path.rglob("*.zip"))


def test_archive_path_traversal_is_rejected(mock_drive, tmp_path):
    mock_drive[full._LIST_ARCHIVE_ID] = {"../escaped.txt": ""}
    assert main(["data", "get", "ninco"]) == 1
    assert not (tmp_path / "escaped.txt").exists()


def test_get_reports_manual_and_failed_downloads(data_root, mock_drive, capsys):
    (data_root / "images_largescale/imagenet_1k/val/0.JPEG").unlink()
    (data_root / "images_largescale/ninco/images/a 0.jpg").unlink()
    assert main(["data", "get", "imagenet_1k", "ninco"]) == 1
    stderr = capsys.readouterr().err
    assert "Register at image-net.org" in stderr and "quota exceeded" in stderr


def test_detectors_notebook_runs_at_full_scale(data_root, tmp_path):
    parameters = {"model": "resnet18.a1_in1k"}
    parameters |= {"methods": "energy,knn,oodd", "options": {"knn": {"k": 3}}, "controls": False}
    record = run_notebook("detectors", parameters, tmp_path)
    assert record.info["results"]["settings"]["knn"]["k"] == 3
    assert record.scores.query("method == 'knn'").groupby("dataset").size().to_dict() == {
        "imagenet_1k": 40,
        **dict.fromkeys(["ssb_hard", "ninco", "inaturalist", "textures", "openimage_o"], 3),
    }


def test_unlisted_set_with_wrong_image_count_is_rejected(tmp_path, capsys):
    write_image(tmp_path / "data/images_largescale/sun/images/1.jpg", 0)
    with pytest.raises(FileNotFoundError, match="contains 1 images instead of 10,000 images"):
        data.load("sun_curated")
    assert main(["data", "check", "sun_curated"]) == 1
    write_own_lists(tmp_path / "data", "sun_curated")
    assert data.load("sun_curated").ids == ["images_largescale/sun/images/1.jpg"]


def test_unlisted_set_is_incomplete_until_extraction_finishes(mock_drive, tmp_path, monkeypatch):
    entry = replace(catalogue.find_dataset("sun_curated"), size="2 images")
    monkeypatch.setitem(catalogue.CATALOGUE, "sun_curated", entry)
    archive = catalogue.find_dataset("sun_curated").archive_id
    mock_drive[archive] = {"images/1.jpg": "pixels", "images/2.jpg": "pixels"}
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="oodlib data get sun_curated"):
            data.load("sun_curated")
        assert main(["data", "get", "sun_curated"]) == 0
        assert len(data.load("sun_curated")) == 2
        # Simulate an interrupted extraction.
        (tmp_path / "data/images_largescale/sun/images/2.jpg").unlink()
        (tmp_path / f"data/.downloads/{archive}.zip").touch()


def test_locoop_notebook_uses_published_settings_at_full_scale(data_root, tmp_path):
    parameters = {"model": "ViT-B-32-quickgelu"}
    parameters |= {"classes": ",".join(WNIDS), "epochs": 3, "tuning_epochs": 2, "test_images": 6}
    record = run_notebook("locoop", parameters, tmp_path)
    params, results = record.info["parameters"], record.info["results"]
    assert (params["views"], params["tuned_blocks"], params["precision"]) == (0, 2, "float32")
    assert results["class_names"] == ["tench", "goldfish", "great white shark"]
    sizes = {"imagenet_1k": 6, "inaturalist": 3}
    sizes |= dict.fromkeys(["sun_curated", "places_curated", "textures_all"], 4)
    assert record.scores.method.nunique() == len(results["id_accuracy"]) == 11
    for _, rows in record.scores.groupby("method"):
        assert rows.groupby("dataset").size().to_dict() == sizes

    benchmark = data.benchmark("full", "locoop")
    assert len(benchmark.test) == 41  # both of OpenOOD's splits of the validation set
    backbone, text = locoop.load_prompt(record)
    features = oodlib.extract(backbone, benchmark.ood["sun_curated"], tokens=True)
    recorded = record.scores.query("method == 'locoop-gl' and dataset == 'sun_curated'").score
    np.testing.assert_allclose(locoop.match(features, text()).gl, recorded, rtol=1e-5)
    with pytest.raises(ValueError, match="no prompt 'npos'"):
        locoop.load_prompt(record, "npos")
    record.info["checksums"]["weights"] = "other"
    with pytest.raises(ValueError, match="other weights"):
        locoop.load_prompt(record)


def test_get_coco_prints_manual_download_instructions(capsys):
    assert main(["data", "get", "coco2017"]) == 1
    assert "train2017.zip from cocodataset.org" in capsys.readouterr().err


def test_oco_notebook_uses_published_settings_and_caches_no_training_tokens(data_root, tmp_path):
    # The paper's settings, except for the backbone, the image size and the epoch counts.
    parameters = {"model": "vit_small_patch14_dinov2.lvd142m", "image_size": 56}
    parameters |= {"classes": ",".join(WNIDS), "pretraining_epochs": 2, "epochs": 2}
    record = run_notebook("oco", parameters, tmp_path)
    paper = {"slots": 6, "slot_width": 256, "decoder_width": 2048, "precision": "float32"}
    paper |= {"views": 0, "positions": 0, "seen": 0, "batch_size": 512, "rate": 4e-4}
    assert paper.items() <= record.info["parameters"].items()
    assert record.info["results"]["steps"] == {"pretraining": 2, "training": 2}
    rows = record.scores.query("method == 'oco'")
    assert rows.groupby("role").dataset.agg(set).to_dict() == {
        "id": {"imagenet_1k"},
        "shifted": {"imagenet_v2", "imagenet_c", "imagenet_r"},
        "ood": {"ssb_hard", "ninco", "inaturalist", "textures", "openimage_o"},
    }
    assert record.scores.method.nunique() == 12 + 7
    # Only the validation image's tokens are cached, because every epoch reads them.
    assert [len(np.load(path)) for path in (tmp_path / "cache").rglob("tokens.npy")] == [1]

    backbone, model, table = oco.load_trained(record)
    images = data.central_crop(data.load("ninco"), 224 / 256)
    votes = oco.vote(model, oco.Tokens(backbone, images, cached=False), seed=1)
    np.testing.assert_allclose(oco.score(votes, table), rows.score[rows.dataset == "ninco"], 1e-5)
    record.info["checksums"]["weights"] = "other"
    with pytest.raises(ValueError, match="other weights"):
        oco.load_trained(record)
    record.arrays.clear()
    with pytest.raises(ValueError, match="keep_model"):
        oco.load_trained(record)
