"""VOS in a classifier: a wide ResNet on 32 x 32 images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib import parallel, training
from oodlib._core.devices import Device, check_precision, use_precision
from oodlib._core.validation import check_fields, check_range
from oodlib.data import Images
from oodlib.features.thumbnails import load_thumbnails
from oodlib.vos.regularisers import BatchFeatures, Settings
from oodlib.vos.variants import (
    VARIANTS,
    Branch,
    Head,
    choose_variants,
    resolve_float64_device,
    train_variants,
)

CLASSIFIER_VARIANTS = tuple(name for name in VARIANTS if not name.startswith("negatives"))
_IMAGE_SIZE, _PADDING, _INFERENCE_BATCH_SIZE = 32, 4, 256
_MEAN, _STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)


@dataclass(frozen=True)
class ClassifierRecipe:
    """The architecture and training hyperparameters of a classifier. The defaults are the paper's.

    Attributes:
        depth: The number of layers, of the form ``6 * n + 4`` and at least 10.
        width: The widening factor.
        dropout: The dropout probability in each residual block, below 1.
        epochs: The number of training epochs.
        start: The number of epochs before the VOS loss starts, below ``epochs``.
        batch_size: The number of images in a step.
        rate: The initial learning rate, which follows a cosine decay.
        precision: ``"float32"`` or ``"bfloat16"``.

    Raises:
        ValueError: A field has the wrong type or is out of range.
    """

    depth: int = 40
    width: int = 2
    dropout: float = 0.3
    epochs: int = 100
    start: int = 40
    batch_size: int = 128
    rate: float = 0.1
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_fields(self, positive={"width", "epochs", "batch_size"})
        check_precision(self.precision)
        check_range(f"start (epochs={self.epochs})", self.start, 0, self.epochs - 1)
        if self.depth < 10 or self.depth % 6 != 4:
            raise ValueError(f"depth must be 6 * n + 4 and at least 10, got {self.depth}")
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {self.dropout}")


class _ResidualBlock(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, in_dim: int, out_dim: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_dim), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            nn.Conv2d(in_dim, out_dim, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_dim),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Conv2d(out_dim, out_dim, 3, 1, 1, bias=False),
        )
        is_wider = in_dim != out_dim
        self.shortcut = nn.Conv2d(in_dim, out_dim, 1, stride, bias=False) if is_wider else None

    def forward(self, maps: Tensor) -> Tensor:
        activated = self.activate(maps)
        shortcut: Tensor = maps if self.shortcut is None else self.shortcut(activated)
        return shortcut.add(self.residual(activated))


class WideResNet(nn.Module):
    """The wide residual network of Zagoruyko and Komodakis (2016).

    Calling it maps (images, 32, 32, 3) uint8 pixels to (images, dim) penultimate features.

    Args:
        classes: The class names.
        recipe: Supplies ``depth``, ``width``, ``dropout`` and ``precision``.
    """

    def __init__(self, classes: Sequence[str], recipe: ClassifierRecipe) -> None:
        super().__init__()
        self.precision, channels = recipe.precision, 16
        body = nn.Sequential(nn.Conv2d(3, channels, 3, 1, 1, bias=False))
        for stage in range(3):
            for block in range((recipe.depth - 4) // 6):
                in_dim, channels = channels, 16 * recipe.width * 2**stage
                stride = 2 if stage and not block else 1
                body.append(_ResidualBlock(in_dim, channels, stride, recipe.dropout))
        body.extend([nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        for module in body.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        self.head = Head(classes, body, nn.Linear(channels, len(classes)))

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the (images, dim) penultimate features."""
        mean, std = (torch.tensor(values, device=pixels.device) for values in (_MEAN, _STD))
        with use_precision(self.precision, pixels.device):
            features: Tensor = self.head.body(((pixels - mean) / std).permute(0, 3, 1, 2))
        return features.float()

    def loss(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, BatchFeatures]:
        """Compute the classification loss of a batch.

        Args:
            pixels: (images, 32, 32, 3) in uint8.
            labels: (images,) class indices.

        Returns:
            The mean cross-entropy, and the batch's features and labels.
        """
        features = self(pixels)
        loss = functional.cross_entropy(self.head.compute_logits(features), labels)
        return loss, BatchFeatures(features, labels)

    @torch.no_grad()
    def features(self, images: Images) -> Tensor:
        """Extract the penultimate features of a dataset, without gradients.

        Args:
            images: Centre-cropped and resized to 32 x 32 pixels here.

        Returns:
            (images, dim) features on the network's device.
        """
        device = next(self.parameters()).device
        batches = torch.tensor(load_thumbnails(images, _IMAGE_SIZE)).split(_INFERENCE_BATCH_SIZE)
        return torch.cat([self(batch.to(device)) for batch in batches])


