"""Inference: each slot's predicted class (its vote), confidence and attention mask."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from oodlib._core.devices import use_float32_kernels
from oodlib._core.validation import check_choice
from oodlib.features.container import Features
from oodlib.oco.model import SlotModel
from oodlib.oco.tokens import Tokens

_PaddedBatch = tuple[Tensor, Tensor, int]


@dataclass(frozen=True)
class Votes:
    """The slots' predictions for a set of images. Probabilities are in float64.

    Attributes:
        classes: (images, slots), each slot's most probable class.
        confidences: (images, slots), the softmax probability of that class.
        predicted: (images,), the argmax of the image's logits, a weighted sum of the slots'.
        overall: (images,), the softmax probability of ``predicted``.
        pooled: (images, slot_width), the weighted sum of the slots.
    """

    classes: np.ndarray
    confidences: np.ndarray
    predicted: np.ndarray
    overall: np.ndarray
    pooled: np.ndarray


def vote(model: SlotModel, tokens: Tokens, seed: int = 0) -> Votes:
    """Predict a class for each slot of each image.

    An image's result depends on its content and ``seed``, and is independent of the batch.

    Args:
        model: The slot model. It is put in evaluation mode.
        tokens: The images' patch tokens.
        seed: For the noise that initialises the slots.

    Returns:
        The predictions, in the order of ``tokens``.

    Raises:
        ValueError: The shape of ``tokens`` does not match ``model``.
    """
    batches = []
    with torch.no_grad():
        for slots, _, count in _iter_slots(model, tokens, seed):
            slot, image = (z.cpu().double().softmax(-1).max(-1) for z in model.logits(slots))
            pooled = (model.slot_weights @ slots).cpu()
            fields = slot.indices, slot.values, image.indices, image.values, pooled
            batches.append([field[:count].numpy() for field in fields])
    return Votes(*map(np.concatenate, zip(*batches, strict=True)))


def masks(model: SlotModel, tokens: Tokens, seed: int = 0) -> np.ndarray:
    """Return the slots' attention masks from the last iteration.

    Args:
        model: The slot model. It is put in evaluation mode.
        tokens: The images' patch tokens.
        seed: For the noise that initialises the slots, as in :func:`vote`.

    Returns:
        (images, slots, rows, columns). Each patch sums to 1 over the slots.

    Raises:
        ValueError: The shape of ``tokens`` does not match ``model``.
    """
    grid_size = round(model.sizes.patches**0.5)
    batches = [attention[:count].cpu() for _, attention, count in _iter_slots(model, tokens, seed)]
    return torch.cat(batches).unflatten(2, (grid_size, grid_size)).numpy()


def as_features(model: SlotModel, votes: Votes, labels: np.ndarray | None = None) -> Features:
    """Return the pooled slots as features for a post-hoc detector.

    Args:
        model: The slot model.
        votes: Its output from :func:`vote`.
        labels: (images,) class indices, if known.

    Returns:
        (images, slot_width) embeddings, with a linear head that reproduces the image's logits.
    """
    head = model.head.weight, model.head.bias * model.slot_weights.sum()
    return Features(votes.pooled, labels=labels, head=head)


def _iter_slots(model: SlotModel, tokens: Tokens, seed: int) -> Iterator[_PaddedBatch]:
    """Yield each padded batch's slots, attention and row count before padding."""
    model.eval()
    size = 16 if tokens.backbone.device.type == "cpu" else 256
    noise_shape = model.sizes.slots, model.sizes.slot_width
    token_shape = model.sizes.patches, model.sizes.token_width
    for start in tqdm(range(0, len(tokens), size), "slots", unit="batch", delay=5, mininterval=1):
        rows = np.arange(start, min(start + size, len(tokens)))
        generators = (np.random.default_rng([seed, *tokens.digests[row]]) for row in rows)
        noise = torch.tensor(np.stack([rng.standard_normal(noise_shape) for rng in generators]))
        patches = tokens.read(rows).float()
        check_choice("(patches, width) of tokens", tuple(patches.shape[1:]), [token_shape])
        # A fixed batch size selects the same kernels, so rounding is independent of the batch.
        padded = torch.arange(size) % len(rows)
        with torch.no_grad(), use_float32_kernels():
            slots, attention = model.attention(patches[padded], noise[padded].to(patches))
        yield slots, attention, len(rows)
