"""The detector against torchvision's, cached against uncached inference, and mAP's value."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from scipy.special import expit
from torchvision.models.detection import roi_heads

from oodlib import data, training, vos
from oodlib.data.boxes import Annotated, Objects
from oodlib.data.catalogue import find_dataset
from oodlib.vos import box_head, detection, detector
from oodlib.vos.inference import CORNERS

LAYOUT = vos.Layout(96, 1.0, 16, (2.5, 4.0), 16, 3, 32, 24, 16)


@pytest.fixture
def scenes():
    return find_dataset("scenes").load_annotated("tune")


@pytest.fixture
def random_weights(monkeypatch):
    monkeypatch.setattr(detector, "create_pretrained", timm.create_model)


def make_branch(model):
    return vos.Branch("plain", model, None, None, training.History())


def test_frozen_detector_learns_and_cached_inference_matches_uncached(scenes):
    train = find_dataset("scenes").load_annotated("train").take(range(96))
    model = vos.new_detector("resnet18.a1_in1k", train.classes, replace(LAYOUT, width=32), 0, "cpu")
    assert vos.assess(vos.detect(make_branch(model), scenes.images), scenes).map50 < 0.1
    vos.train_proposals(model, train, epochs=12)
    recipe = vos.Recipe(150, 120, freeze_backbone=True)
    plain, trained = vos.train_detectors(model, train, "plain,vos", recipe, vos.Settings(20))
    cached = vos.detect(trained, scenes.images, cached=True)
    # In so short a run, map50 ranges from 0.4 to 0.65 across seeds and processors.
    assert vos.assess(cached, scenes).map50 > 0.25 and trained.started == 120

    uncached = vos.detect(trained, scenes.images)
    best = [table.groupby("id").head(1).reset_index(drop=True) for table in (uncached, cached)]
    pd.testing.assert_frame_equal(*best, atol=0.05, rtol=0.01)

    methods = vos.choose_baselines("msp,maxlogit,odin,mahalanobis,gram")
    boxes = vos.detect(plain, scenes.images, True, vos.Baselines(plain.net, methods, train, True))
    assert vos.methods_of(boxes) == ["energy", *methods]
    uncached_fit = vos.detect(plain, scenes.images, True, vos.Baselines(plain.net, methods, train))
    assert (uncached_fit.mahalanobis / boxes.mahalanobis - 1).abs().median() < 0.005
    # MSP excludes the background logit, as the energy does.
    np.testing.assert_allclose(expit(boxes.msp), np.exp(boxes.maxlogit - boxes.energy), atol=1e-3)


def test_box_head_matches_torchvision():
    with training.seeded(0):
        head = box_head.BoxHead(list("abc"), 8, 16, "float32")
        head.layer.weight.data *= 150
        head.boxes.weight.data *= 1000
        corners, pooled = 80 * torch.rand(300, 2), torch.randn(300, 8)
        boxes = torch.cat([corners, corners + 5 + 30 * torch.rand(300, 2)], dim=1)
    features = head(pooled).detach()
    regions = box_head.Regions(boxes, pooled, torch.tensor([120, 100]))
    result = head.detect_objects(regions, features)
    reference = roi_heads.RoIHeads(None, None, None, 0.5, 0.5, 512, 0.25, None, 0.05, 0.5, 100)
    deltas = torch.nn.functional.pad(head.boxes(features), [4, 0])
    expected = reference.postprocess_detections(head.layer(features), deltas, [boxes], [(100, 120)])
    assert len(result.boxes) == 100
    actual = result.boxes, result.probabilities, result.labels + 1
    torch.testing.assert_close(actual, tuple(by_image[0] for by_image in expected))


def test_sample_regions_limits_foreground_to_one_quarter():
    objects, labels = torch.tensor([[0.0, 0, 10, 10], [50, 50, 70, 70]]), torch.tensor([4, 2])
    regions = torch.cat([objects.repeat(10, 1) + 1, torch.tensor([[0.0, 0, 10, 21]] * 30)])
    rows, targets = box_head.sample_regions(regions, objects, labels, 16)
    assert len(rows.unique()) == 16 and (targets.labels >= 0).sum() == 4
    assert targets.labels.tolist() == [[4, 2][row % 2] if row < 20 else -1 for row in rows]
    _, targets = box_head.sample_regions(regions, objects[:0], labels[:0], 16)
    assert (targets.labels == -1).all() and not targets.ious.any()


@pytest.mark.parametrize("backbone", ["resnet50", "regnetx_040"])
def test_default_architecture_matches_paper(backbone, random_weights):
    model = vos.new_detector(backbone, list("abc")).train()
    assert model.rpn.anchor_generator.sizes == [(32,), (64,), (128,), (256,), (512,)]
    assert (model.head.body[0].in_features, model.head.dim) == (7 * 7 * 256, 1024)
    assert model.layout.size_for((500, 375)) == (1067, 800)
    assert model.layout.size_for((1280, 720)) == (1333, 750)
    stages = [stage for stage in model.backbone.children() if list(stage.parameters())]
    is_trainable = [any(weight.requires_grad for weight in stage.parameters()) for stage in stages]
    assert is_trainable[-4:] == [False, True, True, True] and not any(is_trainable[:-4])
    assert not any(module.training for module in model.backbone.modules())


def test_learning_rate_schedules_match_paper():
    for iterations, drops in ((18_000, [12_000, 16_000]), (90_000, [60_000, 80_000])):
        rates = np.array(vos.Recipe(iterations).schedule())
        assert (np.flatnonzero(np.diff(rates) < 0) + 1).tolist() == drops
        np.testing.assert_allclose(rates[[0, 100, -1]], [2e-5, 0.02, 2e-4])


def test_boxes_are_flipped_and_resized_with_image(tmp_path, random_weights):
    image = Image.new("RGB", (200, 120))
    image.paste("white", (20, 30, 70, 90))
    image.save(tmp_path / "a.png")
    objects = [Objects.from_rows([("thing", (20, 30, 70, 90), False)])]
    train = Annotated(data.from_folder(tmp_path), objects, ["thing"]).take([0] * 12)
    model = vos.new_detector("resnet18", ["thing"], replace(LAYOUT, side=160, aspect=0.0))
    with training.seeded(0):
        pixels, sizes, boxes, _ = detection._make_image_loader(model, train)(np.arange(12), 0)
    for channels, (box,) in zip(pixels, boxes, strict=True):
        rows, columns = torch.where(channels[0] > 0.1)
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(box, extent, atol=1.01)
    assert len(sizes.unique(dim=0)) > 3
    assert set((boxes[:, 0, 0] > sizes[:, 0] / 2).tolist()) == {False, True}


@pytest.mark.parametrize("aspect", [0.0, 1.0])
def test_extreme_sizes_and_empty_detections(aspect, tmp_path, scenes, random_weights):
    for name, size in (("dot", (1, 1)), ("line", (3000, 2))):
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    images = data.from_folder(tmp_path)
    model = vos.new_detector("regnetx_002", scenes.classes, replace(LAYOUT, aspect=aspect))
    boxes = vos.detect(make_branch(model), images, cached=bool(aspect))
    assert boxes[boxes.id == "dot.png"][CORNERS].max().max() <= 1

    baselines = vos.Baselines(model, vos.choose_baselines("msp"), scenes)
    model.head.layer.bias.data[0] = 1e4  # everything is background
    no_boxes = vos.detect(make_branch(model), images, baselines=baselines)
    assert no_boxes.empty and vos.methods_of(no_boxes) == ["energy", "msp"]
    assert vos.assess(no_boxes, scenes) == (0, 0, 0)
    assert vos.score_rows(no_boxes, "plain", "set", "ood").empty


def test_training_accepts_empty_images_and_rejects_empty_classes(scenes, random_weights):
    train = scenes.of_classes(["cat", "star"])
    model = vos.new_detector("resnet10t", train.classes, replace(LAYOUT, side=64, aspect=0.0))
    (branch,) = vos.train_detectors(model, train, "plain", vos.Recipe(6, 3, batch_size=2))
    assert np.isfinite(branch.history.losses).all()
    with pytest.raises(ValueError, match="call train_proposals"):
        vos.train_detectors(model, train, recipe=vos.Recipe(freeze_backbone=True))
    with pytest.raises(ValueError, match="train has no box of class 'star'"):
        vos.train_detectors(model, train.take(range(3)))


def test_assess_matches_closed_form(scenes):
    box, box2 = [10, 10, 50, 50], [100, 100, 140, 140]
    objects = [[("cat", box, False)], [("cat", box, False), ("cat", box2, True)], []]
    objects += [[("star", box, False)]]
    truth = Annotated(
        scenes.images.take(range(4)), list(map(Objects.from_rows, objects)), ["cat", "star", "x"]
    )
    rows = [(1, box2, 0.95), (0, box, 0.9), (2, box, 0.8)]
    rows += [(2, box2, 0.7), (3, box, 0.6), (1, box, 0.3)]
    boxes = pd.DataFrame(
        [(truth.images.ids[index], *corners, "cat", p) for index, corners, p in rows],
        columns=["id", *CORNERS, "name", "probability"],
    )
    # The ignored cat is excluded. Precision is 1 up to recall 0.5, then 2/5. No star is detected,
    # and the class without objects is excluded.
    expected = (51 * 1 + 50 * 0.4) / 101 / 2
    np.testing.assert_allclose(vos.assess(boxes, truth), [expected, expected, 0.9])
