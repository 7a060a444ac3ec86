"""LoCoOp's features, scores, loss and training, against naive reference implementations."""

import math
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from helpers import create_tiny_open_clip, encode_padded_text
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import oodlib
from oodlib import data, locoop
from oodlib.data import catalogue, voc
from oodlib.locoop import Recipe
from oodlib.locoop.prompts import compute_locoop_loss


def compute_reference_features(clip, images):
    """Return global features, and local features from a diagonal mask in the last block."""
    preprocess = open_clip.image_transform(32, is_train=False)
    pixels, visual = torch.stack([preprocess(images.read(n)) for n in images.ids]), clip.visual
    last_block, inputs = visual.transformer.resblocks[-1], []
    with last_block.ln_1.register_forward_pre_hook(lambda module, args: inputs.append(args[0])):
        pooled = clip.encode_image(pixels, normalize=True)
    local = visual.ln_post(last_block(inputs[0], attn_mask=torch.eye(17).log())) @ visual.proj
    return pooled, functional.normalize(local[:, 1:], dim=2)


def compute_reference_loss(pooled, patches, labels, weights, ood_weight, top_k):
    entropies = []
    for image, label in zip(patches, labels, strict=True):
        for p in (image @ weights.T).softmax(dim=1):
            if label not in p.topk(top_k).indices:
                entropies.append(-(p * torch.log(p + 1e-5)).sum())
    entropy = torch.stack(entropies).mean() if entropies else 0
    return functional.cross_entropy(pooled @ weights.T, labels) - ood_weight * entropy


def test_global_and_local_features_match_reference(tiny_clip, photos):
    features = oodlib.extract(tiny_clip, photos, tokens=True)
    pooled, local = compute_reference_features(tiny_clip.clip, data.from_folder(photos))
    np.testing.assert_allclose(features.embeddings, pooled, atol=1e-5)
    np.testing.assert_allclose(features.tokens, local, atol=1e-3)


def test_precisions_are_close_and_cached_separately(tiny_clip, tokenizer, photos):
    half = locoop.ClipBackbone(
        create_tiny_open_clip(), tokenizer, "tiny", tiny_clip.device, "bfloat16"
    )
    exact, rounded = (oodlib.extract(b, photos).embeddings for b in (tiny_clip, half))
    assert 0 < np.abs(exact - rounded).max() < 0.03
    assert half.checksum == tiny_clip.checksum


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ViT-B-16",), "use ViT-B-16-quickgelu"),
        (("ViT-B-17",), "open_clip has no"),
        (("ViT-B-16/nope",), "open_clip has no"),
        (("RN50-quickgelu",), "plain vision transformer"),
        (("ViT-B-16-quickgelu", "cpu", "half"), "precision must be"),
    ],
)
def test_invalid_model_raises_before_download(arguments, message, monkeypatch):
    monkeypatch.delattr(open_clip, "create_model")
    with pytest.raises(ValueError, match=message):
        locoop.load_clip(*arguments)


@pytest.mark.parametrize(("temperature", "weight"), [(1, 1), (0.01, 0.5)])
def test_scores_match_reference(tiny_clip, photos, temperature, weight, monkeypatch):
    monkeypatch.setattr(locoop.scores, "_MAX_ELEMENTS_PER_BATCH", 1300)
    features = oodlib.extract(tiny_clip, photos, tokens=True)
    text = functional.normalize(torch.randn(5, 16, generator=torch.Generator().manual_seed(0)))
    matches = locoop.match(features, text, temperature, weight)

    def compute_mcm(vector):
        exponentials = np.exp(text.double().numpy() @ vector / temperature)
        return exponentials.max() / exponentials.sum()

    mcm = np.array([compute_mcm(g) for g in features.embeddings])
    local = np.array([max(map(compute_mcm, patches)) for patches in features.tokens])
    np.testing.assert_allclose([matches.mcm, matches.gl], [mcm, mcm + weight * local], rtol=1e-4)
    assert matches.predicted.tolist() == (features.embeddings @ text.numpy().T).argmax(1).tolist()
    with pytest.raises(ValueError, match="tokens=True"):
        locoop.match(oodlib.extract(tiny_clip, photos), text)
    with pytest.raises(ValueError, match="two or more classes"):
        locoop.match(features, text[:1])
    with pytest.raises(ValueError, match="temperature must be above 0, got 0"):
        locoop.match(features, text, 0)


@given(st.integers(0, 99), st.integers(0, 6), st.sampled_from([0, 0.25, 2]))
def test_loss_and_gradient_match_reference(seed, top_k, ood_weight):
    torch.manual_seed(seed)
    weights = torch.randn(6, 8, requires_grad=True)
    arguments = torch.randn(3, 8), torch.randn(3, 4, 8), torch.randint(6, (3,)), weights
    functions = compute_locoop_loss, compute_reference_loss
    losses = [function(*arguments, ood_weight, top_k) for function in functions]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in losses))


