"""A frozen network with its preprocessing, exposing embeddings and intermediate layers."""

import copy
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from oodlib._core.devices import (
    Device,
    check_precision,
    resolve_device,
    use_float32_kernels,
    use_precision,
)
from oodlib._core.hashing import hash_object
from oodlib._core.validation import check_choice, check_type
from oodlib.data.images import ImageLike, Images
from oodlib.data.pixels import convert_to_rgb
from oodlib.features.preprocessing import (
    MAX_ASPECT_RATIO,
    check_preprocessing,
    clamp_aspect_ratio,
    create_resize,
    find_preprocessing,
    get_default_preprocessing,
)
from oodlib.features.summaries import SUMMARIES

LayerRequest = Mapping[str, Sequence[str]]
Transform = Callable[[Image.Image], Tensor]


class _StopForward(Exception):
    """Raised by a hook to end the forward pass. Its argument is the layer's output."""


class Backbone:
    """A frozen network and its preprocessing. Create one with :func:`load_backbone`.

    Attributes:
        model: The module, in evaluation mode and without gradients.
        name: The model's name, or None for a custom module.
        device: The device that the module is on.
        preprocessing: Input size, crop, interpolation, mean and standard deviation.
        declares_preprocessing: False for a module without preprocessing settings, which needs
            ``with_preprocessing`` or a ``transform`` to read images.
        transform: Replaces ``preprocessing``, if set.
        precision: The precision of matrix products, ``"float32"`` or ``"bfloat16"``.
        origin: The loader and its arguments, or None for a custom module.
    """

    origin: dict[str, Any] | None = None
    transform: Transform | None = None

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        name: str | None = None,
        precision: str = "float32",
    ) -> None:
        self.name, self.device, self.precision = name, device, check_precision(precision)
        loaded_checksum = hash_weights(model)
        self.model: Any = model.eval().requires_grad_(False).float().to(device)
        self._is_timm = hasattr(model, "forward_features") and hasattr(model, "forward_head")
        if self._is_timm:  # other code may call .view, which needs contiguous tensors
            self.model.to(memory_format=torch.channels_last)
        self._cast_weights()
        self._checksums = {self._hash_state(): loaded_checksum}
        declared = find_preprocessing(model)
        self.declares_preprocessing = declared is not None
        self.preprocessing = declared or get_default_preprocessing()

    def _cast_weights(self) -> None:
        """Convert the weights that autocast would otherwise convert for every batch."""

    def _hash_state(self) -> str | None:
        """Return a fast digest of the state dict, to detect modified weights."""
        return hash_object(dict(self.model.state_dict()))

    @property
    def checksum(self) -> str:
        """The SHA-256 digest of the weights; while unmodified, of their values before casting."""
        if (state := self._hash_state()) not in self._checksums:
            self._checksums[state] = hash_weights(self.model)
        return self._checksums[state]

    def with_preprocessing(self, preprocessing: Mapping[str, Any]) -> Self:
        """Return a backbone that shares this network and has other preprocessing settings.

        Args:
            preprocessing: Any of timm's ``input_size``, ``mean``, ``std``, ``interpolation``,
                ``crop_pct`` and ``crop_mode``. Omitted settings keep their values, which are
                ImageNet's for a module that declares none.

        Returns:
            A shallow copy without a ``transform``.

        Raises:
            ValueError: A setting is invalid, or an image would be resized to over 4,096 pixels.
        """
        backbone = copy.copy(self)
        backbone.preprocessing = self.preprocessing | dict(preprocessing)
        backbone.declares_preprocessing, backbone.transform = True, None
        check_preprocessing(backbone.preprocessing)
        return backbone

    def with_transform(self, transform: Transform | None) -> Self:
        """Return a backbone that shares this network and preprocesses with ``transform``.

        Args:
            transform: Maps an RGB PIL image to the model's float input.

        Returns:
            A shallow copy, or this backbone if ``transform`` is None.

        Raises:
            ValueError: ``transform`` is not callable.
        """
        if transform is None:
            return self
        if not callable(transform):
            raise ValueError(f"transform must be callable, got {transform!r}")
        backbone = copy.copy(self)
        backbone.transform = transform
        return backbone

    @property
    def resize(self) -> Callable[[Any], Tensor]:
        """The resize and crop of ``preprocessing``, for an image or a uint8 batch."""
        return create_resize(json.dumps(self.preprocessing))

    def _get_statistic(self, name: str) -> Tensor:
        """Return the preprocessing's ``mean`` or ``std``, of shape (channels, 1, 1)."""
        return torch.tensor(self.preprocessing[name], device=self.device).view(-1, 1, 1)

    @property
    def stages(self) -> list[str]:
        """The name of the last layer of each stage (each block, in a transformer), from timm."""
        # Some models list names that are not modules, or ModuleLists, which are never called.
        callable_names = {
            name
            for name, module in self.model.named_modules()
            if name and not isinstance(module, nn.ModuleList)
        }
        names = (stage["module"] for stage in getattr(self.model, "feature_info", []))
        return [name for name in names if name in callable_names]

    @property
    def blocks(self) -> list[str]:
        """The names of the blocks of all ``nn.Sequential`` stages, or else the stages."""
        blocks = [
            f"{stage}.{name}"
            for stage in self.stages
            if isinstance(module := self.model.get_submodule(stage), nn.Sequential)
            for name, _ in module.named_children()
        ]
        return blocks or self.stages

    def branch(self, stage: str) -> list[str]:
        """Return the leaf layers after the previous stage that have this stage's output shape."""
        check_choice("stage", stage, self.stages)
        calls: list[tuple[str, Any, Any]] = []

        def record_call(name: str, module: nn.Module, args: Any, output: Any) -> None:
            calls.append((name, module, getattr(output, "shape", None)))

        with ExitStack() as hooks, torch.no_grad():
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
            self.model(self.normalise_batch(torch.zeros(1, *self.preprocessing["input_size"])))
        order = [name for name, _, _ in calls]
        end = order.index(stage)
        start = max((i + 1 for i in range(end) if order[i] in self.stages), default=0)
        return [
            name
            for name, module, shape in calls[start : end + 1]
            if shape == calls[end][2]
            and not ([*module.children()] or isinstance(module, nn.Identity | nn.Dropout))
        ]

    def compute_layer_output(self, layer: str, inputs: Tensor) -> Tensor:
        """Return a layer's output, (images, channels, ...positions), skipping later layers."""

        def stop_forward(module: Any, args: Any, output: Tensor) -> None:
            raise _StopForward(output)

        try:
            with self._get_layer(layer).register_forward_hook(stop_forward), self._use_precision():
                self.model(inputs)
        except _StopForward as stop_signal:
            return self._to_channels_first(stop_signal.args[0])
        raise ValueError(f"the model never calls the layer {layer!r}")

    @contextmanager
    def _use_precision(self) -> Iterator[None]:
        """Run the enclosed operations in the backbone's precision."""
        with use_float32_kernels(), use_precision(self.precision, self.device):
            yield

    def get_pixel_scale(self, inputs: Tensor) -> Tensor | float:
        """Return each channel's normalised width of the pixel range, or 1 for non-image inputs."""
        if inputs.ndim != 4:
            return 1.0
        if self.transform is not None:
            size = inputs.shape[3], inputs.shape[2]
            white, black = (self.prepare(Image.new("RGB", size, c)) for c in ("white", "black"))
            return (white - black).amax(dim=(1, 2), keepdim=True).to(self.device)
        std = self._get_statistic("std")
        return 1 / std if inputs.shape[1] == len(std) else 1.0

    def prepare(self, picture: ImageLike) -> Tensor:
        """Resize and crop one image, or apply ``transform`` if it is set.

        Args:
            picture: A PIL image, or a uint8 array or tensor. A float tensor is treated as already
                preprocessed.

        Returns:
            A (channels, height, width) uint8 tensor, or a float tensor that is already normalised.

        Raises:
            ValueError: There is no preprocessing, or ``transform`` cannot be applied.
        """
        if not isinstance(picture, Image.Image):
            pixels = torch.as_tensor(picture)
            if pixels.is_floating_point():
                if self.transform is not None:
                    raise ValueError(f"transform requires images, got a {pixels.dtype} tensor")
                return pixels.float()
            if isinstance(picture, Tensor) and pixels.ndim == 3 and len(pixels) <= 4:
                pixels = pixels.permute(1, 2, 0)
            pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
            picture = convert_to_rgb(Image.fromarray(pixels.numpy()))
        if self.transform is not None:
            return _apply_transform(self.transform, picture)
        if not self.declares_preprocessing:
            raise ValueError(
                f"this {type(self.model).__name__} declares no preprocessing; pass transform=, "
                "the function from a PIL image to the tensor that it was trained on"
            )
        picture = clamp_aspect_ratio(picture, self.preprocessing["crop_mode"])
        pixels = self.resize(picture)
        return rgb_to_grayscale(pixels) if self.preprocessing["input_size"][0] == 1 else pixels

    def normalise_batch(self, batch: Tensor) -> Tensor:
        """Move prepared images to the device, and normalise them if they are uint8."""
        batch = batch.to(self.device)
        if self._is_timm and batch.ndim == 4:
            batch = batch.contiguous(memory_format=torch.channels_last)
        if batch.is_floating_point():
            return batch
        return (batch / 255 - self._get_statistic("mean")) / self._get_statistic("std")

    def prepare_batch(self, images: Images) -> Tensor:
        """Read, prepare and normalise ``images`` as one batch on the device."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            prepared = pool.map(lambda name: self.prepare(images.read(name)), images.ids)
            return self.normalise_batch(torch.stack(list(prepared)))

    def forward(
        self, inputs: Tensor, tokens: bool = False, layers: LayerRequest | None = None
    ) -> dict[str, Tensor]:
        """Run the network on one batch.

        Args:
            inputs: Normalised inputs, usually (images, channels, height, width).
            tokens: Also return the last layer's patch tokens.
            layers: Maps a summary name to the layers to summarise.

        Returns:
            ``embeddings`` (images, dimensions); ``logits`` (images, classes) if the model has a
            head; and, if requested, ``tokens`` (images, patches, dimensions) and ``SUMMARY/LAYER``.

        Raises:
            ValueError: The model has no patch tokens, or no such layer.
        """
        outputs: dict[str, Tensor] = {}

        def store_summary(summary: str, layer: str, module: Any, args: Any, output: Tensor) -> None:
            with use_precision("float32", self.device):
                outputs[f"{summary}/{layer}"] = SUMMARIES[summary](self._to_channels_first(output))

        with ExitStack() as hooks, use_float32_kernels():
            for summary, names in (layers or {}).items():
                for name in names:
                    hook = partial(store_summary, summary, name)
                    hooks.enter_context(self._get_layer(name).register_forward_hook(hook))
            if not self._is_timm:
                if tokens:
                    raise ValueError("tokens=True requires a timm model; use layers=[...] instead")
                return self._forward_plain(inputs)[0] | outputs
            # The head stays in float32: rounded logits would tie many scores.
            with self._use_precision():
                raw = self.model.forward_features(inputs)
            hidden: Any = raw.float() if isinstance(raw, Tensor) else [part.float() for part in raw]
            outputs["embeddings"] = self.model.forward_head(hidden, pre_logits=True).flatten(1)
            if self.model.num_classes:
                outputs["logits"] = self.model.forward_head(hidden)
            if tokens:
                outputs["tokens"] = self._to_channels_first(hidden).flatten(2).mT
                if hidden.ndim == 3 and outputs["tokens"].shape[1] == 1:
                    raise ValueError("tokens=True, but the model returns only its class token")
        return outputs

    def find_last_layer(self, inputs: Tensor) -> nn.Module | None:
        """Return the candidate for the layer that maps embeddings to logits."""
        return self.model.get_classifier() if self._is_timm else self._forward_plain(inputs)[1]

    def _forward_plain(self, inputs: Tensor) -> tuple[dict[str, Tensor], nn.Module | None]:
        """Run a non-timm module. Embeddings are the final ``nn.Linear``'s input, or the output."""
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []

        def record_call(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            calls[:] = [(module, args[0], output.clone())]

        with ExitStack() as hooks, self._use_precision():
            for module in self.model.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_hook(record_call))
            output = self.model(inputs)
        if not isinstance(output, Tensor):
            raise ValueError(f"the model must return one tensor, got {type(output).__name__}")
        output = output[:, None] if output.ndim == 1 else output
        for module, embeddings, logits in calls:
            if logits.ndim == 2 and logits.shape == output.shape:
                candidates = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
                if any(torch.allclose(output, candidate) for candidate in candidates):
                    if self.precision != "float32":
                        embeddings = embeddings.float()
                        logits = module(embeddings)
                    return {"embeddings": embeddings, "logits": logits}, module
        return {"embeddings": output.flatten(1).float()}, None

    def _get_layer(self, name: str) -> nn.Module:
        """Return the submodule ``name``, or raise ``ValueError``."""
        try:
            return self.model.get_submodule(name)
        except AttributeError:
            names = self.stages or [child for child, _ in self.model.named_children()]
            raise ValueError(f"the model has no layer {name!r}; choose from {names}") from None

    def _to_channels_first(self, output: Tensor) -> Tensor:
        """Return a layer's output as (images, channels, ...positions), without prefix tokens."""
        if not isinstance(output, Tensor):
            raise ValueError(f"tokens and layers require one tensor, got {type(output).__name__}")
        output = output.float() if output.dtype == torch.bfloat16 else output
        if output.ndim == 2:
            return output[:, :, None]
        if output.ndim == 3:
            # Without num_prefix_tokens, assume that a timm model's patches form a square grid.
            excess = output.shape[1] - math.isqrt(output.shape[1]) ** 2 if self._is_timm else 0
            return output[:, getattr(self.model, "num_prefix_tokens", excess) :].mT
        first, second, third = output.shape[1:4]
        is_nhwc = getattr(self.model, "output_fmt", None) == "NHWC"
        # timm's maps are square, so the unequal axis is the channel axis; else use output_fmt.
        has_unequal_axis = (first == second) != (second == third)
        channels_last = first == second if self._is_timm and has_unequal_axis else is_nhwc
        return output.permute(0, 3, 1, 2) if channels_last else output


