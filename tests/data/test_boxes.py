"""Annotation formats, and the image-level bootstrap of box metrics."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import write_image
from hypothesis import given
from hypothesis import strategies as st

from oodlib import data, evaluation, metrics, reporting


def list_objects(dataset):
    return {
        name: list(zip(item.names, item.boxes.round(3).tolist(), item.ignored, strict=True))
        for name, item in zip(dataset.images.ids, dataset.objects, strict=True)
    }


def test_read_voc_converts_one_based_coordinates_and_skips_parts(tmp_path):
    corners = "<bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
    person = f"<name>person</name><part><name>hand</name>{corners}</part>{corners}"
    cat = f"<name>cat</name><difficult>1</difficult>{corners}"
    for year, objects in ((2007, person), (2012, cat)):
        for directory in ("ImageSets/Main", "Annotations"):
            (tmp_path / f"VOC{year}" / directory).mkdir(parents=True)
        (tmp_path / f"VOC{year}/ImageSets/Main/val.txt").write_text("\ufeff007\r\n\r\n", "utf-8")
        (tmp_path / f"VOC{year}/Annotations/007.xml").write_text(
            f"<annotation><size><width>9</width><height>9</height></size><object>{objects}</object>"
            "</annotation>"
        )
    assert list_objects(data.read_voc(tmp_path, "val", (2007, 2012))) == {
        "VOC2007/JPEGImages/007.jpg": [("person", [0, 1.5, 30, 40], False)],
        "VOC2012/JPEGImages/007.jpg": [("cat", [0, 1.5, 30, 40], True)],
    }
    (tmp_path / "VOC2007/Annotations/007.xml").write_text("<annotation>")
    with pytest.raises(ValueError, match="007.xml is not in the format of VOC"):
        data.read_voc(tmp_path, "val")


def test_coco_keeps_empty_images_and_drops_empty_boxes(tmp_path):
    annotations = [(7, [1, 2, 3, 4], 0), (7, [5, 5, 0, 9], 0), (7, [0, 0, 9, 9], 1)]
    annotations.append((99, [1, 1, 1, 1], 0))  # an image that is not listed
    content = {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 3, "file_name": "b.jpg"}],
        "categories": [{"id": 90, "name": "café"}, {"id": 1, "name": "person"}],
        "annotations": [
            {"image_id": image, "category_id": 90, "bbox": box, "iscrowd": crowd}
            for image, box, crowd in annotations
        ],
    }
    (path := tmp_path / "a.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8-sig")
    dataset = data.read_coco(tmp_path, path)
    expected = [("café", [1, 2, 4, 6], False), ("café", [0, 0, 9, 9], True)]
    assert list_objects(dataset) == {"a.jpg": expected, "b.jpg": []}
    assert dataset.without(["café"]).ids == ["b.jpg"]
    with pytest.raises(ValueError, match="no class 'people'"):
        dataset.without(["people"])
    with pytest.raises(ValueError, match="not in the format of BDD100K"):
        data.read_bdd(tmp_path, path)


def test_bdd_2018_and_2020_formats_give_equal_objects(tmp_path):
    box = {"box2d": {"x1": 1, "y1": 2, "x2": 3, "y2": 4}}
    labels_2018 = [{"category": "motor"} | box, {"category": "lane", "poly2d": []}]
    labels_2020 = [{"category": "motorcycle"} | box, {"category": "trailer"} | box]
    for labels in (labels_2018, labels_2020):
        frames = [{"name": "a.jpg", "labels": labels}, {"name": "b.jpg"}]
        (tmp_path / "a.json").write_text(json.dumps(frames))
        objects = list_objects(data.read_bdd(tmp_path, tmp_path / "a.json"))
        assert objects == {"a.jpg": [("motorcycle", [1, 2, 3, 4], False)], "b.jpg": []}


@pytest.mark.parametrize(
    ("header", "encoding"), [("", "utf-8"), ("LabelName,DisplayName\r\n", "utf-8-sig")]
)
def test_open_images_boxes_are_scaled_to_pixels(header, encoding, tmp_path):
    write_image(tmp_path / "images/0001e5.jpg", 0)
    (tmp_path / "names.csv").write_text(f'{header}/m/1,"Bat, animal"\r\n/m/2,None\r\n', encoding)
    (tmp_path / "boxes.csv").write_text(
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
        "0001e5,x,/m/1,1,0.25,0.5,0,1,0\n0001e5,x,/m/2,1,0,1,0.5,1,1\nabsent,x,/m/1,1,0,1,0,1,0\n",
        encoding,
    )
    paths = (tmp_path / name for name in ("images", "boxes.csv", "names.csv"))
    dataset = data.read_open_images(*paths)
    expected = [("Bat, animal", [24, 0, 48, 72], False), ("None", [0, 36, 96, 72], True)]
    assert list_objects(dataset) == {"0001e5.jpg": expected}


def test_held_out_split_is_disjoint_and_too_few_classes_are_rejected():
    benchmark = data.detection_benchmark("demo", held_out=16, test=40)
    assert (len(benchmark.held_out), len(benchmark.test)) == (16, 40)
    assert not set(benchmark.held_out.images.ids) & set(benchmark.test.images.ids)
    with pytest.raises(ValueError, match="fewer than two classes"):
        data.detection_benchmark("demo", held_out=16, least_boxes=41)


boxes = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 4)), min_size=1, max_size=15)


@given(boxes, boxes, st.sampled_from(["auroc", "fpr95_id", "fpr95_ood", "aupr_in"]))
def test_resampling_images_equals_repeating_their_boxes(id_boxes, ood_boxes, metric):
    sets = [metrics.Boxes(*np.array(item).T, total=6) for item in (id_boxes, ood_boxes)]
    ((values,),) = metrics.bootstrap_boxes([sets[0]], [[sets[1]]], metric, resamples=8, seed=3)
    replicates = [rng.poisson(1, (8, 6)) for rng in np.random.default_rng(3).spawn(2)]
    for value, *counts in zip(values, *([np.ones(6, int), *r] for r in replicates), strict=True):
        scores = [np.repeat(s.scores, n[s.images]) for s, n in zip(sets, counts, strict=True)]
        if all(map(len, scores)):
            expected = metrics.interval(*scores, metric, resamples=1).value
        else:
            expected = values[0]
        assert value == pytest.approx(expected)


def test_box_bootstrap_handles_images_and_methods_without_boxes():
    rows = [("a", "id", "in", "1", score) for score in range(1, 41)]
    rows += [("a", "ood", "far", "1", 1), ("a", "ood", "far", "1", 2), ("a", "ood", "far", "2", 50)]
    rows += [("b", "id", "in", "2", 1)]
    scores = pd.DataFrame(rows, columns=["method", "role", "dataset", "id", "score"])
    images = pd.DataFrame(
        [(name, role, str(i)) for name, role in (("far", "ood"), ("in", "id")) for i in range(4)],
        columns=["dataset", "role", "id"],
    )
    replicates = evaluation.bootstrap_box_metric(scores, images, "fpr95_id")
    assert replicates[0]["a", "far"] == pytest.approx(1 / 3)
    assert replicates.loc["b", "far"].isna().all()
    estimates = evaluation.summarise_replicates(replicates.droplevel(1))
    assert "undefined" in reporting.render_estimates({"": estimates}).data
    assert list(evaluation.summarise_replicates(replicates.droplevel(1), "fpr95_id").index) == ["a"]
    counts = evaluation.bootstrap_box_counts(evaluation.select_accepted(scores), images)[0]
    assert counts.to_dict() == {
        **{("a", "far"): 1 / 4, ("a", "in"): 38 / 4},
        **{("b", "far"): 0, ("b", "in"): 1 / 4},
    }
