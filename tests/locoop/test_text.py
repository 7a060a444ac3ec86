"""The packed text encoder against open_clip's padded one."""

import copy

import pytest
import torch
from helpers import create_tiny_open_clip, encode_padded_text
from hypothesis import given
from hypothesis import strategies as st
from open_clip import IMAGENET_CLASSNAMES

from oodlib import locoop
from oodlib.locoop import PromptedText, text

NAMES = ["cat", "St. Bernard", "crème brûlée", "<b>$x$", "cat", "a very long name " * 9, "猫"]


def compute_gradient(features, context):
    direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad(features, context, direction)[0]


def assert_equal_to_open_clip(clip, tokenizer, names, context):
    text = PromptedText(clip, tokenizer, names, context)
    actual, expected = text(), encode_padded_text(clip, tokenizer, names, text.context)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    actual, expected = (compute_gradient(x, text.context) for x in (actual, expected))
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("quick_gelu", [True, False])
@pytest.mark.parametrize("context", ["a photo of a", 1, 16])
def test_features_and_gradients_match_open_clip(tokenizer, quick_gelu, context):
    clip = create_tiny_open_clip(quick_gelu)
    assert_equal_to_open_clip(clip, tokenizer, NAMES, context)
    assert all(weight.requires_grad and weight.grad is None for weight in clip.parameters())


def test_features_and_gradients_match_with_pretrained_weights():
    backbone = locoop.load_clip("ViT-B-32-quickgelu", "cpu")
    names = IMAGENET_CLASSNAMES[::100]
    assert_equal_to_open_clip(backbone.clip, backbone.tokenizer, names, "a photo of a")

    exact, rounded = (
        PromptedText(backbone.clip, backbone.tokenizer, names, 16, seed=0, backward=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert torch.equal(exact(), rounded())
    expected = compute_gradient(exact(), exact.context)
    actual = compute_gradient(rounded(), rounded.context)
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()


@given(st.lists(st.sampled_from(IMAGENET_CLASSNAMES), min_size=1, max_size=30), st.booleans())
def test_arbitrary_class_names_match_open_clip(tiny_clip, names, has_period):
    clip, tokenizer, ending = tiny_clip.clip, tiny_clip.tokenizer, "." * has_period
    expected = clip.encode_text(tokenizer([f"a photo of a {n}{ending}" for n in names]), True)
    actual = PromptedText(clip, tokenizer, names, ending=ending)()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_empty_context_encodes_only_class_names(tiny_clip, tokenizer):
    expected = tiny_clip.clip.encode_text(tokenizer(["cat.", "dog."]), True)
    actual = PromptedText(tiny_clip.clip, tokenizer, ["cat", "dog"], "")()
    torch.testing.assert_close(actual, expected)


def test_chunked_encoding_matches_open_clip(tiny_clip, tokenizer, monkeypatch):
    monkeypatch.setattr(text, "_ROWS_PER_CHUNK", 2)
    assert_equal_to_open_clip(tiny_clip.clip, tokenizer, IMAGENET_CLASSNAMES[:40], 4)


def test_memory_is_linear_in_class_count(tiny_clip, tokenizer):
    def measure_memory(count):
        names = [f"{IMAGENET_CLASSNAMES[i % 1000]} {i // 1000}" for i in range(count)]
        text, sizes = PromptedText(tiny_clip.clip, tokenizer, names, 16), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            features = text()
        assert compute_gradient(features, text.context).isfinite().all()
        return text.mask.numel(), sum(sizes)

    for small, large in zip(measure_memory(1000), measure_memory(10_000), strict=True):
        assert large < 12 * small


def test_context_is_the_only_parameter_and_state(tiny_clip, tokenizer):
    text = PromptedText(tiny_clip.clip, tokenizer, NAMES, 16, seed=3)
    assert [name for name, _ in text.named_parameters()] == list(text.state_dict()) == ["context"]
    assert text.context.std().item() == pytest.approx(0.02, rel=0.15)
    restored = PromptedText(tiny_clip.clip, tokenizer, NAMES, text.context)
    assert restored.context.data_ptr() != text.context.data_ptr()
    assert torch.equal(text(), restored()) and torch.equal(text(), copy.deepcopy(text)())


def test_random_context_uses_global_generator_unless_seeded(tiny_clip, tokenizer):
    def draw_context(global_seed, **seed):
        torch.manual_seed(global_seed)
        return PromptedText(tiny_clip.clip, tokenizer, NAMES, 4, **seed).context

    assert torch.equal(draw_context(0), draw_context(0))
    assert not torch.equal(draw_context(0), draw_context(1))
    assert torch.equal(draw_context(0, seed=5), draw_context(1, seed=5))


@pytest.mark.parametrize(
    ("names", "context", "message"),
    [
        ([], 4, "at least one name"),
        ("cat", 4, "a list"),
        (["cat", " "], 4, "class 1 has no name"),
        (["cat", None], 4, "class 1 has no name"),
        (["n01440764"], 4, "WordNet id"),
        (["cat <end_of_text>"], 4, "end token"),
        (["cat"], 74, "has 78 tokens"),
        (["cat"], 0, "context must be at least 1, got 0"),
        (["cat"], torch.zeros(4, 7), r"must be \(length, 32\)"),
    ],
)
def test_invalid_prompt_raises(tiny_clip, tokenizer, names, context, message):
    with pytest.raises(ValueError, match=message):
        PromptedText(tiny_clip.clip, tokenizer, names, context)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_features_match_cpu(tiny_clip, tokenizer):
    text = PromptedText(tiny_clip.clip, tokenizer, NAMES, 16)
    torch.testing.assert_close(text(), text.cuda()().cpu(), rtol=0, atol=1e-4)
