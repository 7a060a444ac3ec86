"""OCO's two training stages: token reconstruction, then reconstruction and classification."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib import parallel, training
from oodlib._core.devices import use_float32_kernels, use_precision
from oodlib._core.validation import check_fields, check_range, check_type
from oodlib.data import Images, random_crop, random_flip
from oodlib.features.backbone import hash_weights
from oodlib.features.dino import DinoBackbone
from oodlib.oco.model import Sizes, SlotModel
from oodlib.oco.tokens import Tokens
from oodlib.oco.votes import vote


@dataclass(frozen=True)
class Stage:
    """The hyperparameters of a training stage.

    The defaults are the paper's second stage, and ``PRETRAINING`` is its first.

    Attributes:
        epochs: The number of passes over the images.
        batch_size: The number of images per step.
        rate: The peak learning rate.
        reconstruction_weight: The weight of the reconstruction loss.
        positions: The number of random patches per image to reconstruct in a step; 0 is all.
        seen: The number of random patches per image that slot attention receives; 0 is all.
        views: The number of cached views per image that the epochs cycle through, of which the
            first is not augmented. 0 caches nothing and draws a new augmentation in every epoch.
        smoothing: Label smoothing, below 1. The paper uses none; it helps with few images.

    Raises:
        ValueError: A field has the wrong type or is out of range.
    """

    epochs: int = 20
    batch_size: int = 512
    rate: float = 4e-4
    reconstruction_weight: float = 1.0
    positions: int = 0
    seen: int = 0
    views: int = 0
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_fields(self, positive={"batch_size"})
        if self.smoothing:
            check_range("nonzero smoothing", self.smoothing, 0, 1, strict=True)


PRETRAINING = Stage(epochs=200, batch_size=64)


class Objective(nn.Module):
    """The loss of a batch, as a module. ``positions`` holds each token's patch index."""

    def __init__(self, model: SlotModel, stage: Stage, precision: str = "float32") -> None:
        super().__init__()
        self.model, self.stage, self.precision = model, stage, precision

    def forward(self, tokens: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        with use_float32_kernels(), use_precision(self.precision, tokens.device):
            return compute_loss(self.model, self.stage, tokens.float(), positions, labels)


def compute_loss(
    model: SlotModel, stage: Stage, tokens: Tensor, positions: Tensor, labels: Tensor | None
) -> Tensor:
    """Return the tokens' reconstruction error, plus cross-entropy if ``labels`` is given.

    Each image's tokens are in random order, so any prefix is a uniform sample of them.
    """
    shape = parallel.total(len(tokens)), model.sizes.slots, model.sizes.slot_width
    noise = parallel.own(torch.randn(shape))
    slots, _ = model.attention(tokens[:, : stage.seen or None], noise.to(tokens))
    loss = tokens.new_zeros(())
    if labels is not None:
        loss = functional.cross_entropy(
            model.logits(slots)[1], labels, label_smoothing=stage.smoothing
        )
    if stage.reconstruction_weight:
        sample = slice(stage.positions or None)
        reconstruction = model.decoder(slots, positions[:, sample])
        error = functional.mse_loss(reconstruction.float(), tokens[:, sample])
        loss = loss + stage.reconstruction_weight * error
    return loss


def new_model(backbone: DinoBackbone, classes: int, seed: int = 0, **sizes: int) -> SlotModel:
    """Create a randomly initialised slot model for a backbone.

    Args:
        backbone: From :func:`load_dino`.
        classes: The number of classes.
        seed: For the initial weights.
        **sizes: Any of ``slots`` (default 6), ``slot_width`` (256) and ``decoder_width`` (2048).

    Returns:
        The model, in evaluation mode on the backbone's device.

    Raises:
        ValueError: A size is not a positive integer.
    """
    for name, size in sizes.items():
        check_type(name, size, int)
        check_range(name, size, 1)
    shape = backbone.model.patch_embed.num_patches, backbone.model.num_features
    with training.seeded(seed):
        return SlotModel(Sizes(*shape, classes, **sizes)).to(backbone.device).eval()


def pretrain(
    model: SlotModel,
    backbone: DinoBackbone,
    images: Images,
    stage: Stage = PRETRAINING,
    seed: int = 0,
) -> training.History:
    """Train slot attention and the decoder to reconstruct tokens, as in DINOSAUR.

    Both stages are checkpointed in the cache: the same call on the same initial weights resumes
    the run, or loads its result.

    Args:
        model: The model, which is modified in place.
        backbone: The frozen backbone.
        images: The training images. Their labels are ignored.
        stage: The hyperparameters. ``epochs=0`` skips pretraining.
        seed: For the batch order, the patch sampling and the slot noise.

    Returns:
        The training history.

    Raises:
        ValueError: ``stage.reconstruction_weight`` is 0 and ``stage.epochs`` is not.
    """
    if not stage.epochs:
        return training.History()
    check_range("reconstruction_weight in pretraining", stage.reconstruction_weight, strict=True)
    # Drop the head, so that runs on other classes share the checkpoint.
    headless = copy.deepcopy(model)
    del headless.head, headless.slot_weights
    history = _run_stage(
        Objective(headless, stage, backbone.precision),
        torch.optim.Adam(headless.parameters(), fused=True),
        Views(backbone, replace(images, labels=None), stage.views, random_flip),
        seed,
        shape=lambda t: t / 0.05 if t < 0.05 else 0.5 ** (3 * (t - 0.05) / 0.95),
        title="pretraining",
    )
    model.load_state_dict(model.state_dict() | headless.state_dict())
    return history


def train(
    model: SlotModel,
    backbone: DinoBackbone,
    images: Images,
    tune: Images,
    stage: Stage = Stage(),
    seed: int = 0,
) -> training.History:
    """Train the whole model on labelled images, and keep the most accurate epoch's weights.

    Args:
        model: The model, which is modified in place.
        backbone: The frozen backbone.
        images: The labelled training split.
        tune: The labelled validation split, which selects the epoch.
        stage: The hyperparameters.
        seed: For the batch order, the patch sampling and the slot noise.

    Returns:
        The training history.

    Raises:
        ValueError: Labels are missing or out of range, or the two splits' classes differ.
    """
    for name, labels in (("images.labels", images.labels), ("tune.labels", tune.labels)):
        if labels is None or not np.isin(labels, range(model.sizes.classes)).all():
            received = None if labels is None else np.unique(labels)
            raise ValueError(f"{name} must be from 0 to {model.sizes.classes - 1}, got {received}")
    if list(images.classes) != list(tune.classes):
        raise ValueError(f"tune.classes must be {list(images.classes)}, got {list(tune.classes)}")
    objective, tune_tokens = Objective(model, stage, backbone.precision), Tokens(backbone, tune)
    objective.best = best = copy.deepcopy(model).requires_grad_(False)
    objective.register_buffer("accuracy", best_accuracy := torch.zeros((), dtype=torch.float64))

    def update_best() -> None:
        accuracy = np.mean(vote(model, tune_tokens, seed).predicted == tune.labels)
        if accuracy >= best_accuracy:
            best_accuracy.fill_(accuracy)
            best.load_state_dict(model.state_dict())
        model.train()

    def compute_rate_factor(progress: float) -> float:
        """Return the learning rate factor: one epoch of linear warm-up, then cosine decay."""
        if (epoch := progress * stage.epochs) < 1:
            return epoch
        return 0.55 + 0.45 * math.cos(math.pi * (epoch - 1) / (stage.epochs - 1))

    history = _run_stage(
        objective,
        torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True),
        crops(backbone, images, stage.views),
        seed,
        [tune.checksum(), np.asarray(tune.labels).tolist()],
        shape=compute_rate_factor,
        after_epoch=update_best,
        title="OCO",
    )
    model.load_state_dict(best.state_dict())
    return history


