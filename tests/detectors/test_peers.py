"""Scores against pytorch-ood, where it has the same variant. Its scores have the opposite sign."""

import copy

import numpy as np
import pytest
import torch
from helpers import create_clusters
from pytorch_ood import detector as peer
from torch import nn

import oodlib
from oodlib import detectors

TRAIN, ID_TEST, OOD_TEST = create_clusters()
TEST = oodlib.concatenate([ID_TEST, OOD_TEST])
H, Y, QUERIES = (torch.tensor(a) for a in (TRAIN.embeddings, TRAIN.labels, TEST.embeddings))
HEAD = nn.Linear(24, 5).requires_grad_(False)
HEAD.weight.data, HEAD.bias.data = (torch.tensor(part) for part in TRAIN.head)
MAP_HEAD = nn.Sequential(nn.Flatten(), HEAD)


def score_logits(detector):
    return detector.predict_logits(HEAD(QUERIES))


def score_features(detector):
    return detector.fit_features(H, Y).predict_features(QUERIES)


def score_maps(detector):
    return detector.predict_feature_maps(QUERIES[:, :, None, None].clone())


def score_ash(variant):
    return score_maps(peer.ASH(None, MAP_HEAD, variant=f"ash-{variant}", percentile=0.65))


def score_gradnorm():
    head = copy.deepcopy(HEAD).requires_grad_()
    return peer.GradNorm(head, param_filter=lambda name: name == "weight").predict(QUERIES).detach()


CASES = [
    ("msp", {"log_odds": False}, lambda: score_logits(peer.MaxSoftmax(None))),
    ("maxlogit", {}, lambda: score_logits(peer.MaxLogit(None))),
    ("energy", {"temperature": 2}, lambda: score_logits(peer.EnergyBased(None, t=2))),
    ("gen", {"top": 3}, lambda: 3 * score_logits(peer.GEN(None, M=3))),  # it averages
    ("klmatching", {}, lambda: score_logits(peer.KLMatching(None).fit_logits(HEAD(H)))),
    ("react", {}, lambda: score_maps(peer.ReAct(None, MAP_HEAD).fit_feature_maps(H, Y))),
    ("dice", {}, lambda: score_features(peer.DICE(None, HEAD.weight, HEAD.bias, p=0.9))),
    ("ash", {"percentile": 65, "variant": "b"}, lambda: score_ash("b")),
    ("ash", {"percentile": 65, "variant": "p"}, lambda: score_ash("p")),
    ("ash", {"percentile": 65, "variant": "s"}, lambda: score_ash("s")),
    ("scale", {}, lambda: score_maps(peer.SCALE(None, MAP_HEAD, percentile=0.85))),
    ("she", {}, lambda: score_features(peer.SHE(None, HEAD))),
    ("fdbd", {}, lambda: score_features(peer.fDBD(None, HEAD))),
    ("nci", {"alpha": 0.01}, lambda: score_features(peer.NCI(None, HEAD, alpha=0.01))),
    # It inverts the scatter, not the covariance, and halves the distance.
    ("mahalanobis", {}, lambda: 2 * len(H) * score_features(peer.Mahalanobis(None))),
    ("rmds", {}, lambda: len(H) * score_features(peer.RMD(None))),
    ("gradnorm", {}, score_gradnorm),
    ("knn", {"k": 7}, lambda: score_features(peer.KNN(None, k=7))),
    ("nnguide", {"k": 10}, lambda: score_features(peer.NNGuide(None, HEAD, k=10))),
    ("vim", {"d": 4}, lambda: score_features(peer.ViM(None, 4, HEAD.weight, HEAD.bias))),
]


@pytest.mark.parametrize(
    ("name", "options", "compute_expected"), CASES, ids=[case[0] for case in CASES]
)
def test_scores_match(name, options, compute_expected):
    actual = detectors.create(name, **options).fit(TRAIN).score(TEST)
    np.testing.assert_allclose(actual, -np.ravel(compute_expected()), rtol=2e-4, atol=2e-4)


def test_odin_matches_on_inputs_that_are_not_colour_images():
    expected = -peer.ODIN(HEAD, eps=0.1, temperature=2).predict(QUERIES)
    actual = detectors.create("odin", epsilon=0.1, temperature=2, log_odds=False).score(
        oodlib.extract(HEAD, QUERIES)
    )
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


@pytest.mark.parametrize("new_head", [False, True])
def test_odin_matches(tiny_resnet, photos, new_head):
    features = oodlib.extract(tiny_resnet, photos)
    if new_head:
        features = features.with_head(oodlib.fit_head(features))
        tiny_resnet.fc.weight.data, tiny_resnet.fc.bias.data = map(torch.tensor, features.head)
    backbone, images = features.source.backbone, features.source.images
    inputs = backbone.normalise_batch(torch.stack([backbone.prepare(image) for image, _ in images]))
    std = list(backbone.preprocessing["std"])
    expected = -peer.ODIN(tiny_resnet, eps=0.02, temperature=2, norm_std=std).predict(inputs)
    actual = detectors.create("odin", epsilon=0.02, temperature=2, log_odds=False).score(features)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    unperturbed = detectors.create("odin", epsilon=0, temperature=2).score(features)
    msp = detectors.create("msp", temperature=2).score(features)
    np.testing.assert_allclose(unperturbed, msp, atol=1e-5)
    assert np.abs(actual - unperturbed).max() > 1e-3
