"""Few-shot prompt learning: CoOp and LoCoOp."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib import parallel, training
from oodlib._core.devices import apply_linear, capture_cuda_graph
from oodlib._core.validation import check_choice, check_fields, check_range, check_type
from oodlib.data import Images, random_crop
from oodlib.data.classes import check_names
from oodlib.features.clip import ClipBackbone
from oodlib.features.extraction import extract
from oodlib.locoop.text import PromptedText


def select_background(patch_logits: Tensor, labels: Tensor, top_k: int) -> Tensor:
    """Return an (images, patches) mask, true where the label is not in the patch's ``top_k``."""
    label_logits = patch_logits.take_along_dim(labels[:, None, None], dim=2)
    return (patch_logits > label_logits).sum(dim=2) >= top_k


def compute_locoop_loss(
    pooled: Tensor, patches: Tensor, labels: Tensor, weights: Tensor, ood_weight: float, top_k: int
) -> Tensor:
    """Return the cross-entropy of global features, minus the entropy of background patches.

    ``pooled`` is (images, dimensions) and ``patches`` is (images, patches, dimensions).
    ``weights`` is (classes, dimensions): the text features times CLIP's logit scale.
    """
    loss = functional.cross_entropy(pooled @ weights.T, labels)
    if ood_weight == 0:  # CoOp
        return loss
    patch_logits = apply_linear(patches.float(), weights)
    mask = select_background(patch_logits, labels, top_k)
    p = patch_logits.softmax(dim=2)
    entropy = -(p * (p + 1e-5).log()).sum(dim=2)
    total, count = (parallel.summed(term.sum()) for term in (entropy * mask, mask))
    return loss - ood_weight * total / count.clamp(min=1)


@dataclass(frozen=True)
class Recipe:
    """Hyperparameters of prompt learning. The defaults are those of the LoCoOp code.

    Attributes:
        ood_weight: The weight of the entropy term, the paper's lambda. 0 gives CoOp.
        top_k: The paper's K; by default a fifth of the classes. 0 makes every patch background.
        context: The number of learned context vectors.
        epochs: The number of training epochs.
        views: The number of random crops of each image whose features are cached; epochs cycle
            through them. With 0, every epoch draws a new crop and runs the image encoder.
        batch_size: The number of images in a step.
        rate: The peak learning rate.

    Example:
        >>> from oodlib import locoop
        >>> locoop.Recipe(views=8).for_classes(100).top_k
        20
    """

    ood_weight: float = 0.25
    top_k: int | None = None
    context: int = 16
    epochs: int = 50
    views: int = 0
    batch_size: int = 32
    rate: float = 0.002

    def for_classes(self, count: int) -> Self:
        """Validate the recipe for a number of classes, and resolve the default ``top_k``.

        Args:
            count: The number of ID classes.

        Returns:
            A copy whose ``top_k`` is an integer.

        Raises:
            ValueError: A field has the wrong type or range, ``count`` is below 2, or ``top_k`` is
                not below ``count``.
        """
        check_fields(self, positive={"context", "epochs", "batch_size"})
        check_range("the class count", count, 2)
        top_k = max(1, round(count / 5)) if self.top_k is None else self.top_k
        # With top_k >= count, no patch would be selected as background.
        check_range(f"top_k for {count} classes", top_k, 0, count - 1)
        return replace(self, top_k=top_k, ood_weight=float(self.ood_weight))

    def variants(self, sweep: Mapping[str, Any]) -> list[tuple[str, Self]]:
        """Expand a sweep into recipes that each change one field.

        Args:
            sweep: A list of values for each field to vary, such as ``{"top_k": [0, 5]}``.

        Returns:
            A (field name, recipe) pair for each distinct value.

        Raises:
            ValueError: A key is not a field, or its value is not a list or tuple.
        """
        for field, values in sweep.items():
            check_choice("sweep key", field, asdict(self))
            check_type(f"sweep[{field!r}]", values, list | tuple)
        pairs = ((field, value) for field in sweep for value in dict.fromkeys(sweep[field]))
        return [(field, replace(self, **{field: value})) for field, value in pairs]

    def rates(self) -> list[float]:
        """Compute the learning rate schedule: one warm-up epoch, then cosine decay.

        Returns:
            The learning rate of each epoch.
        """
        angles = (math.pi * epoch / self.epochs for epoch in range(self.epochs - 1))
        return [1e-5, *(self.rate * (1 + math.cos(angle)) / 2 for angle in angles)]


