"""The interface that all detectors share: options, fitting, calibration and saving."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_clusters
from safetensors.torch import save_file

import oodlib
from oodlib import Features, detectors
from oodlib.detectors import _serialization
from oodlib.reporting.display_names import FAMILIES

ARRAY_DETECTORS = [name for name in detectors.names() if name != "odin"]
TRAIN, ID_TEST, OOD_TEST = create_clusters()
STORED = sorted((Path(__file__).parents[1] / "stored").glob("detectors-1*/*.safetensors"))


def test_every_detector_has_a_display_name():
    assert sorted(detectors.names()) == sorted(n for family in FAMILIES.values() for n in family)
    assert len(detectors.names()) == 39


@pytest.mark.parametrize("name", [*detectors.names(), "locoop", "oco"])
def test_every_option_is_documented(name):
    detector = detectors.create(name)
    arguments = inspect.getdoc(detector).partition("Args:")[2]
    assert re.findall(r"^    (\w+):", arguments, re.MULTILINE) == list(detector.settings)


@pytest.mark.parametrize("name", ARRAY_DETECTORS)
def test_saving_keeps_scores_settings_and_threshold(name, tmp_path):
    detector = detectors.create(name).fit(TRAIN)
    if not detector.learns_from_test:
        detector.calibrate(ID_TEST)
    detector.save(tmp_path / "d.safetensors")
    loaded = detectors.load(tmp_path / "d.safetensors")
    np.testing.assert_allclose(loaded.score(OOD_TEST), detector.score(OOD_TEST), rtol=1e-6)
    assert (loaded.settings, loaded.threshold_) == (detector.settings, detector.threshold_)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_format_1_files_reproduce_stored_scores(path):
    with np.load(path.parent / "expected.npz") as stored:
        test = Features(stored["h"], stored["z"], layers={"map": {"inner": stored["maps"]}})
        scores = detectors.load(path).score(test)
        np.testing.assert_allclose(scores, stored[path.stem], rtol=1e-4, atol=1e-5)


def test_invalid_files_raise(tmp_path, monkeypatch):
    path = tmp_path / "d.safetensors"
    with pytest.raises(FileNotFoundError):
        detectors.load(path)
    detectors.create("knn").fit(TRAIN).save(path)
    content = path.read_bytes()
    for corrupt in (content[:-9], content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], b""):
        path.write_bytes(corrupt)
        with pytest.raises(ValueError, match="damaged"):
            detectors.load(path)
    save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a saved detector"):
        detectors.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(_serialization, "FORMAT", 99)
        detectors.create("msp").save(path)
    with pytest.raises(ValueError, match="format 99"):
        detectors.load(path)


@pytest.mark.parametrize("name", [name for name in ARRAY_DETECTORS if name != "oodd"])
def test_score_is_independent_of_batch(name):
    detector = detectors.create(name).fit(TRAIN)
    batch_scores = detector.score(OOD_TEST)
    assert batch_scores.shape == (70,)
    np.testing.assert_allclose(detector.score(OOD_TEST.take([9])), batch_scores[[9]], 1e-4, 1e-5)


@pytest.mark.parametrize("name", ARRAY_DETECTORS)
def test_inputs_are_unmodified_and_labels_may_be_any_integers(name):
    train, _, ood_test = create_clusters(dtype=np.float64)
    arrays = [train.embeddings, train.logits, *train.head, ood_test.embeddings, ood_test.logits]
    before = [array.copy() for array in arrays]
    expected = detectors.create(name).fit(train).score(ood_test)
    train.labels = train.labels * 1000 - 7
    np.testing.assert_allclose(detectors.create(name).fit(train).score(ood_test), expected, 1e-6)
    assert all(np.array_equal(*pair) for pair in zip(arrays, before, strict=True))


def test_mutation_invalidates_cached_moments():
    train, id_test, _ = create_clusters()
    before = detectors.create("mahalanobis").fit(train).score(id_test)
    train.embeddings *= 2
    id_test.embeddings *= 2
    np.testing.assert_allclose(detectors.create("mahalanobis").fit(train).score(id_test), before)


@pytest.mark.parametrize(
    ("name", "missing_input"),
    [("klmatching", "logits"), ("react", "head"), ("mahalanobis", "labels"), ("gram", "layers")]
    + [("msp", "logits"), ("odin", "images")],
)
def test_error_names_missing_input(name, missing_input):
    minimal = Features(TRAIN.embeddings)
    with pytest.raises(ValueError, match=f"{name} needs {missing_input}"):
        detectors.create(name).fit(minimal).score(minimal)


def test_stored_head_supplies_missing_logits():
    detector = detectors.create("vim").fit(TRAIN)
    minimal = detector.score(Features(ID_TEST.embeddings))
    np.testing.assert_allclose(minimal, detector.score(ID_TEST), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: detectors.create("mahalonobis"), "did you mean 'mahalanobis'"),
        (lambda: detectors.create("knn", K=3), "option must be one of .* got 'K'"),
        (lambda: detectors.create("knn", k=2.5), "k must be int"),
        (lambda: detectors.create("knn", k=True), "k must be int"),
        (lambda: detectors.create("knn", k=0), "k must be at least 1, got 0"),
        (lambda: detectors.create("energy", temperature=0), "temperature must be above 0, got 0"),
        (lambda: detectors.create("react", percentile=0.9), "at least 1 and at most 100, got 0.9"),
        (lambda: detectors.create("ash", variant="x"), "variant"),
        (lambda: detectors.create("knn", k=301).fit(TRAIN), "k .* at most 300, got 301"),
        (lambda: detectors.create("vim", d=24).fit(TRAIN), "d .* at most 23, got 24"),
        (lambda: detectors.create("knn").score(ID_TEST), "not fitted"),
        (lambda: detectors.create("knn").fit(TRAIN.embeddings), "takes Features"),
        (lambda: detectors.create("knn").fit(TRAIN).score(Features([[1.0]])), "dimensions 24"),
        (lambda: detectors.create("msp").score(Features([[1.0]], [[1.0]])), "two classes"),
        (lambda: detectors.create("msp").predict(ID_TEST), "calibrate"),
        (lambda: detectors.create("msp").calibrate(ID_TEST, tpr=95), "fraction"),
        (lambda: detectors.create("msp").calibrate(ID_TEST.take(slice(18))), "at least 19"),
        (lambda: detectors.create("oodd").fit(TRAIN).calibrate(ID_TEST), "test stream"),
        (lambda: detectors.choose("msp,nope"), "detector name .* got 'nope'"),
        (lambda: detectors.create("projected"), "detector name .* got 'projected'"),
        (lambda: detectors.choose("msp", skip="msp"), "no detector"),
        (lambda: detectors.choose("msp", options={"knn": {"k": 1}}), "key of options .* got 'knn'"),
        (lambda: detectors.choose("knn", options={"knn": 1}), "must be Mapping, got 1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_choose_forwards_seed_and_options():
    chosen = detectors.choose("corp, knn,msp", "msp", {"corp": {"gamma": 2}}, seed=4)
    assert list(chosen) == ["corp", "knn"]
    assert (chosen["corp"].seed, chosen["corp"].gamma) == (4, 2)


def test_features_from_other_weights_raise(tiny_resnet, photos):
    detector = detectors.create("knn").fit(oodlib.extract(tiny_resnet, photos))
    tiny_resnet.bn1.bias.data += 1
    with pytest.raises(ValueError, match="backbone weights"):
        detector.score(oodlib.extract(tiny_resnet, photos))


@pytest.mark.parametrize("size", [19, 40])
def test_threshold_has_nominal_mean_coverage(size):
    rng, detector, accepted = np.random.default_rng(0), detectors.create("maxlogit"), []
    for _ in range(500):
        held_out, unseen = (Features(z, z) for z in np.split(rng.normal(size=(300, 2)), [size]))
        accepted.append(detector.calibrate(held_out).predict(unseen).mean())
    assert np.mean(accepted) == pytest.approx(0.95, abs=0.006)


def test_refit_resets_threshold_and_failed_fit_preserves_state():
    detector = detectors.create("knn", k=10).fit(TRAIN).calibrate(ID_TEST)
    predictions = detector.predict(ID_TEST)
    with pytest.raises(ValueError, match="bank of 5 rows"):
        detector.fit(TRAIN.take(slice(5)))
    assert np.array_equal(detector.predict(ID_TEST), predictions)
    assert detector.fit(TRAIN).threshold_ is None


def test_oodd_resets_queue_and_depends_on_seed():
    stream = oodlib.concatenate([ID_TEST, OOD_TEST])
    detector = detectors.create("oodd", batch_size=20)
    first = detector.fit(TRAIN).score(stream)
    assert np.array_equal(detector.score(stream), first)
    detector.seed = 1
    assert not np.array_equal(detector.score(stream), first)
