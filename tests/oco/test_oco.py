import itertools
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

import oodlib
from oodlib import data, oco, training
from oodlib.oco import stages
from oodlib.oco.model import Sizes

SIZES = {"slots": 3, "slot_width": 16, "decoder_width": 24}
SHORT_STAGE = oco.Stage(epochs=60, batch_size=6, rate=0.01, positions=4, views=1)


def create_tiny_dino(name="tiny", precision="float32"):
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", img_size=64, num_classes=0)
    torch.nn.init.normal_(vit.norm.weight)
    return oco.DinoBackbone(vit, name, torch.device("cpu"), precision)


@pytest.fixture
def backbone():
    return create_tiny_dino()


@pytest.fixture
def images(photos):
    return data.from_folder(photos)


def run_reference_model(model, tokens, noise):
    """Run one image unoptimised: keys and values per token, and the full decoder per slot."""
    net, decoder = model.attention, model.decoder
    inputs = net.embed(tokens)
    slots = net.mean + net.log_spread.exp() * noise
    for _ in range(3):
        similarity = net.key(inputs) @ net.query(net.norm(slots)).T / slots.shape[1] ** 0.5
        weights = similarity.softmax(dim=1) + 1e-8
        slots = net.gru((weights / weights.sum(dim=0)).T @ net.value(inputs), slots)
        slots = slots + net.mlp(slots)
    slots = net.out(slots)
    hidden = [decoder.hidden(decoder.first(slot + decoder.position)) for slot in slots]
    alpha = torch.stack([decoder.mask(h) for h in hidden]).softmax(dim=0)
    reconstruction = sum(a * decoder.token(h) for a, h in zip(alpha, hidden, strict=True))
    logits = sum(a * model.head(slot) for a, slot in zip(model.slot_weights, slots, strict=True))
    return logits, reconstruction


def compute_gradient(loss, model):
    return torch.cat([part.ravel() for part in torch.autograd.grad(loss, model.parameters())])


@pytest.fixture
def batch():
    torch.manual_seed(0)
    model = oco.SlotModel(Sizes(4, 10, 5, **SIZES)).eval()
    torch.nn.init.normal_(model.slot_weights)
    torch.nn.init.normal_(model.decoder.position)
    return model, torch.randn(2, 4, 10), torch.tensor([3, 1])


def compute_ordered_loss(batch, order, stage):
    model, tokens, labels = batch
    with training.seeded(1):
        positions = torch.tensor([order] * 2)
        return stages.compute_loss(model, stage, tokens[:, list(order)], positions, labels)


def test_loss_and_gradient_match_reference_model(batch):
    model, tokens, labels = batch
    with training.seeded(1):
        noise = torch.randn(2, 3, 16)
    logits, reconstruction = map(
        torch.stack, zip(*map(run_reference_model, [model] * 2, tokens, noise), strict=True)
    )
    error = functional.mse_loss(reconstruction, tokens)
    expected = functional.cross_entropy(logits, labels) + 2 * error
    actual = compute_ordered_loss(batch, (2, 0, 3, 1), oco.Stage(reconstruction_weight=2))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradient(actual, model), compute_gradient(expected, model))


def test_position_sampling_gives_unbiased_gradient(batch):
    model, orders = batch[0], itertools.permutations(range(4))
    full_gradient = compute_gradient(compute_ordered_loss(batch, range(4), oco.Stage()), model)
    losses = (compute_ordered_loss(batch, order, oco.Stage(positions=2)) for order in orders)
    samples = [compute_gradient(loss, model) for loss in losses]
    torch.testing.assert_close(torch.stack(samples).mean(dim=0), full_gradient)
    assert not torch.allclose(samples[0], full_gradient, atol=1e-3)


def test_default_sizes_match_published_parameter_counts():
    model = oco.SlotModel(Sizes(256, 768, 1000))
    parts = model.attention, model.decoder
    assert [round(sum(p.numel() for p in m.parameters()) / 1e6, 1) for m in parts] == [2.0, 10.6]


@pytest.mark.parametrize("views", [0, 2])
def test_loader_aligns_tokens_with_uniformly_sampled_positions(backbone, images, views):
    crops, rows = oco.crops(backbone, images, views), np.array([5, 0, 7] * 40)
    with training.seeded(0):
        tokens, positions, labels = crops.create_loader(oco.Stage(positions=4, seen=6))(rows, 1)
    expected = oodlib.extract(backbone, data.random_crop(images, 64, 1), tokens=True).tokens
    np.testing.assert_allclose(tokens, expected[rows[:, None], positions], atol=5e-3)
    assert labels.tolist() == images.labels[rows].tolist() and positions.shape == (120, 6)
    assert np.bincount(positions[:, :4].ravel(), minlength=16).min() > 15


