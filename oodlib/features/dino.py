"""DINO and DINOv2 as backbones, with the patch tokens that OCO's reference code uses."""

from typing import Any

import torch
from torch import Tensor, nn

from oodlib._core.devices import Device, check_precision, resolve_device
from oodlib.features.backbone import Backbone, LayerRequest, create_pretrained


class DinoBackbone(Backbone):
    """A vision transformer whose embedding is its class token. Create one with :func:`load_dino`.

    Patch tokens are stored in float16. As in OCO's reference code, they are taken before the final
    layer norm for DINO, and after it for DINOv2 and all other models.

    Args:
        model: A timm vision transformer without a head.
        name: Its timm model name.
        device: The device to run on.
        precision: ``"float32"`` or ``"bfloat16"``.
    """

    def __init__(self, model: Any, name: str, device: torch.device, precision: str) -> None:
        super().__init__(model, device, f"{name} for slots, {precision}", precision)
        self._before_norm = name.endswith(".dino") or model.pretrained_cfg.get("tag") == "dino"
        size = self.preprocessing["input_size"][1]
        self.origin = {"loader": "dino", "name": name, "precision": precision, "size": size}

    def _cast_weights(self) -> None:
        if self.precision == "bfloat16":
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()

    def forward(
        self, inputs: Tensor, tokens: bool = False, layers: LayerRequest | None = None
    ) -> dict[str, Tensor]:
        """Run the network on one batch.

        Args:
            inputs: Normalised images, (images, 3, height, width).
            tokens: Also return the patch tokens.
            layers: Maps a summary name to the layers to summarise.

        Returns:
            ``embeddings`` (images, dimensions) and, if requested, float16 ``tokens``
            (images, patches, dimensions) and ``SUMMARY/LAYER``.
        """
        before_norm: list[Tensor] = []
        hook = self.model.norm.register_forward_pre_hook(lambda _, args: before_norm.extend(args))
        with hook:
            outputs = super().forward(inputs, tokens, layers)
        if tokens and self._before_norm:
            outputs["tokens"] = before_norm[0][:, self.model.num_prefix_tokens :]
        return outputs | {"tokens": outputs["tokens"].half()} if tokens else outputs


def load_dino(
    name: str = "vit_base_patch14_dinov2.lvd142m",
    device: Device = "auto",
    precision: str = "float32",
    size: int = 224,
) -> DinoBackbone:
    """Load a pretrained timm vision transformer that takes the largest central square crop.

    Args:
        name: A timm model name that starts with ``vit_``.
        device: ``"auto"`` selects CUDA, then MPS, then the CPU.
        precision: ``"bfloat16"`` halves the run time on hardware that supports it.
        size: The input height and width, in pixels.

    Returns:
        The backbone, to pass to :func:`~oodlib.extract`.

    Raises:
        ValueError: ``name`` is not a vision transformer that timm can load, or ``size`` is not a
            positive multiple of its patch size.
    """
    device, precision = resolve_device(device), check_precision(precision)
    if not name.startswith("vit_"):
        raise ValueError(f"name must be one of timm's vision transformers (vit_*), got {name!r}")
    model = create_pretrained(name, img_size=size, num_classes=0)
    patch_size = model.patch_embed.patch_size[0]
    if size < 1 or size % patch_size:
        raise ValueError(f"size must be a positive multiple of {patch_size} for {name}, got {size}")
    model.pretrained_cfg |= {"crop_pct": 1.0, "interpolation": "bilinear"}
    return DinoBackbone(model, name, device, precision)