def learn_prompt(
    backbone: ClipBackbone,
    shots: Images,
    class_names: Sequence[str],
    recipe: Recipe = Recipe(),
    seed: int = 0,
) -> tuple[PromptedText, training.History]:
    """Learn a prompt's context vectors from labelled images.

    Runs with the same ``seed`` share their initial context, crops and batches, so they are paired.
    Training is checkpointed in the cache: the same call resumes it, or loads its result.

    Args:
        backbone: The CLIP model, from :func:`load_clip`. It stays frozen.
        shots: Labelled training images.
        class_names: The name of each class, indexed by label.
        recipe: The hyperparameters.
        seed: Seeds the initial context and the batch order.

    Returns:
        The text encoder with the learned context, and the training history.

    Raises:
        ValueError: ``class_names`` does not name each class of ``shots``, ``recipe`` is invalid,
            or a prompt exceeds CLIP's context length.
    """
    check_names(class_names, shots)
    recipe = recipe.for_classes(len(class_names))
    text = PromptedText(
        backbone.clip, backbone.tokenizer, class_names, recipe.context,
        seed=seed, backward=getattr(torch, backbone.precision),
    )  # fmt: skip
    history = training.train(
        PromptObjective(text, backbone.logit_scale, recipe),
        torch.optim.SGD(text.parameters(), recipe.rate, momentum=0.9, weight_decay=5e-4),
        create_augmented_loader(backbone, shots, min(recipe.views, recipe.epochs)),
        examples=len(shots),
        batch_size=recipe.batch_size,
        rates=recipe.rates(),
        seed=seed,
        recipe=[backbone.name, backbone.checksum, list(class_names), asdict(recipe)]
        + [shots.checksum(), np.asarray(shots.labels).tolist()],
        title="LoCoOp" if recipe.ood_weight else "CoOp",
    )
    return text, history


class PromptObjective(nn.Module):
    """The loss of a batch of image features, as a function of the context."""

    def __init__(self, text: PromptedText, logit_scale: float, recipe: Recipe) -> None:
        super().__init__()
        self.text, self.logit_scale, self.recipe = text, logit_scale, recipe
        # The packed encoder is so cheap that kernel launch overhead dominates on a GPU.
        self._encode_text = text.__call__ if text.recomputes else capture_cuda_graph(text)

    def forward(self, pooled: Tensor, patches: Tensor, labels: Tensor) -> Tensor:
        assert self.recipe.top_k is not None
        weights = self.logit_scale * self._encode_text()
        return compute_locoop_loss(
            pooled, patches, labels, weights, self.recipe.ood_weight, self.recipe.top_k
        )


def create_augmented_loader(backbone: ClipBackbone, images: Images, views: int) -> training.Loader:
    """Return a loader of the global features, local features and labels of random crops."""
    size, labels = backbone.preprocessing["input_size"][-1], np.asarray(images.labels)
    cached = [extract(backbone, random_crop(images, size, n), tokens=True) for n in range(views)]

    def load_batch(rows: np.ndarray, epoch: int) -> Sequence[Tensor]:
        if cached:
            view = cached[epoch % views]
            assert view.tokens is not None
            parts = [torch.from_numpy(part[rows]) for part in (view.embeddings, view.tokens)]
        else:
            pixels = backbone.prepare_batch(random_crop(images.take(rows), size, epoch))
            parts = list(backbone.forward(pixels, tokens=True).values())
        return *parts, torch.from_numpy(labels[rows])

    return load_batch