@pytest.mark.parametrize(("name", "normed"), [("vit.dino", False), ("vit_dinov2.lvd142m", True)])
def test_final_norm_applies_to_dinov2_tokens_only(name, normed, images):
    backbone = create_tiny_dino(name)
    inputs, vit = backbone.prepare_batch(images), backbone.model
    features = oodlib.extract(backbone, images, tokens=True, layers=["blocks.0"])
    (patches,) = vit.forward_intermediates(inputs, 1, norm=normed, output_fmt="NLC")[1]
    np.testing.assert_allclose(features.tokens, patches, atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(features.embeddings, vit(inputs), atol=1e-5)


def test_votes_are_independent_of_batch(backbone, images):
    model = oco.new_model(backbone, 3, **SIZES).train()
    expected = oco.vote(model, oco.Tokens(backbone, images), seed=4)
    for rows in ([7], [3, 11, 0], [*range(11, -1, -1), *range(12)]):
        subset = oco.vote(model, oco.Tokens(backbone, images.take(rows)), seed=4)
        np.testing.assert_array_equal(subset.classes, expected.classes[rows])
        np.testing.assert_allclose(subset.confidences, expected.confidences[rows], rtol=1e-6)
    streamed = oco.vote(model, oco.Tokens(backbone, images, cached=False), seed=4)
    np.testing.assert_allclose(streamed.confidences, expected.confidences, rtol=1e-3)
    assert (oco.vote(model, oco.Tokens(backbone, images), seed=5).overall != expected.overall).all()


def test_confidences_do_not_saturate_and_pooled_slots_reproduce_logits(backbone, images):
    model = oco.new_model(backbone, 3, **SIZES)
    with torch.no_grad():
        model.head.bias[1], model.slot_weights[:] = 20, torch.tensor([0.5, -0.1, 0.2])
    votes = oco.vote(model, oco.Tokens(backbone, images))
    assert len(np.unique(votes.confidences)) == 36 and votes.confidences.min() > 1 - 1e-7
    logits = torch.tensor(oco.as_features(model, votes).logits).double()
    np.testing.assert_allclose(logits.log_softmax(1).amax(1), np.log(votes.overall), rtol=1e-4)
    masks = oco.masks(model, oco.Tokens(backbone, images))
    np.testing.assert_allclose(masks.sum(axis=1), np.ones((12, 4, 4)), rtol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_stages_converge_and_load_from_checkpoint(images, precision, tmp_path):
    backbone, results = create_tiny_dino(precision=precision), []
    for _ in range(2):
        model = oco.new_model(backbone, 3, **SIZES)
        first = oco.pretrain(model, backbone, images, SHORT_STAGE)
        second = oco.train(model, backbone, images, images, SHORT_STAGE)
        votes = oco.vote(model, oco.Tokens(backbone, images))
        results.append((first, second, votes.overall.tolist()))
    assert results[0] == results[1] and sum(first.losses[-10:]) < 0.97 * sum(first.losses[:10])
    assert np.mean(votes.predicted == images.labels) > 0.8

    # The checkpoint key omits the class count in pretraining, and includes the initial weights.
    assert oco.pretrain(oco.new_model(backbone, 7, **SIZES), backbone, images, SHORT_STAGE) == first
    untrained = oco.new_model(backbone, 3, **SIZES)
    oco.train(untrained, backbone, images, images, SHORT_STAGE)
    assert len(list((tmp_path / "cache/training").iterdir())) == 3


def test_train_restores_best_validation_epoch(backbone, images, monkeypatch):
    model, states, correct_counts = oco.new_model(backbone, 3, **SIZES), [], iter([4, 9, 2])

    def predict_stub_votes(model, tokens, seed):
        states.append(model.head.weight.clone())
        predicted = np.where(np.arange(12) < next(correct_counts), images.labels, -1)
        return oco.Votes(None, None, predicted, None, None)

    monkeypatch.setattr(stages, "vote", predict_stub_votes)
    oco.train(model, backbone, images, images, replace(SHORT_STAGE, epochs=3))
    assert [torch.equal(model.head.weight, state) for state in states] == [False, True, False]


def test_learning_rate_schedules_match_reference(backbone, images, monkeypatch):
    shapes = []
    monkeypatch.setattr(training, "train", lambda *_, shape, **options: shapes.append(shape))
    model = oco.new_model(backbone, 3, **SIZES)
    oco.pretrain(model, backbone, images)
    oco.train(model, backbone, images, images)
    points = [0, 0.025, 0.05, 0.525, 1]
    np.testing.assert_allclose([shapes[0](x) for x in points], [0, 0.5, 1, 0.5**1.5, 0.125])
    np.testing.assert_allclose([shapes[1](x) for x in points], [0, 0.5, 1, 0.55, 0.1])


def test_invalid_arguments_raise_value_error(backbone, images):
    model = oco.new_model(backbone, 2, **SIZES)
    for message, call in {
        "positions must be at least 0": lambda: oco.Stage(positions=-1),
        "smoothing must be .* below 1, got 1": lambda: oco.Stage(smoothing=1),
        "epochs must be int": lambda: oco.Stage(epochs=2.5),
        "slots must be at least 1, got 0": lambda: oco.new_model(backbone, 3, slots=0),
        "labels must be from 0 to 1, got": lambda: oco.train(model, backbone, images, images),
        r"len\(images\) must be at least 1, got 0": lambda: oco.Tokens(backbone, images.take([])),
        "images must be Images, got 'photos'.*from_folder": lambda: oco.Tokens(backbone, "photos"),
        r"tokens must be one of \[\(9, 64\)\], got \(16, 64\)": lambda: oco.vote(
            oco.SlotModel(Sizes(9, 64, 2, **SIZES)), oco.Tokens(backbone, images)
        ),
        "vision transformers": lambda: oco.load_dino("resnet18.a1_in1k"),
        "precision must be": lambda: oco.load_dino(precision="half"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_contexts_share_foregrounds_and_backgrounds(images):
    matched, mismatched = oco.in_context(images.of_classes(["ant", "bee"]), 3).values()
    originals = [data.transplant(one := images.take([row]), one)[0][0] for row in range(12)]

    def find_source(picture, box):
        return [o.crop(box).tobytes() for o in originals].index(picture.crop(box).tobytes())

    boxes = (100, 100, 124, 124), (0, 0, 24, 24)  # centre, corner
    actual = [[[find_source(p, box) for p, _ in s] for box in boxes] for s in (matched, mismatched)]
    assert actual[0] == [[0, 1, 2, 4, 5, 6], [1, 2, 0, 5, 6, 4]]
    assert actual[1] == [[0, 1, 2, 4, 5, 6], [5, 6, 4, 1, 2, 0]]
    assert not set(matched.digests()) & set(mismatched.digests())
