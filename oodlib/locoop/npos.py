"""Fine-tuned baselines: CLIP's image encoder, trained with or without NPOS's synthetic outliers.

The hyperparameters are those of the NPOS code's ImageNet-1K script.
"""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib import parallel, training
from oodlib._core.devices import apply_linear
from oodlib._core.hashing import hash_arrays
from oodlib._core.validation import check_range
from oodlib.data import Images
from oodlib.features.clip import ClipBackbone
from oodlib.features.container import Features
from oodlib.features.extraction import extract

_MAX_QUEUE_SIZE, _CANDIDATE_COUNT, _OUTLIERS_PER_CLASS, _NOISE_STD = 1000, 1500, 2, 0.1
_NEIGHBOUR_FRACTION, _BOUNDARY_FRACTION, _WARMUP_FRACTION = 0.4, 0.3, 0.4
_LEARNING_RATE, _MAX_BATCH_SIZE, _LOGIT_TEMPERATURE = 0.1, 1000, 8
_MIN_STEPS_PER_EPOCH = 30
_CLASSES_PER_CHUNK = 50
# Cached features are normalised, but _NOISE_STD assumes CLIP's raw norm, which is about 10.
_FEATURE_NORM = 10


class Extractor(Protocol):
    """:func:`oodlib.extract` with its backbone bound."""

    def __call__(self, images: Images, *, tokens: bool = False) -> Features: ...


def synthesise_outliers(queues: Tensor, noise: Tensor) -> Tensor:
    """Return (classes, 2, dimensions) outliers for (classes, queue size, dimensions) features.

    Each row of ``noise`` perturbs one boundary feature of a class, that is, one with a large k-NN
    distance. The candidates with the largest k-NN distances are returned.
    """
    class_count, size, _ = queues.shape
    labels, normalised = torch.arange(class_count), functional.normalize(queues, dim=2)

    def select_kth_largest(products: Tensor) -> Tensor:
        return products.kthvalue(size + 1 - math.ceil(_NEIGHBOUR_FRACTION * size), dim=2).values

    boundary_order = select_kth_largest(normalised @ normalised.mT).argsort(dim=1)
    ranks = torch.randint(max(1, int(_BOUNDARY_FRACTION * size)), (class_count,))
    centres = queues[labels, boundary_order[labels, ranks], None]
    norms = torch.cdist(centres[:, 0], -noise)
    # The dot product is linear, so only the selected candidates need to be materialised.
    cosines = select_kth_largest(centres @ normalised.mT + (normalised @ noise.T).mT) / norms
    return centres + noise[cosines.topk(_OUTLIERS_PER_CLASS, dim=1, largest=False).indices]


class TuningObjective(nn.Module):
    """Cross-entropy on normalised logits, plus the binary loss of an ID-versus-outlier MLP."""

    queues: Tensor
    prototypes: Tensor

    def __init__(
        self, encoder: nn.Module, prototypes: Tensor, queue_size: int, outlier_weight: float
    ) -> None:
        super().__init__()
        class_count, width = prototypes.shape
        self.encoder, self.outlier_weight = encoder, outlier_weight
        self.judge = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))
        self.register_buffer("prototypes", prototypes.detach().clone())
        self.register_buffer("queues", torch.zeros(class_count, queue_size, width))

    def forward(self, inputs: Tensor, labels: Tensor, slots: Tensor, is_warm: Tensor) -> Tensor:
        features, labels, slots = map(parallel.joined, (self.encoder(inputs), labels, slots))
        logits = functional.normalize(features @ self.prototypes.T, dim=1) / _LOGIT_TEMPERATURE
        loss = functional.cross_entropy(logits, labels)
        self.queues[labels, slots] = features.detach()
        if not (self.outlier_weight and is_warm):
            return loss
        device = features.device
        noise = _NOISE_STD * torch.randn(_CANDIDATE_COUNT, features.shape[1], device=device)
        outliers = [synthesise_outliers(q, noise) for q in self.queues.split(_CLASSES_PER_CHUNK)]
        id_logits = self.judge(torch.cat([features, torch.cat(outliers).flatten(0, 1)]))[:, 0]
        is_id = torch.arange(len(id_logits), device=device) < len(features)
        outlier_loss = functional.binary_cross_entropy_with_logits(id_logits, is_id.float())
        return loss + self.outlier_weight * outlier_loss