def augment_images(pixels: Tensor) -> Tensor:
    """Apply a random crop with 4 pixels of zero padding, and a random horizontal flip."""
    padded = functional.pad(pixels, [0, 0, *[_PADDING] * 4])
    offsets = torch.randint(2 * _PADDING + 1, (2, len(pixels), 1))
    rows, columns = offsets + torch.arange(_IMAGE_SIZE)
    columns = columns.where(torch.rand(len(pixels), 1) < 0.5, columns.flip(1))
    return padded[torch.arange(len(pixels))[:, None, None], rows[:, :, None], columns[:, None]]


def train_classifiers(
    images: Images,
    variants: str = "plain,vos",
    recipe: ClassifierRecipe = ClassifierRecipe(),
    settings: Settings = Settings(draws=1),
    seed: int = 0,
    device: Device = "auto",
) -> Iterator[Branch]:
    """Train a :class:`WideResNet` from scratch, once for each variant.

    The variants share the first ``recipe.start`` epochs. All training is checkpointed.

    Args:
        images: The labelled training images.
        variants: ``"all"``, or a comma list of ``VARIANTS`` other than the ``negatives`` ones.
        recipe: The architecture and training hyperparameters.
        settings: The outlier synthesis hyperparameters.
        seed: For the initial weights, batch order, augmentation and outliers.
        device: The device to train on. It must support float64.

    Returns:
        A lazy iterator that trains and yields one :class:`Branch` for each variant.

    Raises:
        ValueError: A variant is unknown, ``images`` has no labels or fewer than two classes, or
            (during iteration) a class never fills its queue.
    """
    names = choose_variants(variants, CLASSIFIER_VARIANTS)
    if images.labels is None or len(images.classes) < 2:
        received = "no labels" if images.labels is None else list(images.classes)
        raise ValueError(f"images must have at least two classes (subdirectories), got {received}")
    pixels, labels = load_thumbnails(images, _IMAGE_SIZE), torch.as_tensor(images.labels).long()
    with training.seeded(seed):
        net = WideResNet(images.classes, recipe)
    net.to(resolve_float64_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    epoch_steps = training.steps_per_epoch(len(images), recipe.batch_size)
    progress = np.arange(recipe.epochs * epoch_steps) / (recipe.epochs * epoch_steps)
    learning_rates = 1e-6 + (recipe.rate - 1e-6) * (1 + np.cos(np.pi * progress)) / 2

    def load_batch(rows: np.ndarray, epoch: int) -> tuple[Tensor, Tensor]:
        global_rows = parallel.joined(torch.from_numpy(rows)).numpy()
        return parallel.own(augment_images(torch.from_numpy(pixels[global_rows]))), labels[rows]

    return train_variants(
        net,
        torch.optim.SGD(net.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True),
        load_batch,
        names,
        settings,
        schedule=learning_rates.round(12).tolist(),
        start=recipe.start * epoch_steps,
        seed=seed,
        recipe=[images.checksum(), labels.tolist(), recipe.dropout, recipe.precision],
        examples=len(images),
        batch_size=recipe.batch_size,
    )