def load_backbone(
    model: str | nn.Module | Backbone, device: Device = "auto", precision: str = "float32"
) -> Backbone:
    """Load a pretrained timm model, or freeze a copy of a module.

    Args:
        model: A timm model name or an ``nn.Module``. A backbone is returned unchanged.
        device: ``"auto"`` selects CUDA, then MPS, then the CPU.
        precision: ``"float32"`` or ``"bfloat16"``; see :func:`extract`.

    Returns:
        The backbone, to pass to :func:`extract`.

    Raises:
        ValueError: timm cannot load ``model``, ``device`` is unavailable, or ``precision`` is
            unknown.
    """
    if isinstance(model, Backbone):
        return model
    if isinstance(model, nn.Module):
        return Backbone(copy.deepcopy(model), resolve_device(device), precision=precision)
    check_type("model", model, str, "; pass a timm model name or an nn.Module")
    device, precision = resolve_device(device), check_precision(precision)
    backbone = Backbone(create_pretrained(model), device, model, precision)
    backbone.origin = {"loader": "timm", "name": model, "precision": precision}
    return backbone


def create_pretrained(name: str, **options: Any) -> Any:
    """Return the timm model ``name`` with its pretrained weights."""
    try:
        return timm.create_model(name, pretrained=True, **options)
    except RuntimeError as error:
        raise ValueError(
            f"timm cannot load model {name!r}: {error} See timm.list_models(pretrained=True)."
        ) from error


def hash_weights(model: nn.Module) -> str:
    """Return the SHA-256 digest of a module's state dict."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _apply_transform(transform: Transform, image: Image.Image) -> Tensor:
    """Return ``transform(image)`` in float32, validating its input and output."""
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"transform requires images with an aspect ratio of up to {MAX_ASPECT_RATIO}, "
            f"got the size {image.size}"
        )
    inputs = transform(image)
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        received = getattr(inputs, "dtype", type(inputs).__name__)
        raise ValueError(f"transform must return a float tensor, got {received}")
    return inputs.float()