@pytest.mark.parametrize("views", [0, 2])
def test_training_matches_reference_loop(tiny_clip, photos, views):
    images, clip = data.from_folder(photos), tiny_clip.clip
    names, recipe = images.classes, Recipe(context=3, epochs=4, views=views, batch_size=5)
    text, history = locoop.learn_prompt(tiny_clip, images, names, recipe, seed=7)

    context = locoop.PromptedText(clip, tiny_clip.tokenizer, names, 3, seed=7).context
    initial = context.detach().clone()
    optimizer, losses = torch.optim.SGD([context], 1, momentum=0.9, weight_decay=5e-4), []
    for epoch in range(4):
        rate = 0.001 * (1 + math.cos(math.pi * (epoch - 1) / 4)) if epoch else 1e-5
        optimizer.param_groups[0]["lr"] = rate
        for rows in np.random.default_rng([7, epoch]).permutation(12)[:10].reshape(2, 5):
            batch = data.random_crop(images.take(rows), 32, epoch % views if views else epoch)
            pooled, local = compute_reference_features(clip, batch)
            weights = clip.logit_scale.exp() * encode_padded_text(
                clip, tiny_clip.tokenizer, names, context
            )
            labels = torch.tensor(batch.labels)
            loss = compute_reference_loss(pooled, local.half().float(), labels, weights, 0.25, 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert history.losses == pytest.approx(losses, rel=1e-3)
    assert (text.context - context).norm() < 1e-3 * (context - initial).norm()


def test_checkpoint_is_reused_only_for_identical_settings(tiny_clip, photos):
    images, recipe = data.from_folder(photos), Recipe(context=2, epochs=3, views=1)

    # A loaded checkpoint returns the stored training time, and a new run a different one.
    def time_run(images=images, names=images.classes, seed=0, **changes):
        _, history = locoop.learn_prompt(tiny_clip, images, names, replace(recipe, **changes), seed)
        return history.seconds

    seconds = time_run()
    assert time_run() == time_run(top_k=1) == seconds
    relabelled = replace(images, labels=images.labels[::-1])
    others = time_run(views=2), time_run(epochs=4), time_run(seed=1), time_run(relabelled)
    assert seconds not in (*others, time_run(names=["a", "b", "c"]), time_run(ood_weight=0))


def test_default_top_k_is_a_fifth_of_class_count():
    assert [Recipe().for_classes(n).top_k for n in (2, 100, 1000)] == [1, 20, 200]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 100}, "top_k for 100 classes must be .* at most 99, got 100"),
        ({"top_k": -1}, "top_k must be at least 0"),
        ({"top_k": 0.2}, "top_k must be int"),
        ({"ood_weight": math.nan}, "ood_weight must be at least 0"),
        ({"epochs": 0}, "epochs must be at least 1"),
    ],
)
def test_invalid_recipe_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**settings).for_classes(100)


def test_variants_deduplicates_and_validates_sweep():
    assert Recipe().variants({"top_k": [5, 5]}) == [("top_k", Recipe(top_k=5))]
    with pytest.raises(ValueError, match="sweep key must be one of .*, got 'lambda'"):
        Recipe().variants({"lambda": [1]})
    with pytest.raises(ValueError, match=r"sweep\['top_k'\] must be list \| tuple, got 5"):
        Recipe().variants({"top_k": 5})


def test_missing_class_name_raises_before_training(tiny_clip, photos, tmp_path):
    with pytest.raises(ValueError, match="3 classes, but there are 2 names"):
        locoop.learn_prompt(tiny_clip, data.from_folder(photos), ["ant", "bee"])
    assert not (tmp_path / "cache").exists()


def test_choose_classes_resolves_imagenet_names():
    images = catalogue.IMAGENET.load("test")
    assert list(locoop.choose_classes(images, 100)) == images.classes[::10]
    selected = locoop.choose_classes(images, "Goldfish, n01440764", {"tench": "tench fish"})
    assert list(selected.items()) == [("n01443537", "goldfish"), ("n01440764", "tench fish")]
    for classes, rename, message in [
        ("tench,goldfsh", {}, "did you mean 'goldfish'"),
        (["missile"], {}, "more than one class"),
        ("tench,n01440764", {}, "listed twice"),
        (1001, {}, "at least 2 and at most 1000"),
        (100, {"goldfish": "carp"}, "no class 'goldfish'"),
        (100, {"tench": ""}, "has no name"),
    ]:
        with pytest.raises(ValueError, match=message):
            locoop.choose_classes(images, classes, rename)


def test_background_masks_match_reference(tiny_clip, tokenizer, photos):
    images = data.from_folder(photos).take([0, 5])
    masks = locoop.background_masks(tiny_clip, images, ["owl", "bee"], ["ant", "bee"], "a", 1)
    text = tiny_clip.clip.encode_text(tokenizer(["a ant.", "a bee.", "a owl."]), True)
    predicted = (compute_reference_features(tiny_clip.clip, images)[1] @ text.T).argmax(dim=2)
    assert masks.shape == (2, 4, 4)
    assert masks.reshape(2, 16).tolist() == (predicted != torch.tensor([[2], [1]])).tolist()


def test_patches_are_counted_in_central_square():
    # The square spans x from 40 to 120, so the box contains the two left patches of the top row.
    annotation = voc.Annotation((160, 80), ["cat"], np.array([[0, 0, 80, 20]]))
    mask = np.zeros((1, 4, 4), bool)
    mask[0, 0, 1:] = True
    counts = locoop.count_against_boxes(mask, [annotation]).iloc[0].to_dict()
    assert counts == {"patches": 16, "selected": 3, "outside": 14, "both": 2}
