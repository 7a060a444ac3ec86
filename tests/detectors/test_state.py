"""The declared state of every detector, and its round trip through ``state_dict``."""

import copy
from functools import cached_property

import numpy as np
import pytest
import timm
import torch
from helpers import create_clusters

import oodlib
from oodlib import Features, detectors, oco

TRAIN, ID_TEST, OOD_TEST = create_clusters()
CASES = [(name, {}) for name in detectors.names() if name != "odin"]
CASES += [("mahalanobis", {"per_class": True}), ("fusion", {"layers": "inner"})]


def list_learned_keys(detector):
    """Return the keys that the state must have, from the instance and not its declaration."""
    keys = set()
    for name, value in vars(detector).items():
        is_cache = isinstance(getattr(type(detector), name, None), cached_property)
        if name in ("directions_", "model_"):
            keys |= {f"{name[:-1]}/{key}_" for key in value}
        elif not is_cache and name not in detector.__dataclass_fields__:
            keys.add(name)
    for index, part in enumerate(getattr(detector, "parts_", ())):
        keys |= {f"{index}:{key}" for key in list_learned_keys(part)}
    return keys


def check_state(detector, target, test):
    """Assert that the state is complete, and that ``target`` reproduces the scores from it."""
    expected, state = detector.score(test), detector.state_dict()
    assert set(state) == list_learned_keys(detector)
    np.testing.assert_array_equal(target.load_state_dict(state).score(test), expected)
    assert set(target.state_dict()) == set(state)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_state_has_every_learned_attribute(name, options):
    detector = detectors.create(name, **options).fit(TRAIN)
    if not detector.learns_from_test:
        detector.calibrate(ID_TEST)
    check_state(detector, detectors.create(name, **options), OOD_TEST)


@pytest.mark.parametrize("name", ["odin", "locoop", "oco"])
def test_state_of_image_detectors_is_complete(name, tiny_resnet, tiny_clip, photos):
    vit = timm.create_model("test_vit", img_size=64, num_classes=0)
    dino = oco.DinoBackbone(vit, "test_vit", torch.device("cpu"), "float32")
    train = oodlib.extract({"odin": tiny_resnet, "locoop": tiny_clip, "oco": dino}[name], photos)
    train = train.with_head(oodlib.fit_head(train))
    options = {} if name == "odin" else {"epochs": 1}
    detector, target = (detectors.create(name, **options) for _ in range(2))
    check_state(detector.fit(train), target, train)


def test_state_of_nested_projection_is_complete():
    first, second = np.eye(24)[:1], np.eye(24)[1:2]
    inner = detectors.project(detectors.create("fusion", members="knn,energy"), first)
    detector = detectors.project(inner, second, chosen_on=ID_TEST).fit(TRAIN)
    check_state(detector, detectors.project(detectors.create("knn"), first), OOD_TEST)
    keys = {"chosen_keys_", "directions/embeddings_", "0:directions/embeddings_", "0:0:0:bank_"}
    assert keys <= set(detector.state_dict())


def test_declared_tensors_move_to_device_except_hashes():
    detector = detectors.project(detectors.create("knn"), np.eye(2, 24), ID_TEST).fit(TRAIN)
    shallow_copy, features = copy.copy(detector), Features(OOD_TEST.embeddings)
    features.device = torch.device("meta")
    with detector._use_device_of(features):
        assert detector.directions_["embeddings"].is_meta and detector.chosen_keys_.is_meta
    assert detector.seen_.is_cpu and shallow_copy.directions_["embeddings"].is_cpu


def test_load_state_dict_discards_earlier_fit():
    target = detectors.create("lof").fit(Features(OOD_TEST.embeddings)).calibrate(ID_TEST)
    check_state(detectors.create("lof").fit(TRAIN), target, OOD_TEST)
    assert target.threshold_ is None


def test_undeclared_key_raises_and_preserves_state():
    detector = detectors.create("knn").fit(TRAIN)
    expected = detector.score(OOD_TEST)
    with pytest.raises(ValueError, match="knn: a key of state .* got 'shrinkage_'"):
        detector.load_state_dict(detectors.create("mahalanobis").fit(TRAIN).state_dict())
    np.testing.assert_array_equal(detector.score(OOD_TEST), expected)
