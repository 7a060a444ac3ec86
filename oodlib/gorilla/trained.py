"""Detectors that train a separate network: the paper's ad hoc and external families."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib import detectors, training
from oodlib._core.devices import Device, resolve_device
from oodlib.features.backbone import load_backbone
from oodlib.features.container import Features
from oodlib.features.extraction import extract
from oodlib.gorilla.classifier import Recipe, hash_array, train_classifier
from oodlib.gorilla.mechanism import compute_principal_axes
from oodlib.gorilla.studies import Study

# Maps the classifier's features, whose ``source`` holds the images, to scores (higher is more ID).
Scorer = Callable[[Features], np.ndarray]

_COUPLING_COUNT, _SVDD_SIZE, _LEARNING_RATE = 10, 32, 1e-4


def with_outliers(
    variant: str, study: Study, outliers: np.ndarray, recipe: Recipe, seed: int, device: Device
) -> Scorer:
    """Train a second classifier with auxiliary outliers, and use it as a detector.

    Args:
        variant: ``outlier-exposure``, which scores by MSP, or ``reject-class``, which scores by
            the negative logit of an extra class.
        study: Provides the training images.
        outliers: (outliers, size, size, 3) uint8, at the image size of ``study``.
        recipe: The architecture and hyperparameters.
        seed: For training.
        device: The device to train and score on.

    Returns:
        A function from extracted features to (images,) scores, which are higher for ID images.

    Raises:
        ValueError: ``variant`` is neither of the two.
    """
    assert study.train.labels is not None
    net, _ = train_classifier(
        study.pixels, study.train.labels, recipe, seed, device, variant, outliers
    )
    backbone = load_backbone(net, device)

    def score(features: Features) -> np.ndarray:
        assert features.source is not None
        outputs: Any = extract(backbone, features.source.images)
        if variant == "reject-class":
            return -outputs.logits[:, -1]
        return detectors.create("msp").score(outputs)

    return score


class RealNvpFlow(nn.Module):
    """RealNVP's affine coupling layers, initialised to the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.couplings = nn.ModuleList()
        for _ in range(_COUPLING_COUNT):
            output = nn.Linear(width, 2 * width)
            for weight in output.parameters():
                nn.init.zeros_(weight)
            self.couplings.append(nn.Sequential(nn.Linear(width, width), nn.LeakyReLU(), output))

    def transform(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent vectors and the log-determinant of the Jacobian."""
        mask = torch.arange(rows.shape[1], device=rows.device) < rows.shape[1] // 2
        log_det = rows.new_zeros(len(rows))
        for coupling in self.couplings:
            scale, shift = (coupling(rows * ~mask) * mask.repeat(2)).chunk(2, dim=1)
            rows = rows * scale.tanh().exp() + shift
            log_det, mask = log_det + scale.tanh().sum(dim=1), ~mask
        return rows, log_det

    def forward(self, rows: Tensor) -> Tensor:
        """Return the mean negative log-likelihood."""
        return -self.compute_log_density(rows).mean()

    def compute_log_density(self, rows: Tensor) -> Tensor:
        """Return each row's log-density, up to an additive constant."""
        latent, log_det = self.transform(rows)
        return log_det - latent.square().sum(dim=1) / 2


def realnvp(train: Features, layer: str, epochs: int, seed: int) -> Scorer:
    """Fit one RealNVP flow for each class to a layer's whitened channel means.

    Args:
        train: Labelled training features, with the channel means of ``layer``.
        layer: The layer's name.
        epochs: The number of epochs for each flow.
        seed: For initialisation and shuffling.

    Returns:
        A function from features to (images,) scores: the maximum log-density over the classes.
    """
    means, labels = np.asarray(train.layers["mean"][layer], float), np.asarray(train.labels)
    variances, axes = compute_principal_axes(means)
    whitener = axes / np.sqrt(variances)
    centres = {label: means[labels == label].mean(axis=0) for label in np.unique(labels)}

    def whiten_means(values: np.ndarray, label: int) -> Tensor:
        return torch.tensor((values - centres[label]) @ whitener).float()

    with training.seeded(seed):
        flows = {label: RealNvpFlow(len(variances)) for label in centres}
    for label, flow in flows.items():
        _train_model(flow, whiten_means(means[labels == label], label), epochs, seed, "realnvp")

    @torch.no_grad()
    def score(features: Features) -> np.ndarray:
        values = features.layers["mean"][layer]
        densities = [
            f.compute_log_density(whiten_means(values, c)).numpy() for c, f in flows.items()
        ]
        return np.max(densities, axis=0)

    return score


class SvddEncoder(nn.Module):
    """Deep SVDD's encoder. It has no biases, which would allow hypersphere collapse."""

    centre: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for in_channels, out_channels in ((3, 32), (32, 64), (64, 128)):
            self.body.append(nn.Conv2d(in_channels, out_channels, 5, padding=2, bias=False))
            self.body.extend(
                [nn.BatchNorm2d(out_channels, affine=False), nn.LeakyReLU(), nn.MaxPool2d(2)]
            )
        self.body.extend([nn.Flatten(), nn.Linear(128 * (_SVDD_SIZE // 8) ** 2, 32, bias=False)])
        self.register_buffer("centre", torch.zeros(32))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the mean squared distance from the centre."""
        return (self.body(inputs) - self.centre).square().sum(dim=1).mean()

    @torch.no_grad()
    def embed_images(self, inputs: Tensor) -> Tensor:
        """Return the embeddings of all inputs, computed in batches."""
        return torch.cat([self.body(batch.to(self.centre)) for batch in inputs.split(256)])


def deep_svdd(pixels: np.ndarray, epochs: int, seed: int, device: Device) -> Scorer:
    """Train Deep SVDD, a one-class network, on images downsampled to 32 pixels.

    Args:
        pixels: (images, size, size, 3) uint8 training images.
        epochs: The number of epochs.
        seed: For initialisation and shuffling.
        device: The device to train and score on.

    Returns:
        A function from extracted features to (images,) scores: the negative distance of each
        image's embedding from the mean training embedding.
    """

    def preprocess_images(images: Any) -> Tensor:
        tensors = (torch.tensor(np.asarray(image)).permute(2, 0, 1) / 127.5 - 1 for image in images)
        return torch.stack([functional.adaptive_avg_pool2d(t, _SVDD_SIZE) for t in tensors])

    inputs = preprocess_images(pixels)
    with training.seeded(seed):
        encoder = SvddEncoder().to(resolve_device(device))
    encoder.centre = encoder.embed_images(inputs).mean(dim=0)
    _train_model(encoder, inputs, epochs, seed, "deepsvdd")
    centre = encoder.embed_images(inputs).mean(dim=0)

    def score(features: Features) -> np.ndarray:
        assert features.source is not None
        images = features.source.images
        embeddings = encoder.embed_images(preprocess_images(map(images.read, images.ids)))
        return -torch.linalg.vector_norm(embeddings - centre, dim=1).cpu().numpy()

    return score


def _train_model(model: nn.Module, inputs: Tensor, epochs: int, seed: int, name: str) -> None:
    training.train(
        model,
        torch.optim.Adam(model.parameters(), weight_decay=1e-6, fused=True),
        lambda rows, epoch: [inputs[rows]],
        examples=len(inputs),
        batch_size=64,
        rates=[_LEARNING_RATE] * epochs,
        seed=seed,
        recipe=[name, hash_array(inputs.numpy())],
        title=name,
    )
