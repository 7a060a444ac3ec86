"""CLIP as a backbone: an image's global feature, and a local feature for each patch."""

from typing import Any

import open_clip
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib._core.devices import Device, check_precision, resolve_device
from oodlib.features.backbone import Backbone, LayerRequest

# From open_clip's resize_mode to timm's.
_CROP_MODES = {"shortest": "center", "squash": "squash", "longest": "border"}


def compute_global_and_local_features(visual: Any, pixels: Tensor) -> Tensor:
    """Return L2-normalised features, (images, 1 + patches, dimensions), the global one first."""
    penultimate = visual.forward_intermediates(
        pixels,
        indices=[len(visual.transformer.resblocks) - 2],
        stop_early=True,
        intermediates_only=True,
        output_fmt="NLC",
        output_extra_tokens=True,
    )
    parts = penultimate["image_intermediates_prefix"] + penultimate["image_intermediates"]
    x, last_block = torch.cat(parts, dim=1), visual.transformer.resblocks[-1]
    normed, width = last_block.ln_1(x), x.shape[-1]
    # The class token attends to all tokens. A patch token attends only to itself.
    pooled = last_block.attention(normed[:, :1], normed, normed)
    weight, bias = last_block.attn.in_proj_weight[-width:], last_block.attn.in_proj_bias[-width:]
    local = last_block.attn.out_proj(functional.linear(normed[:, 1:], weight, bias))
    x = x + last_block.ls_1(torch.cat([pooled, local], dim=1))
    x = x + last_block.ls_2(last_block.mlp(last_block.ln_2(x)))
    return functional.normalize((visual.ln_post(x) @ visual.proj).float(), dim=-1)


class ImageTower(nn.Module):
    """An adapter from an open_clip model to the part of timm's interface that a backbone uses."""

    num_classes, num_prefix_tokens = 0, 1

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip
        self.pretrained_cfg = {
            "input_size": (3, *clip.visual.image_size),
            "crop_pct": 1.0,
            "crop_mode": _CROP_MODES[clip.visual.preprocess_cfg.get("resize_mode", "shortest")],
            **{key: clip.visual.preprocess_cfg[key] for key in ("mean", "std", "interpolation")},
        }

    def forward_features(self, pixels: Tensor) -> Tensor:
        """Return the global and local features, (images, 1 + patches, dimensions)."""
        return compute_global_and_local_features(self.clip.visual, pixels)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Return the global feature, (images, dimensions)."""
        return features[:, 0]

    def get_classifier(self) -> None:
        """Return None: the class weights come from the text encoder."""


class ClipBackbone(Backbone):
    """A backbone with CLIP's global features as embeddings and its local features as tokens.

    Create one with :func:`load_clip`, and pass it to :func:`~oodlib.extract`. All features are
    L2-normalised. Local features are stored in float16.

    Args:
        clip: The open_clip model.
        tokenizer: Its tokenizer.
        name: Its name, as passed to :func:`load_clip`.
        device: The device to run on.
        precision: ``"float32"`` or ``"bfloat16"``, for the image encoder.

    Attributes:
        clip: The open_clip model.
        tokenizer: Its tokenizer.
    """

    def __init__(
        self, clip: Any, tokenizer: Any, name: str, device: torch.device, precision: str
    ) -> None:
        super().__init__(ImageTower(clip), device, f"{name} {precision}", precision)
        self.clip, self.tokenizer = clip, tokenizer
        self.origin = {"loader": "clip", "name": name, "precision": precision}

    def _cast_weights(self) -> None:
        if self.precision == "bfloat16":
            open_clip.convert_weights_to_lp(self.model.clip.visual, torch.bfloat16)

    @property
    def logit_scale(self) -> float:
        """The factor from cosine similarities to logits, which is 100 for OpenAI's weights."""
        return float(self.clip.logit_scale.exp())

    def forward(
        self, inputs: Tensor, tokens: bool = False, layers: LayerRequest | None = None
    ) -> dict[str, Tensor]:
        """Run the image encoder on one batch.

        Args:
            inputs: Normalised images, (images, 3, height, width).
            tokens: Also return the local features.
            layers: Maps a summary name to the layers to summarise.

        Returns:
            ``embeddings`` (images, dimensions) and, if requested, float16 ``tokens``
            (images, patches, dimensions) and ``SUMMARY/LAYER``.
        """
        outputs = super().forward(inputs, tokens, layers)
        return outputs | {"tokens": outputs["tokens"].half()} if tokens else outputs


def load_clip(
    name: str = "ViT-B-16-quickgelu", device: Device = "auto", precision: str = "float32"
) -> ClipBackbone:
    """Load a pretrained CLIP model from open_clip.

    Args:
        name: An architecture, for OpenAI's weights; or ``ARCHITECTURE/TAG`` for others.
        device: ``"auto"`` selects CUDA, then MPS, then the CPU.
        precision: ``"bfloat16"`` halves the image encoder's run time on hardware that supports it.

    Returns:
        The backbone, to pass to :func:`~oodlib.extract`.

    Raises:
        ValueError: ``name`` is unknown, omits a required ``-quickgelu``, or differs from OpenAI's
            vision transformer architecture in more than its sizes.
    """
    device, precision = resolve_device(device), check_precision(precision)
    architecture, _, tag = name.partition("/")
    tag = tag or "openai"
    if not (weights := open_clip.get_pretrained_cfg(architecture, tag)):
        raise ValueError(f"open_clip has no model {name!r}; see open_clip.list_pretrained()")
    if weights.get("quick_gelu") and not architecture.endswith("-quickgelu"):
        raise ValueError(f"name={name!r} requires QuickGELU; use {architecture}-quickgelu")
    if not _is_standard_architecture(open_clip.get_model_config(architecture)):
        raise ValueError(f"name must be a plain vision transformer such as ViT-B-16, got {name!r}")
    clip = open_clip.create_model(architecture, pretrained=tag)
    return ClipBackbone(clip, open_clip.get_tokenizer(architecture), name, device, precision)


def _is_standard_architecture(config: dict[str, Any]) -> bool:
    """Return whether only the sizes differ from OpenAI's architecture, which this code assumes."""
    size_keys = {"image_size", "patch_size", "layers", "width", "head_width", "heads", "mlp_ratio"}
    extra = {*config, *config["vision_cfg"], *config["text_cfg"]} - size_keys
    extra -= {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "context_length", "vocab_size"}
    return not extra and isinstance(config["vision_cfg"]["layers"], int)
