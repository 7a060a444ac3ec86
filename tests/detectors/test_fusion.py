"""Fusion, and the scores that the last chapter adds to it."""

import numpy as np
import pandas as pd
import papermill
import pytest
import torch
from helpers import create_clusters
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, rankdata

import oodlib
from oodlib import Features, data, detectors, gorilla, locoop, metrics, runs, vos
from oodlib._core.storage import get_book_root
from oodlib.detectors import normal_scores

SCORE_LISTS = st.lists(st.integers(-1000, 1000), min_size=1, max_size=50)


@given(SCORE_LISTS, SCORE_LISTS)
def test_normal_scores_preserve_order(scores, reference):
    actual = normal_scores(np.array(scores), np.array(reference))
    assert np.isfinite(actual).all()
    np.testing.assert_array_equal(rankdata(actual), rankdata(scores))


def test_normal_scores_approximate_probit_of_rank():
    skewed = -np.random.default_rng(0).chisquare(5, 5000)
    exact = norm.ppf(rankdata(skewed) / 5001)
    assert np.abs(normal_scores(skewed, skewed) - exact)[np.abs(exact) < 2].max() < 0.1


@pytest.mark.parametrize("sizes", [{"width": 150, "per_class": 40}, {"per_class": 500}])
def test_held_out_scores_are_approximately_standard_normal(sizes):
    train, id_test, _ = create_clusters(**sizes)
    scores = detectors.create("fusion", members="mahalanobis++,knn").fit(train).score(id_test)
    assert abs(scores.mean()) < 1 and 0.5 < scores.std() < 1.6


def test_linear_probe_is_saved_and_scored_out_of_fold(tmp_path):
    train, id_test, ood_test = (
        Features(part.embeddings, labels=part.labels)
        for part in create_clusters(width=300, per_class=20)
    )
    detectors.create("fusion").fit(train).save(tmp_path / "d.safetensors")
    fusion = detectors.load(tmp_path / "d.safetensors")
    assert fusion.score(id_test).mean() > -0.5
    assert metrics.auroc(fusion.score(id_test), fusion.score(ood_test)) > 0.9


def test_rows_with_equal_id_share_a_fold():
    train, id_test, _ = create_clusters()
    rows = np.tile(np.arange(len(train)), 3)
    repeated = Features(train.embeddings[rows], labels=train.labels[rows], ids=rows)
    fusion = detectors.create("fusion", members="cop,mahalanobis").fit(repeated)
    assert abs(fusion.score(id_test).mean()) < 0.7


def test_layer_member_detects_shift_absent_from_embedding(tmp_path):
    train, id_test, _ = create_clusters()
    maps = id_test.layers["map"]["inner"] + 4 * (np.arange(6) == 5)[:, None, None]
    with_artefact = Features(id_test.embeddings, id_test.logits, layers={"map": {"inner": maps}})
    detectors.create("fusion", layers="inner").fit(train).save(tmp_path / "d.safetensors")
    fusion = detectors.load(tmp_path / "d.safetensors")
    assert detectors.layers_for([fusion], []) == {"mean": ["inner"]}
    assert metrics.auroc(fusion.score(id_test), fusion.score(with_artefact)) > 0.7


def test_repeated_members_are_kept():
    fusion = detectors.create("fusion", members="knn, knn msp").fit(create_clusters()[0])
    assert [part.name for part in fusion.parts_] == ["knn", "knn", "msp"]


@pytest.mark.parametrize("members", ["", "oodd", "odin", "gram", "fusion", "knm"])
def test_invalid_members_raise(members):
    with pytest.raises(ValueError, match=f"got .*{members!r}"):
        detectors.create("fusion", members=members)


def test_negative_labels_match_open_clip_text_encoder(tiny_clip, photos):
    classes, words = ["ant", "bee"], ["red fern", "oak", "harbour", "Fern", "tartan", "moss"]
    negatives = locoop.NegativeLabels(tiny_clip, classes, words)
    features = oodlib.extract(tiny_clip, photos)

    def encode_text(names):
        tokens = tiny_clip.tokenizer([f"a photo of a {name}." for name in names])
        return tiny_clip.clip.encode_text(tokens, normalize=True).numpy(force=True)

    def compute_log_mass(names):
        return np.log(
            np.exp(tiny_clip.logit_scale * features.embeddings @ encode_text(names).T).sum(1)
        )

    kept = sorted(words, key=lambda word: (encode_text([word]) @ encode_text(classes).T).max())[:3]
    assert negatives.words == kept
    np.testing.assert_allclose(
        negatives.score(features), compute_log_mass(classes) - compute_log_mass(kept), atol=1e-3
    )
    remaining = [word for word in kept if kept[0].split()[-1].lower() not in word.lower()]
    without = negatives.score(features, [f"big_{kept[0].upper()}"])
    np.testing.assert_allclose(
        without, compute_log_mass(classes) - compute_log_mass(remaining), atol=1e-3
    )


def test_box_features_are_independent_of_row_order(photos):
    layout = vos.Layout(64, 1.0, 16, (2.5,), 8, 3, 16, 8, 4)
    net, images = vos.new_detector("resnet18.a1_in1k", ["a", "b"], layout), data.from_folder(photos)
    boxes = pd.DataFrame([[0, 0, 96, 72], [0, 0, 40, 30], [50, 30, 96, 72]] * 2)
    boxes.columns = vos.inference.CORNERS
    boxes = boxes.assign(id=np.take(images.ids, [7, 2] * 3), name=list("abbaab"))
    actual = vos.describe(net, images, boxes)
    assert (actual.ids, actual.labels.tolist()) == (boxes.id.tolist(), [0, 1, 1, 0, 0, 1])
    with torch.no_grad():
        global_mean = net.maps(net.prepare([images[7][0]])[0])[-1].mean(dim=(2, 3))[0]
    np.testing.assert_allclose(actual.embeddings[0], global_mean, rtol=1e-2, atol=1e-2)
    single_box = vos.describe(net, images, boxes.iloc[[3]])
    np.testing.assert_allclose(single_box.embeddings[0], actual.embeddings[3], atol=1e-2)


def test_artefact_probe_generalises_to_other_shapes():
    study = gorilla.study("isic", "demo", side=64, twins=1, grid=0)
    backbone = oodlib.load_backbone("resnet18.a1_in1k")
    backbone = backbone.with_preprocessing({"input_size": (3, 64, 64), "crop_pct": 1.0})
    train, clean = (
        oodlib.extract(backbone, images, layers={"mean": backbone.stages[:3]})
        for images in (study.train, study.test)
    )
    score = gorilla.scribble_probe(train, study.region)
    for with_artefact in gorilla.scribbled(clean, study.region, seed=1, discs=True):
        assert metrics.auroc(score(clean), score(with_artefact)) > 0.7


def test_oco_comparison_reproduces_its_record(tmp_path):
    parameters = {"scale": "subset", "against": "oco", "out": str(tmp_path / "record")}
    notebook = get_book_root() / "notebooks/beyond.ipynb"
    papermill.execute_notebook(notebook, None, parameters, progress_bar=False)
    actual, stored = runs.load(tmp_path / "record").scores, runs.recorded("beyond", "oco").scores
    pd.testing.assert_frame_equal(actual, stored, rtol=1e-3)