class Views:
    """The tokens of an augmented image set, indexed by epoch. ``count`` is ``Stage.views``."""

    def __init__(
        self,
        backbone: DinoBackbone,
        images: Images,
        count: int,
        augment: Callable[[Images, int], Images],
    ) -> None:
        self.backbone, self.images, self._augment = backbone, images, augment
        self._cached = [Tokens(backbone, augment(images, n) if n else images) for n in range(count)]

    def __getitem__(self, epoch: int) -> Tokens:
        if self._cached:
            return self._cached[epoch % len(self._cached)]
        return Tokens(self.backbone, self._augment(self.images, epoch), cached=False)

    def create_loader(self, stage: Stage) -> training.Loader:
        """Return a loader of :class:`Objective` inputs that reads only the tokens required."""
        patch_count, labels = self.backbone.model.patch_embed.num_patches, self.images.labels
        sample_size = max(stage.seen or patch_count, stage.positions or patch_count)

        def load_batch(rows: np.ndarray, epoch: int) -> Sequence[Tensor]:
            sort_keys = parallel.own(torch.rand(parallel.total(len(rows)), patch_count))
            positions = sort_keys.argsort(dim=1)[:, :sample_size]
            batch = [self[epoch].read(rows, positions), positions]
            return batch if labels is None else [*batch, torch.as_tensor(labels[rows]).long()]

        return load_batch


def crops(backbone: DinoBackbone, images: Images, views: int) -> Views:
    """Return the randomly cropped views that the second stage trains on.

    Args:
        backbone: The frozen backbone.
        images: The training images.
        views: The number of cached views, as in :class:`Stage`.

    Returns:
        An object whose item ``epoch`` is the :class:`Tokens` of that epoch.
    """
    size = backbone.preprocessing["input_size"][-1]
    return Views(backbone, images, views, lambda source, seed: random_crop(source, size, seed))


def _run_stage(
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    views: Views,
    seed: int,
    recipe: Any = None,
    **options: Any,
) -> training.History:
    """Run the training loop. ``recipe`` holds extra values for the checkpoint key."""
    stage, model, images = objective.stage, objective.model, views.images
    labels = None if images.labels is None else hashlib.sha256(images.labels.tobytes()).hexdigest()
    return training.train(
        objective,
        optimizer,
        views.create_loader(stage),
        examples=len(images),
        batch_size=stage.batch_size,
        rates=[stage.rate] * stage.epochs,
        seed=seed,
        recipe=[views.backbone.name, views.backbone.checksum, hash_weights(model), asdict(stage)]
        + [model.sizes.slots, images.checksum(), labels, recipe],
        clip=1.0,
        **options,
    )
