"""Lookup, validation and application of timm's preprocessing settings."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from oodlib._core.validation import check_choice
from oodlib.features.pipeline import convert_to_tuples

# The shorter side is resized first, so memory grows with the aspect ratio.
MAX_ASPECT_RATIO = 100
_MAX_RESIZED_SIDE = 4096
_CROP_MODES = ("center", "squash", "border")


def get_default_preprocessing() -> dict[str, Any]:
    """Return ImageNet's settings, which fill in those that ``with_preprocessing`` omits."""
    return dict(timm.data.resolve_model_data_config(nn.Identity()))


def find_preprocessing(model: nn.Module) -> dict[str, Any] | None:
    """Return the settings of a timm model, or of the one that a wrapper passes its input to."""
    if getattr(model, "pretrained_cfg", None):
        return _get_timm_preprocessing(model)
    inner_model = next((m for m in model.modules() if getattr(m, "pretrained_cfg", None)), None)
    if inner_model is None:
        return None
    settings = _get_timm_preprocessing(inner_model)
    return settings if _is_input_forwarded(model, inner_model, settings["input_size"]) else None


def check_preprocessing(settings: Mapping[str, Any]) -> None:
    """Raise ``ValueError`` for settings that are unknown, inconsistent or too large."""
    for key in sorted(settings):
        check_choice("each key of preprocessing", key, get_default_preprocessing())
    size, crop_fraction = settings["input_size"], settings["crop_pct"]
    is_shape = isinstance(size, tuple | list) and [type(side) for side in size] == [int] * 3
    if not (is_shape and size[0] in (1, 3) and min(size) > 0):
        raise ValueError(f"input_size must be (1 or 3, height, width), got {size!r}")
    if not max(size) <= _MAX_RESIZED_SIDE * min(crop_fraction, 1):
        raise ValueError(
            f"input_size / crop_pct must be at most {_MAX_RESIZED_SIDE} pixels, "
            f"got input_size={size} and crop_pct={crop_fraction}"
        )
    check_choice("crop_mode", settings["crop_mode"], _CROP_MODES)
    for name in ("mean", "std"):
        if len(settings[name]) not in (1, size[0]):
            raise ValueError(f"{name} must have length 1 or {size[0]}, got {settings[name]!r}")


@lru_cache(maxsize=16)
def create_resize(settings_json: str) -> Callable[[Any], Tensor]:
    """Return timm's resize and crop for these settings, without its normalisation."""
    settings = {key: convert_to_tuples(value) for key, value in json.loads(settings_json).items()}
    check_preprocessing(settings)
    settings["mean"] = settings["mean"] * (3 // len(settings["mean"]))  # the RGB padding colour
    return timm.data.create_transform(**settings, normalize=False)


def clamp_aspect_ratio(image: Image.Image, crop_mode: str) -> Image.Image:
    """Return an image whose resizing needs bounded memory, and keeps at least one row."""
    short_side, long_side = sorted(image.size)
    if long_side <= MAX_ASPECT_RATIO * short_side or crop_mode == "squash":
        return image
    if crop_mode == "border":
        min_side = -(-long_side // MAX_ASPECT_RATIO)
        scale = min(1, _MAX_RESIZED_SIDE / long_side)
        width, height = (max(1, round(max(side, min_side) * scale)) for side in image.size)
        return image.resize((width, height))
    left, top = (max(0, side - MAX_ASPECT_RATIO * short_side) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


def _get_timm_preprocessing(model: Any) -> dict[str, Any]:
    """Return a timm model's settings, adjusted to its actual input size and channel count."""
    settings = dict(timm.data.resolve_model_data_config(model))
    # A model built for another size or number of channels keeps the pretrained settings.
    channel_count, *size = settings["input_size"]
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    with suppress(AttributeError):
        channel_count = model.get_submodule(model.pretrained_cfg.get("first_conv")).in_channels
    if channel_count == 1 and len(settings["mean"]) == 3:
        settings |= {name: (sum(settings[name]) / 3,) for name in ("mean", "std")}
    return settings | {"input_size": (1 if channel_count == 1 else 3, *size)}


def _is_input_forwarded(wrapper: nn.Module, inner_model: nn.Module, shape: tuple[int, ...]) -> bool:
    """Return whether the inner model receives the wrapper's input unchanged."""
    inputs = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    inputs = inputs.to(next(inner_model.parameters()).device)
    is_unchanged: list[bool] = []

    def compare_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        is_unchanged.append(torch.equal(args[0], inputs))
        raise StopIteration

    # The first hook ends the pass. A wrapper that fails before it expects a different input.
    with ExitStack() as hooks, suppress(Exception), torch.no_grad():
        for module in inner_model.modules():
            hooks.enter_context(module.register_forward_pre_hook(compare_input))
        wrapper(inputs.clone())
    return is_unchanged == [True]
