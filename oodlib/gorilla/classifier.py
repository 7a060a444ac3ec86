"""Classifiers trained on artefact-free images, optionally with auxiliary outliers."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib import parallel, training
from oodlib._core.devices import Device, check_precision, resolve_device, use_precision
from oodlib._core.validation import check_choice, check_fields, check_range
from oodlib.features.backbone import create_pretrained
from oodlib.gorilla.augment import WARPS, apply_colour_jitter, apply_warp

MODELS = {
    "resnet18": "resnet18.tv_in1k",
    "vgg16": "vgg16.tv_in1k",
    "vit_b_32": "vit_base_patch32_clip_quickgelu_224.openai",
}
OPTIMISERS = ("sgd", "adamw")
_OUTLIER_FRACTION, _EXPOSURE_WEIGHT = 0.25, 0.5


@dataclass(frozen=True)
class Recipe:
    """An architecture and its training hyperparameters. The defaults are the paper's.

    Attributes:
        model: A key of ``MODELS``, or a timm model name.
        pretrained: Whether to fine-tune pretrained weights instead of training from scratch.
        epochs: The number of epochs.
        optimiser: ``sgd`` or ``adamw``.
        rate: The initial learning rate. It is divided by 5 after each quarter of the steps.
        batch_size: The number of ID images in a batch.
        moves: The geometric augmentation: ``free`` (the paper's for skin images) or ``slight``
            (for MVTec AD).
        jitter: The strength of colour jitter, from 0 to 1.
        precision: ``float32`` or ``bfloat16``.

    Raises:
        ValueError: A field has the wrong type, or a value outside its range or choices.
    """

    model: str = "resnet18"
    pretrained: bool = False
    epochs: int = 600
    optimiser: str = "sgd"
    rate: float = 0.001
    batch_size: int = 32
    moves: str = "free"
    jitter: float = 0.0
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_fields(self, positive={"epochs", "batch_size"})
        check_precision(self.precision)
        check_choice("optimiser", self.optimiser, OPTIMISERS)
        check_choice("moves", self.moves, WARPS)
        if not timm.is_model(MODELS.get(self.model, self.model)):
            raise ValueError(f"model must be in {list(MODELS)} or a timm name, got {self.model!r}")
        check_range("jitter", self.jitter, 0, 1)


class Objective(nn.Module):
    """The training loss of a batch. Images from index ``len(labels)`` on are outliers."""

    def __init__(self, net: Any, recipe: Recipe, variant: str) -> None:
        super().__init__()
        self.net, self.recipe, self.variant = net, recipe, variant

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        images = apply_warp(pixels.permute(0, 3, 1, 2) / 255, WARPS[self.recipe.moves])
        images = apply_colour_jitter(images, self.recipe.jitter)
        mean, std = (images.new_tensor(self.net.pretrained_cfg[k]) for k in ("mean", "std"))
        inputs = (parallel.own(images) - mean[:, None, None]) / std[:, None, None]
        with use_precision(self.recipe.precision, pixels.device):
            logits = self.net(inputs.contiguous(memory_format=torch.channels_last)).float()
        logits = parallel.joined(logits)

        id_logits, outlier_logits = logits[: len(labels)], logits[len(labels) :]
        if self.variant == "reject-class":
            outlier_labels = labels.new_full([len(outlier_logits)], logits.shape[1] - 1)
            return functional.cross_entropy(logits, torch.cat([labels, outlier_labels]))
        loss = functional.cross_entropy(id_logits, labels)
        if self.variant == "outlier-exposure":  # cross-entropy to the uniform distribution
            return loss - _EXPOSURE_WEIGHT * outlier_logits.log_softmax(dim=1).mean()
        return loss


def train_classifier(
    pixels: np.ndarray,
    labels: np.ndarray,
    recipe: Recipe = Recipe(),
    seed: int = 0,
    device: Device = "auto",
    variant: str = "plain",
    outliers: np.ndarray | None = None,
) -> tuple[nn.Module, training.History]:
    """Train a timm classifier on images in memory.

    Each image is sampled with a weight of one minus its class's frequency.

    Args:
        pixels: (images, size, size, 3) uint8.
        labels: (images,) class indices.
        recipe: The architecture and hyperparameters.
        seed: For initialisation, sampling and augmentation.
        device: The device to train on.
        variant: ``plain``, ``outlier-exposure`` or ``reject-class``.
        outliers: (outliers, size, size, 3) uint8, for the variants other than ``plain``.

    Returns:
        The model, ready for :func:`oodlib.extract`, and its training history.

    Raises:
        ValueError: ``variant`` is unknown or does not match ``outliers``; or ``labels`` has the
            wrong length, a negative value or fewer than two classes.
    """
    check_choice("variant", variant, ("plain", "outlier-exposure", "reject-class"))
    if (variant == "plain") != (outliers is None):
        expected, actual = ("an array", None) if outliers is None else (None, "an array")
        raise ValueError(f"outliers must be {expected} for variant={variant!r}, got {actual}")
    targets = torch.tensor(labels).long()
    if len(targets) != len(pixels) or targets.min() < 0 or len(targets.unique()) < 2:
        raise ValueError(
            f"labels must be {len(pixels)} non-negative indices of at least two classes, "
            f"got {len(targets)} with values {targets.unique().tolist()}"
        )
    weights = 1 - (targets.bincount() / len(targets))[targets]
    with training.seeded(seed):
        net = _create_network(recipe, pixels, int(targets.max()) + 1 + (variant == "reject-class"))
    net.to(resolve_device(device), memory_format=torch.channels_last)

    def load_batch(rows: np.ndarray, epoch: int) -> tuple[Tensor, Tensor]:
        # Every process loads the global batch: the objective shards it after augmentation.
        indices = torch.multinomial(weights, parallel.total(len(rows)), replacement=True)
        batch = [pixels[indices.numpy()]]
        if outliers is not None:
            outlier_count = max(1, int(_OUTLIER_FRACTION * len(indices)))
            batch.append(outliers[torch.randint(len(outliers), [outlier_count]).numpy()])
        return torch.from_numpy(np.concatenate(batch)), targets[indices]

    digests = [hash_array(array) for array in (pixels, labels, outliers) if array is not None]
    history = training.train(
        Objective(net, recipe, variant),
        torch.optim.AdamW(net.parameters(), fused=True)
        if recipe.optimiser == "adamw"
        else torch.optim.SGD(net.parameters(), momentum=0.9, weight_decay=1e-10),
        load_batch,
        examples=len(pixels),
        batch_size=recipe.batch_size,
        rates=[recipe.rate] * recipe.epochs,
        shape=lambda progress: 0.2 ** int(4 * progress),
        seed=seed,
        recipe=["gorilla", asdict(recipe), variant, digests],
        title=variant,
    )
    return net, history


def hash_array(array: np.ndarray) -> str:
    """Return the SHA-256 digest of an array's bytes."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def _create_network(recipe: Recipe, pixels: np.ndarray, class_count: int) -> Any:
    name, size = MODELS.get(recipe.model, recipe.model), pixels.shape[1]
    options: dict[str, Any] = {"num_classes": class_count}
    if "vit" in name.split("_"):
        options["img_size"] = size
    if name == MODELS["vit_b_32"]:  # share open_clip's weights file, to avoid a second download
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": "open_clip_model.safetensors"}
    config: dict[str, Any] = {"input_size": (3, size, size), "crop_mode": "squash"}
    if recipe.pretrained:
        net = create_pretrained(name, **options)
    else:
        net = timm.create_model(name, **options)
        for module in net.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()  # timm zero-initialises each block's last BatchNorm
        sample = pixels[:: max(1, len(pixels) // 1000)].reshape(-1, 3) / 255
        config |= {"mean": sample.mean(axis=0).tolist(), "std": sample.std(axis=0).tolist()}
    net.pretrained_cfg = net.pretrained_cfg | config | {"crop_pct": 1.0}
    return net