def fine_tune(
    backbone: ClipBackbone,
    images: Images,
    prototypes: Tensor,
    *,
    blocks: int = 2,
    outlier_weight: float = 0.1,
    epochs: int = 100,
    seed: int = 0,
) -> Extractor:
    """Fine-tune a copy of CLIP's image encoder against fixed class prototypes.

    Args:
        backbone: The CLIP model, from :func:`load_clip`. It is not modified.
        images: Labelled training images, with at least one of each class.
        prototypes: (classes, dimensions) text features.
        blocks: The number of final transformer blocks to train, along with the projection. With 0
            the encoder stays frozen, and a linear map of its cached features is trained.
        outlier_weight: The weight of the outlier loss. 0.1 is NPOS, and 0 is plain fine-tuning.
        epochs: The number of training epochs. Outlier synthesis starts after 40% of them.
        seed: Seeds the initialisation, the batch order and the outliers.

    Returns:
        A function ``extract(images, *, tokens=False)`` that returns the fine-tuned features.

    Raises:
        ValueError: ``blocks`` is negative or exceeds the encoder's depth, ``prototypes`` does not
            have a row for each class, or a class has no image.
    """
    check_range("blocks", blocks, 0, len(backbone.clip.visual.transformer.resblocks))
    if len(prototypes) != len(images.classes):
        raise ValueError(f"prototypes must have {len(images.classes)} rows, got {len(prototypes)}")
    labels = np.asarray(images.labels)
    counts = np.bincount(labels, minlength=len(prototypes))
    queue_size = min(_MAX_QUEUE_SIZE if outlier_weight else 1, int(counts.min()))
    if not queue_size:
        raise ValueError(f"images must cover every class, got none of class {counts.argmin()}")
    slots = pd.Series(labels).groupby(labels).cumcount().to_numpy() % queue_size
    if blocks:
        clip = copy.deepcopy(backbone.clip).float()
        encoder = clip.visual
        for module in (*encoder.transformer.resblocks[-blocks:], encoder.ln_post, encoder.proj):
            module.requires_grad_()
    else:
        encoder = nn.Linear(prototypes.shape[1], prototypes.shape[1], bias=False)
        nn.init.eye_(encoder.weight)
        cached = _FEATURE_NORM * torch.tensor(extract(backbone, images).embeddings)

    def load_batch(rows: np.ndarray, epoch: int) -> list[Tensor]:
        inputs = backbone.prepare_batch(images.take(rows)) if blocks else cached[rows]
        return [inputs, *map(torch.tensor, (labels[rows], slots[rows], epoch >= warmup_epochs))]

    warmup_epochs = _WARMUP_FRACTION * epochs
    with training.seeded(seed):
        objective = TuningObjective(encoder, prototypes, queue_size, outlier_weight)
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in encoder.parameters() if weight.requires_grad]},
        {"params": list(objective.judge.parameters()), "rate_share": 0.1},
    ]
    training.train(
        objective.to(backbone.device),
        torch.optim.SGD(groups, _LEARNING_RATE, momentum=0.9, weight_decay=1e-4, nesterov=True),
        load_batch,
        examples=len(images),
        batch_size=int(np.clip(len(images) // _MIN_STEPS_PER_EPOCH, 1, _MAX_BATCH_SIZE)),
        rates=[_LEARNING_RATE] * epochs,
        seed=seed,
        recipe=[backbone.name, backbone.checksum, blocks, outlier_weight]
        + [images.checksum(), labels.tolist()],
        title="NPOS" if outlier_weight else "fine-tuning",
    )
    if not blocks:
        return partial(_extract_mapped_features, backbone, encoder.weight.detach().cpu())
    tuned = ClipBackbone(clip, backbone.tokenizer, "tuned", backbone.device, backbone.precision)
    return partial(extract, tuned)


def _extract_mapped_features(
    backbone: ClipBackbone, weight: Tensor, images: Images, *, tokens: bool = False
) -> Features:
    """Return the frozen features of ``images``, multiplied by ``weight`` and renormalised."""

    def apply_map(values: np.ndarray) -> np.ndarray:
        result = np.empty(values.shape, values.dtype)
        for start in range(0, len(values), 32):
            batch = apply_linear(torch.tensor(values[start : start + 32]).float(), weight)
            result[start : start + 32] = functional.normalize(batch, dim=-1)
        return result

    frozen = extract(backbone, images, tokens=tokens)
    patches = None if frozen.tokens is None else apply_map(frozen.tokens)
    weights = f"{frozen.pipeline.weights}+{hash_arrays(weight.numpy())}"
    return Features(
        apply_map(frozen.embeddings),
        labels=frozen.labels,
        ids=frozen.ids,
        tokens=patches,
        pipeline=replace(frozen.pipeline, weights=weights),
        image_keys=frozen.image_keys,
    )
