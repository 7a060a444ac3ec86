"""VOS at ``full`` scale, on small synthetic datasets in the official layouts."""

import json

import nbformat
import numpy as np
import papermill
import pytest
import timm
from helpers import write_image

from oodlib import data, runs, vos
from oodlib._core.storage import get_book_root
from oodlib.cli import main

CORNERS = [(8, 8, 50, 60), (45, 10, 90, 66)]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.fixture
def official_data(tmp_path):
    root, seeds = tmp_path / "data", iter(range(1000))
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in zip(("cat", "sofa"), CORNERS, strict=True)
    )
    for year, split in ((2007, "trainval"), (2012, "trainval"), (2007, "test")):
        directory, stems = root / f"VOCdevkit/VOC{year}", [f"{split}{i}" for i in range(3)]
        for name in ("Annotations", "ImageSets/Main"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(stems))
        for stem in stems:
            write_image(directory / f"JPEGImages/{stem}.jpg", next(seeds))
            size = "<size><width>96</width><height>72</height></size>"
            (directory / f"Annotations/{stem}.xml").write_text(
                f"<annotation>{size}{objects}</annotation>"
            )

    labels = [
        {"category": name, "box2d": dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))}
        for name, box in zip(("car", "pedestrian"), CORNERS, strict=True)
    ]
    for split, count in (("train", 6), ("val", 3)):
        frames = [{"name": f"{index}.jpg", "labels": labels} for index in range(count)]
        write_json(root / f"bdd100k/labels/det_20/det_{split}.json", frames)
        for index in range(count):
            write_image(root / f"bdd100k/images/100k/{split}/{index}.jpg", next(seeds))

    entries = [{"id": index, "file_name": f"{index}.jpg"} for index in range(2)]
    image_list = {"images": entries, "categories": []}
    open_images = "OpenImages/ood_classes_rm_overlap"
    for name in ("ood_rm_overlap", "ood_wrt_bdd_rm_overlap"):
        write_json(root / f"coco/annotations/instances_val2017_{name}.json", image_list)
    write_json(root / open_images / "COCO-Format/val_coco_format.json", image_list)
    for index in range(3):  # image 2 is not in image_list
        for directory in ("coco/val2017", f"{open_images}/images"):
            write_image(root / directory / f"{index}.jpg", next(seeds))
    return root


def execute_notebook(name, tmp_path, parameters, setup_code=""):
    notebook = nbformat.read(get_book_root() / f"notebooks/{name}.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup_code))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    parameters |= {"scale": "full", "out": str(tmp_path / "record")}
    papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", parameters)
    return runs.load(tmp_path / "record")


RANDOM_WEIGHTS = """
import timm, oodlib.vos.detector
oodlib.vos.detector.create_pretrained = timm.create_model
"""


@pytest.mark.parametrize(
    ("dataset", "model", "decay"),
    [("voc", "resnet50.tv_in1k", 1e-4), ("bdd", "regnetx_040.pycls_in1k", 5e-5)],
)
def test_end_to_end_training_uses_paper_recipe(
    dataset, model, decay, official_data, tmp_path, photos, monkeypatch
):
    # Fewer and smaller images, regions and steps; the rest is the paper's.
    parameters = {"dataset": dataset, "model": model, "side": 64, "iterations": 3, "batch_size": 2}
    parameters |= {"queue": 2, "held_out": 1, "proposals": 16, "sampled": 16, "rate": 1e-3}
    record = execute_notebook("vos", tmp_path, parameters | {"photos": str(photos)}, RANDOM_WEIGHTS)
    expected = {"freeze_backbone": False, "finest": 4, "width": 256, "pool": 7, "hidden": 1024}
    expected |= {"aspect": 0, "draws": 8, "weight": 0.1, "candidates": 10_000}
    assert record.info["parameters"]["weight_decay"] == decay
    assert expected.items() <= record.info["parameters"].items()
    results = record.info["results"]
    assert results["variants"]["vos"]["started"] == 2
    assert list(results["images"].values()) == [6, 1, 2, 2, 2]
    assert list(results["images"])[3:] == [f"coco_ood_{dataset}", "openimages_ood"]
    assert str(photos) not in json.dumps(record.info) and "photos" in record.tables
    assert not (tmp_path / "cache/features").exists()

    monkeypatch.setattr(vos.detector, "create_pretrained", timm.create_model)
    trained = vos.load_trained(record)
    initial = vos.new_detector(model, results["classes"], trained.net.layout)
    for part in ("backbone", "pyramid", "rpn"):
        weights = (getattr(net, part).parameters() for net in (initial, trained.net))
        changed = [(a.requires_grad, not a.equal(b)) for a, b in zip(*weights, strict=True)]
        assert (True, True) in changed and (False, True) not in changed

    boxes = vos.detect(trained, data.load("openimages_ood"))
    boxes = boxes[boxes.confidence >= results["variants"]["vos"]["threshold"]]
    recorded = record.scores.query("method == 'vos-logistic' and dataset == 'openimages_ood'")
    np.testing.assert_allclose(boxes["vos-logistic"], recorded.score, rtol=1e-4, atol=1e-5)
    assert len(recorded)


def test_errors_name_missing_files(official_data, capsys):
    (official_data / "VOCdevkit/VOC2012/JPEGImages/trainval1.jpg").unlink()
    (official_data / "coco/annotations/instances_val2017_ood_rm_overlap.json").unlink()
    with pytest.raises(FileNotFoundError, match="trainval1.jpg. Run: .* voc0712 coco_ood_voc$"):
        data.detection_benchmark("full")
    assert main(["data", "get", "coco_ood_voc"]) == 1
    assert "instances_val2017_ood_rm_overlap.json" in capsys.readouterr().err
    assert main(["data", "get", "bdd100k_all"]) == 0
